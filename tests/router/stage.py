"""The router's own manifests, run with the real HAProxy on loopback addresses, against a DNS that caches.

Its pods are stubs, or real Tritons. The stage writes the routes as the operator and the kubelet would.

The variable HAPROXY names another build to try.
"""

import itertools
import os
import random
import shutil
import signal
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from http.client import HTTPConnection, HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from e2e.cluster import toolchain
from enginefleet.api import names
from enginefleet.api.model import InferenceModel
from enginefleet.api.spec.access import Access
from enginefleet.api.spec.pod import PodSettings
from enginefleet.api.spec.router import RouterOptions
from enginefleet.controller.manifests import haproxy, router
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Endpoint
from enginefleet.controller.reconcile import router_client
from enginefleet.controller.settings import Settings
from enginefleet.controller.views.router import ADMIN_PORT
from enginefleet.serving.drain import start_agent_check_server
from tests.router.tritons import Triton

MODEL = InferenceModel.model_validate(
    {
        "metadata": {"name": "m", "namespace": "tenant", "uid": "u"},
        "spec": {"storageUri": "https://models.test/m.onnx", "rollout": {"drainSeconds": 3}},
    }
)
SETTINGS = Settings(namespace="system", image="operator:1", runtimes={})
DNS_CACHE_SECONDS = 30
INFER = "/v2/models/m/infer"
_ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return found


