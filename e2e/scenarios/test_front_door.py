"""Tokens and TLS, through the real HAProxy and kubelet, with Triton's and OpenAI's own clients."""

import json
import secrets
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tritonclient.utils import InferenceServerException

from e2e.clients.callers import caller
from e2e.clients.load import steady_load
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import SYSTEM, Credentials, accepts, connect, is_ready
from e2e.harness.routers import all_pods, await_pods, by_caller
from e2e.llm.fixtures import apply_example, hub
from e2e.models import checkpoints, tiny
from e2e.simulation import gpus
from tests.chart import dashboard
from tests.servers.authority import PrivateAuthority

__all__ = ["apply_example", "hub"]

TOKENS = {"tokenSecretName": "tokens"}
BOTH = TOKENS | {"tlsSecretName": "certificate"}
REQUESTS = "caller_requests_total"
KUBELET_SECONDS = 150


class Owner:
    """Does what docs/front-door.md tells a model's owner to."""

    def __init__(self, lab, name, directory):
        self.lab, self.name, self.authority = lab, name, PrivateAuthority()
        self.trusted = directory / "ca.crt"
        self.trusted.write_text(self.authority.pem)

    def set_tokens(self, *of_shop, secret="tokens", **others):
        self.lab.apply_secret(self.lab.namespace, secret, {"shop": "".join(f"{token}\n" for token in of_shop)} | others)

    def issue_certificate(self):
        with self.lab.address(self.name, "http") as address:
            certificate, key = self.authority.issue(address.partition(":")[0])
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "certificate"}}
        secret |= {"type": "kubernetes.io/tls", "stringData": {"tls.crt": certificate, "tls.key": key}}
        self.lab.kubectl("apply", "-f=-", input=json.dumps(secret))
        return certificate

    def hurry_kubelets(self):
        routers = f"enginefleet.dev/model={self.name},enginefleet.dev/role=router"
        self.lab.kubectl("annotate", "pods", "-l", routers, "--overwrite", f"refreshed={time.time()}")

    def await_routers(self, *, tokens, certificate=None):
        def has_them(router):
            where = (router["status"]["podIP"], 8000)
            has_certificate = not certificate or ssl.get_server_certificate(where, timeout=5) == certificate
            return has_certificate and by_caller(router, "tokens")["shop"] == tokens

        routers = self.lab.pods(self.name, "router")
        wait_until("the routers to follow their Secrets", lambda: all(map(has_them, routers)), KUBELET_SECONDS)


@pytest.fixture
def owner(lab, tmp_path):
    lab.hardware(one=[gpus.l4()])
    return Owner(lab, "model", tmp_path)


def new_tokens(count):
    return [secrets.token_hex(32) for _ in range(count)]


def refusals(lab, credentials):
    """The statuses with which Triton's HTTP and gRPC clients are refused."""
    statuses = []
    for protocol in ("http", "grpc"):
        with lab.address("model", protocol) as address, connect(address, protocol, "model", credentials) as infer:
            with pytest.raises(InferenceServerException) as refusal:
                infer(tiny.X)
            statuses.append(refusal.value.status().removeprefix("StatusCode."))
    return statuses


REFUSED = ["401", "UNAUTHENTICATED"]


def assert_nothing_failed(*loads):
    for client, tally in (entry for load in loads for entry in load.items()):
        assert tally.failures == [], client
        assert tally.factors.total() > 20, client


def rotate_and_renew(lab, owner, credentials, *, hurry):
    """Rotates the token and renews the certificate, under clients that keep their connections and ones that do not."""
    old, (new,) = credentials.token, new_tokens(1)
    with (
        steady_load(lab, "model", credentials=credentials) as kept,
        steady_load(lab, "model", credentials=credentials, reconnects=True) as renewed,
    ):
        owner.set_tokens(old, new)
        certificate = owner.issue_certificate()
        hurry()
        owner.await_routers(tokens=2, certificate=certificate)
        credentials.token = new
        time.sleep(1)
        owner.set_tokens(new)
        hurry()
        owner.await_routers(tokens=1)
        assert refusals(lab, Credentials(old, owner.trusted)) == REFUSED
        time.sleep(1)
    assert_nothing_failed(kept, renewed)