def _family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _target(address, port):
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class Pod(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Answers with its name and the request's size, unless it is told to fail or to wait."""

    def __init__(self, name, address, labels, *, ages):
        self.name, self.address, self.labels = name, address, labels
        self.draining, self.failure, self.in_flight, self.go = threading.Event(), None, [], threading.Event()
        self.go.set()
        self.is_healthy, self.seconds, self.answer_bytes, self._gpu = True, 0, 0, threading.Lock()
        self._connections, self.headers = set(), []
        self._http = [self._serve_http(port) for port in (8000, 8002)]
        ageing = [("grpc.max_connection_age_ms", 750)] * ages  # as Triton does at this drain, if it had no router
        self._grpc = grpc.server(ThreadPoolExecutor(256), options=_ANY_SIZE + ageing)
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self._grpc)
        self._grpc.add_insecure_port(_target(address, 8001))
        self._grpc.start()

    @property
    def is_ready(self):
        return not self.draining.is_set()

    @is_ready.setter
    def is_ready(self, is_ready):
        self.draining.clear() if is_ready else self.draining.set()

    @property
    def open_connections(self):
        return sum(connection.fileno() >= 0 for connection in list(self._connections))

    def stop(self):
        self.is_ready = False
        self._grpc.stop(0)
        for server in self._http:
            with suppress(OSError):
                server.socket.shutdown(socket.SHUT_RDWR)
            server.shutdown()
            server.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.go.set()

    def _work(self, size):
        self.in_flight.append(size)
        self.go.wait()
        with self._gpu:
            time.sleep(self.seconds)
        self.in_flight.remove(size)
        return f"{self.name} {size}"

    def on_call(self, context):
        self.headers.append(dict(context.invocation_metadata()))

    def ModelInfer(self, request, context):
        self.on_call(context)
        if self.failure:
            context.abort(self.failure[2], self.failure[1])
        answer = self._work(sum(map(len, request.raw_input_contents)))
        return service_pb2.ModelInferResponse(id=answer, raw_output_contents=[bytes(self.answer_bytes)])

    def ModelStreamInfer(self, requests, context):
        for request in requests:
            yield service_pb2.ModelStreamInferResponse(infer_response=self.ModelInfer(request, context))

    def ModelMetadata(self, request, context):
        return service_pb2.ModelMetadataResponse(name=self.name)

    def _serve_http(self, port):
        pod = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, wbufsize = "HTTP/1.1", -1

            def do_GET(self):
                self.reply(200 if pod.is_healthy else 503, f"{pod.name} {port}")

            def do_POST(self):
                pod.headers.append({name.lower(): value for name, value in self.headers.items()})
                if self.path.endswith("_stream"):
                    return self.stream()
                answer = pod._work(len(self.rfile.read(int(self.headers["content-length"]))))
                return self.reply(*(pod.failure[:2] if pod.failure else (200, answer)))

            def stream(self):
                """Sends the headers at once, as uvicorn does, and then two tokens."""
                size, self.close_connection = len(self.rfile.read(int(self.headers["content-length"]))), True
                self.send_response_only(200)
                self.send_header("content-type", "text/event-stream; charset=utf-8")
                self.send_header("connection", "close")
                self.end_headers()
                for _ in range(2):
                    self.wfile.flush()
                    self.wfile.write(f"data: {pod._work(size)}\n\n".encode())

            def reply(self, status, text):
                self.send_response_only(status)
                self.send_header("content-length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

            def handle(self):
                pod._connections.add(self.connection)
                with suppress(OSError):
                    super().handle()

        class Server(ThreadingHTTPServer):
            address_family, request_queue_size = _family(self.address), 128
            server_bind = socketserver.TCPServer.server_bind  # which looks up no name

            def handle_error(self, request, client_address):
                pass

        server = Server((self.address, port), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server


class Haproxy:
    """One router pod."""

    def __init__(self, address, process, directory, routing):
        self.address, self.process, self.directory, self.routing = address, process, directory, routing
        self.follows_routes, self.trusted = True, None

    def log(self):
        """The whole lines of its standard output."""
        return (self.directory / "stdout").read_text().split("\n")[:-1]

    def mount(self, volume, keys):
        mount_secret(self.directory / volume, keys)

    def secret(self, kind):
        return self.counters().secrets[kind]

    def http(self, port=8000):
        if self.trusted and port == 8000:
            context = ssl.create_default_context(cadata=self.trusted)
            return HTTPSConnection(self.address, port, timeout=30, context=context)
        return HTTPConnection(self.address, port, timeout=30)

    def call(self, path=INFER, body=b"{}", port=8000):
        """Sends a request on a new connection: a GET, unless there is a body."""
        connection = self.http(port)
        try:
            return exchange(connection, path, body)
        finally:
            connection.close()

    def ask(self, headers, path=INFER, body=b"{}", method=None, port=8000):
        """Like `call`, but returns the whole response, with its body as `text`."""
        with closing(self.http(port)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def grpc(self):
        options = [*_ANY_SIZE, ("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if self.trusted:
            credentials = grpc.ssl_channel_credentials(self.trusted.encode())
            return grpc.secure_channel(_target(self.address, 8001), credentials, options)
        return grpc.insecure_channel(f"ipv{6 if ':' in self.address else 4}:{_target(self.address, 8001)}", options)

    def admin(self, path):
        return self.call(path, None, ADMIN_PORT)

    def probe(self, path):
        return self.call(path, None, router.KUBELET_PORT)[0]

    def counters(self):
        return router_client.read(self.address)

    def await_pods(self, count):
        until(lambda: (counters := self.counters()) and counters.pods == count)

    def terminate(self):
        """Stops the router as the kubelet does."""
        self.follows_routes = False
        assert self.probe("/drain") == 200
        self.process.send_signal(signal.SIGUSR1)
        assert self.process.wait(20) == 0


def mount_secret(directory, keys):
    """Writes a Secret's volume as the kubelet does. That of a missing Secret has no keys."""
    earlier = list(directory.glob("..2*"))
    (version := directory / f"..{datetime.now(UTC):%Y_%m_%d_%H_%M_%S.%f}").mkdir(parents=True)
    for key, value in keys.items():
        (version / key).write_bytes(value if isinstance(value, bytes) else value.encode())
    (directory / "..data_tmp").symlink_to(version.name)
    (directory / "..data_tmp").replace(directory / "..data")
    for old in earlier:
        shutil.rmtree(old)


def exchange(connection, path=INFER, body=b"{}", headers=None):
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    response = connection.getresponse()
    return response.status, response.read().decode()


def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def request(size=0):
    return service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[bytes(size)])


class Stage(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.pods, self.routers, self.selectors = directory, [], [], {}
        self.dns_is_up, self.operator_is_up, self.queries, self._cache = True, True, 0, {}
        network = f"127.{random.randrange(100, 250)}.{random.randrange(256)}"
        self._addresses = (f"{network}.{host}" for host in itertools.count(1))
        self._dns = socket.socket(type=socket.SOCK_DGRAM)
        self._dns.bind((next(self._addresses), 0))
        self._dns_address = self._dns.getsockname()
        threading.Thread(target=self._serve_dns, daemon=True).start()
        self.callback(self._stop_dns)
        self._ended = threading.Event()
        threading.Thread(target=self._operate, daemon=True).start()
        self.callback(self._ended.set)

    def pod(self, name, release="old", gpu_class=None, address=None, model_uid="u", *, ages=False):
        labels = {names.MODEL_LABEL: "m", names.ROLE_LABEL: "server", names.RELEASE_LABEL: release}
        pod = Pod(name, address or next(self._addresses), labels | {names.GPU_CLASS_LABEL: gpu_class}, ages=ages)
        if model_uid:  # the pods of earlier releases answer no agent check
            agent = self.enter_context(start_agent_check_server(pod.address, model_uid, pod.draining))
            self.callback(agent.shutdown, socket.SHUT_RDWR)
        self.callback(pod.stop)
        self.pods.append(pod)
        return pod

    def tritons(self, count, repository, flags=()):
        labels = {names.MODEL_LABEL: "m", names.ROLE_LABEL: "server", names.RELEASE_LABEL: "old"}
        started = [Triton(repository, next(self._addresses), labels, flags) for _ in range(count)]
        for triton in started:
            self.callback(triton.stop)
        self.pods += started
        until(lambda: all(triton.has_loaded() for triton in started), 120)
        return started

    def apply_services(self, routing):
        self.selectors = {
            f"{service.key[2]}.tenant.svc.cluster.local": service.body["spec"]["selector"]
            for service in router.services(MODEL, routing, PodSettings())
        }

    def router(self, routing, address=None, grpc_address=None, tokens=None, tls=None, **spec):
        """`tokens` and `tls` are the keys of those Secrets."""
        self.apply_services(routing)
        address = address or next(self._addresses)
        secrets = {volume: keys for volume, keys in {"tokens": tokens, "tls": tls}.items() if keys is not None}
        access = Access(token_secret_name=None if tokens is None else "a", tls_secret_name=None if tls is None else "b")
        model = MODEL.replace(spec=MODEL.spec.replace(router=RouterOptions(**spec), access=access))
        template = router.objects(model, router.RouterSize(1), routing, PodSettings(), SETTINGS)[-1].body["spec"][
            "template"
        ]
        (directory := self.directory / address.replace(":", "-")).mkdir()
        loopback = next(self._addresses)
        # These two would reach beyond the test: to the machine's DNS, and to its own ports.
        changes = {
            "parse-resolv-conf": "nameserver stub {}:{}".format(*self._dns_address),
            "bind 127.0.0.1": f"bind {loopback}",
        }
        changes["${POD_IP}:8001"] = f"{grpc_address or address}:8001"
        for item in template["spec"]["volumes"][0]["downwardAPI"]["items"]:
            text = template["metadata"]["annotations"].get(item["fieldRef"]["fieldPath"].split("'")[1], "")
            for old, new in (changes | {haproxy.DIRECTORY: str(directory)}).items():
                text = text.replace(old, new)
            (directory / item["path"]).write_text(text)
        (container,) = template["spec"]["containers"]
        _, *arguments = container["command"]
        program = [os.environ["HAPROXY"]] if "HAPROXY" in os.environ else toolchain.haproxy_command()
        command = [*program, *(argument.replace(haproxy.DIRECTORY, str(directory)) for argument in arguments)]
        variables = {variable["name"]: variable.get("value", address) for variable in container["env"]}
        for volume, keys in secrets.items():
            mount_secret(directory / volume, keys)
        (directory / "scratch").mkdir()
        mounts = {mount["mountPath"]: str(directory / mount["name"]) for mount in container["volumeMounts"]}
        variables = {name: mounts.get(value, value) for name, value in variables.items()}
        with (directory / "stdout").open("w") as stdout:
            process = self.enter_context(subprocess.Popen(command, env=variables, stdout=stdout))
        self.callback(process.kill)
        self.routers.append(started := Haproxy(address, process, directory, routing))
        started.loopback = Haproxy(loopback, process, directory, routing)
        until(lambda: process.poll() is not None or started.counters())
        assert process.returncode is None
        until(lambda: all(state.usable or state.problem for state in started.counters().secrets.values()))
        return started

    def reroute(self, router, routing):
        router.routing = routing
        self.apply_services(routing)
        until(lambda: router.counters().routing == self._with_pods(routing).id)

    def unused_address(self):
        return next(self._addresses)

    def expire_dns(self):
        self._cache.clear()

    def _with_pods(self, routing):
        endpoints = (
            Endpoint(
                pod.address,
                pod.labels[names.RELEASE_LABEL],
                pod.labels.get(names.GPU_CLASS_LABEL) or "",
                SEQUENCE_POD.items() <= pod.labels.items(),
                pod.name.replace(" ", "-"),
            )
            for pod in self.pods
            if pod.is_ready
        )
        return replace(routing, endpoints=tuple(endpoints))

    def _operate(self):
        while not self._ended.wait(0.05):
            for each in self.routers:
                if self.operator_is_up and each.follows_routes:
                    (staged := each.directory / "staged").write_text(self._with_pods(each.routing).text)
                    staged.replace(each.directory / haproxy.ROUTES_FILE)

    def _stop_dns(self):
        with socket.socket(type=socket.SOCK_DGRAM) as waker:
            waker.sendto(b"", self._dns_address)

    def _serve_dns(self):
        with self._dns:
            while (received := self._dns.recvfrom(512))[0]:
                query, asker = received
                self.queries += 1
                if self._cache.get(query[12:], (0,))[0] < time.monotonic():
                    self._cache[query[12:]] = (time.monotonic() + DNS_CACHE_SECONDS, self._answer(query))
                if self.dns_is_up:
                    self._dns.sendto(query[:2] + self._cache[query[12:]][1][2:], asker)

    def _answer(self, query):
        """Answers like CoreDNS, for which a headless Service with no ready pod is no name at all."""
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        (kind,), selector = struct.unpack_from("!H", query, at + 1), self.selectors.get(".".join(labels))
        pods = [pod for pod in self.pods if selector and pod.is_ready and selector.items() <= pod.labels.items()]
        family = {1: socket.AF_INET, 28: socket.AF_INET6}[kind]
        addresses = [socket.inet_pton(family, pod.address) for pod in pods if _family(pod.address) == family]
        records = [struct.pack("!HHHIH", 0xC00C, kind, 1, 5, len(address)) + address for address in addresses]
        header = query[:2] + struct.pack("!5H", 0x8400 if pods else 0x8403, 1, len(records), 0, 0)
        return header + query[12 : at + 5] + b"".join(records)