def test_a_model_waits_for_its_secret_admits_only_tokens_and_rotates_them_and_its_certificate(lab, owner):
    first, wrong = new_tokens(2)
    owner.set_tokens(first)
    with caller(lab, "two") as neighbour:
        lab.serve("model", tiny.times(2), access=BOTH, router={"accessLog": True})
        failure = lab.wait_failure("model", "TlsSecretMissing")
        assert failure.evidence
        assert "kubectl create secret tls" in lab.cli("explain", "model")
        lab.wait("model", lambda status: status.available_replicas and status.state == "Failed")
        with lab.address("model", "http") as address:
            assert not accepts(address)

        owner.issue_certificate()
        owner.hurry_kubelets()
        status = lab.wait("model", lambda status: is_ready(status) and not status.last_failure_info)
        assert (status.access.tokens, status.access.tls) == (True, True)
        assert status.url.startswith("https://")
        routers, (server,) = await_pods(lab, "router", 2), lab.pods("model")
        hosts = (f"model.{lab.namespace}.svc.cluster.local.", server["status"]["podIP"])
        ports = [f"{host}:{port}" for host in hosts for port in (8000, 8001, 8002)]
        assert neighbour.reaches(ports) == [*ports[:3], ports[-1]]

    for token in (None, wrong):
        assert refusals(lab, Credentials(token, owner.trusted)) == REFUSED
    credentials = Credentials(first, owner.trusted)
    rotate_and_renew(lab, owner, credentials, hurry=owner.hurry_kubelets)

    after = all_pods(lab, "router")
    assert [pod["metadata"]["uid"] for pod in after] == [pod["metadata"]["uid"] for pod in routers]
    assert {pod["status"]["containerStatuses"][0]["restartCount"] for pod in after} == {0}
    assert sum(by_caller(router, REQUESTS)["shop"] for router in routers) > 120
    logs = lab.kubectl("logs", "-l=enginefleet.dev/role in (router,server)", "--tail=-1")
    assert '"caller":"shop"' in logs
    logs += lab.cluster.kubectl("logs", "-n", SYSTEM, "-l=enginefleet.dev/role", "--tail=-1")
    shown = logs + lab.kubectl("get", "imodel,deployments,pods,events", "-o=json")
    assert [token for token in (first, wrong, credentials.token) if token in shown] == []


@pytest.mark.long
def test_a_rotation_and_a_renewal_need_no_touch_of_the_pods(lab, owner):
    credentials = Credentials(*new_tokens(1), owner.trusted)
    owner.set_tokens(credentials.token)
    lab.serve("model", tiny.times(2), access=BOTH)
    lab.wait_failure("model", "TlsSecretMissing")
    owner.issue_certificate()
    lab.wait("model", lambda status: is_ready(status) and not status.last_failure_info, KUBELET_SECONDS)
    rotate_and_renew(lab, owner, credentials, hurry=lambda: None)


@pytest.mark.long
def test_tokens_come_change_their_secret_and_go_under_load(lab, owner):
    credentials = Credentials(*new_tokens(1))
    owner.set_tokens(credentials.token)
    lab.serve("model", tiny.times(2))
    lab.wait_ready("model")
    await_pods(lab, "router", 2)
    pods = lab.pod_names("model")
    with (
        steady_load(lab, "model", credentials=credentials) as kept,
        steady_load(lab, "model", credentials=credentials, reconnects=True) as renewed,
    ):
        lab.edit("model", access=TOKENS)
        assert lab.wait_ready("model").access.tokens
        assert refusals(lab, Credentials()) == REFUSED

        lab.edit("model", access={"tokenSecretName": "other"})
        lab.wait_failure("model", "TokenSecretMissing")
        owner.set_tokens(credentials.token, secret="other")
        owner.hurry_kubelets()
        lab.wait_ready("model")

        lab.edit("model", access=None)
        assert not lab.wait_ready("model").access.tokens
        assert lab.infer("model", tiny.X).tolist() == [[2, 4, 6, 8]]
    assert_nothing_failed(kept, renewed)
    assert lab.pod_names("model") == pods


@pytest.mark.long
def test_a_bad_secret_closes_an_open_model_and_only_a_token_wakes_it(lab, owner, monitor):
    credentials = Credentials(*new_tokens(1))
    lab.serve("model", tiny.times(2), sleepAfterSeconds=5)
    lab.wait("model", lambda status: status.state == "Sleeping")
    open_routers = all_pods(lab, "router")
    lab.edit("model", access=TOKENS)
    lab.wait_failure("model", "TokenSecretMissing", 40)
    monitor.await_alert("ModelAccessBroken", namespace=lab.namespace, reason="TokenSecretMissing")
    addresses = [f"{pod['status']['podIP']}:8000" for pod in open_routers]
    wait_until("the open routers to go", lambda: not any(map(accepts, addresses)), 30)

    owner.set_tokens(credentials.token, search="two words")
    owner.hurry_kubelets()
    await_pods(lab, "router", 2)
    assert "search" in lab.wait_failure("model", "TokenSecretMalformed").message
    for _ in range(5):
        assert refusals(lab, Credentials()) == REFUSED
        time.sleep(1)
    assert lab.pods("model") == []
    with lab.address("model", "grpc") as address, connect(address, "grpc", "model", credentials) as infer:
        assert infer(tiny.X).as_numpy("y").tolist() == [[2, 4, 6, 8]]
    wait_until("the dashboard's data", lambda: all(map(monitor.query, dashboard.queries("tokens"))), 30)

    lab.kubectl("delete", "secret", "tokens")
    owner.hurry_kubelets()
    assert not is_ready(lab.wait("model", lambda status: status.state == "Failed"))
    assert refusals(lab, credentials) == REFUSED


@pytest.mark.long
def test_openais_client_streams_through_a_rotation_and_a_renewal(lab, apply_example, monitor, tmp_path):
    name, (old, new) = "smollm-chat", new_tokens(2)
    lab.hardware(one=[gpus.l4().but(pass_milliseconds=10)])
    owner = Owner(lab, name, tmp_path)
    owner.set_tokens(old)
    apply_example(name, checkpoints.tiny_chat(tmp_path / "chat"), {"access": BOTH})
    lab.wait(name, lambda status: status.url)
    wait_until("the Service", lambda: lab.kubectl("get", "service", name))
    owner.issue_certificate()
    assert lab.wait_ready(name).url == f"https://{name}.{lab.namespace}.svc:8000/v1"
    await_pods(lab, "router", 2)

    def stream(token):
        http = openai.DefaultHttpxClient(verify=Credentials(authority=owner.trusted).tls_context())
        with openai.OpenAI(base_url=f"https://{address}/v1", api_key=token, max_retries=0, http_client=http) as client:
            messages = [{"role": "user", "content": "a, a."}]
            chunks = list(client.chat.completions.create(model=name, messages=messages, max_tokens=300, stream=True))
        return chunks[-1].choices[0].finish_reason

    def streams_during(change, token):
        done, streams = pool.submit(change), [pool.submit(stream, token)]
        while not done.done():
            time.sleep(1)
            streams.append(pool.submit(stream, token))
        done.result()
        assert {future.result() for future in streams} == {"length"}

    def add_and_renew():
        owner.set_tokens(old, new)
        certificate = owner.issue_certificate()
        owner.hurry_kubelets()
        owner.await_routers(tokens=2, certificate=certificate)

    def remove():
        owner.set_tokens(new)
        owner.hurry_kubelets()
        owner.await_routers(tokens=1)

    with lab.address(name, "http") as address, ThreadPoolExecutor(16) as pool:
        lab.await_route(address)
        streams_during(add_and_renew, old)
        streams_during(remove, new)
        with pytest.raises(openai.AuthenticationError):
            stream(old)

    # Prometheus gets the server's metrics, though not its client port.
    wait_until("metrics", lambda: monitor.query(f'trtllm_request_success_total{{namespace="{lab.namespace}"}} > 0'), 30)
    assert not accepts(f"{lab.pods(name)[0]['status']['podIP']}:8000")
