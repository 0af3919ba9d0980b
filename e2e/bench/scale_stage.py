"""A control plane whose API server records who writes, and real operator processes against it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

import urllib3

from e2e.cluster import toolchain
from e2e.cluster.control_plane import ControlPlane, create_crds
from e2e.cluster.process import Daemon, kill_all
from e2e.cluster.shell import wait_until
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json
from enginefleet.controller.settings import Settings
from enginefleet.kube.kinds import Kind

NAMESPACE = "default"
RUNTIME = Runtime(triton_image="triton.test/tritonserver:25.08-py3", tensorrt_version="10.13.2.6")
SETTINGS = Settings(namespace=NAMESPACE, image="enginefleet:test", runtimes={"default": RUNTIME})

WORKLOAD_CONTROLLERS = ("deployment", "replicaset", "persistentvolume-binder", "pvc-protection", "pv-protection")
ALL_CONTROLLERS = (*WORKLOAD_CONTROLLERS, "disruption", "garbagecollector")
"""The controllers that act on our objects. Tests omit the last two, so that only the operator deletes things."""

_PARALLEL_WRITES = 8
_OPERATORS = "operators"
_WRITE_VERBS = ["create", "update", "patch", "delete", "deletecollection"]
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": [_OPERATORS], "verbs": _WRITE_VERBS}],
}


@dataclass(frozen=True)
class Write:
    """A request by an operator, whether or not it succeeded or changed anything."""

    operator: str
    resource: str
    name: str
    at: datetime


class GoneError(RuntimeError):
    """There is no such object."""


class Api:
    """An admin's client with as little overhead as Python allows, so that baselines are not flattered by ours."""

    def __init__(self, plane: ControlPlane) -> None:
        admin, authority = plane.authority.pair("admin"), plane.authority.pair("ca")
        self._pool = urllib3.HTTPSConnectionPool(
            plane.address,
            plane.port,
            maxsize=32,
            retries=False,
            ca_certs=str(authority.certificate),
            cert_file=str(admin.certificate),
            key_file=str(admin.key),
        )

    def get(self, kind: Kind, namespace: str = "", name: str = "") -> Json:
        return self._call("GET", kind.path(namespace, name))

    def create(self, kind: Kind, body: Json) -> Json:
        return self._call("POST", kind.path(body["metadata"].get("namespace", "")), body)

    def merge(self, kind: Kind, namespace: str, name: str, patch: Json, subresource: str = "") -> Json:
        return self._call("PATCH", kind.path(namespace, name) + subresource, patch, "application/merge-patch+json")

    def edit_status(self, kind: Kind, name: str, operations: list[Json]) -> Json:
        return self._call("PATCH", f"{kind.path('', name)}/status", operations, "application/json-patch+json")

    def delete(self, kind: Kind, namespace: str, name: str, options: Json | None = None) -> None:
        self._call("DELETE", kind.path(namespace, name), options)

    def watch(self, kind: Kind, selector: str = "") -> Iterator[Json]:
        fields = {"watch": "true", "labelSelector": selector}
        for line in self._pool.request("GET", kind.path(), fields=fields, preload_content=False):
            yield json.loads(line)

    def _call(self, method: str, path: str, body: object = None, content_type: str = "application/json") -> Json:
        content = body and json.dumps(body)
        response = self._pool.request(method, path, body=content, headers={"Content-Type": content_type})
        if response.status >= 300:
            error = GoneError if response.status == HTTPStatus.NOT_FOUND else RuntimeError
            raise error(f"{method} {path} answered {response.status}: {response.data[:500]!r}")
        return response.json()


class Stage:
    def __init__(self, plane: ControlPlane, cleanup: ExitStack) -> None:
        self._plane, self._cleanup = plane, cleanup
        self.api, self.kubeconfig = Api(plane), plane.kubeconfig
        self._writes: list[Write] = []
        self._audit_bytes_read = 0

    def start_operator(self, name: str) -> subprocess.Popen[bytes]:
        """Starts an operator and waits until it is healthy. Its name is its user in the audit log."""
        kubeconfig, authority = self._plane.directory / f"{name}.kubeconfig", self._plane.authority
        identity = authority.issue(name, f"/O=system:masters/O={_OPERATORS}/CN={name}")
        authority.write_kubeconfig(kubeconfig, self._plane.url, identity)
        metrics, health = _free_ports(2)
        command = [Path(sys.executable).with_name("enginefleet"), "operator"]
        command += [f"--metrics-port={metrics}", f"--health-port={health}"]
        environment = {"KUBECONFIG": str(kubeconfig), "ENGINEFLEET_SETTINGS": SETTINGS.model_dump_json(by_alias=True)}
        with (self._plane.directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)

        def is_healthy() -> bool:
            assert process.poll() is None, self.log(name)
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", health)) == 0

        wait_until(f"operator {name}", is_healthy)
        return process

    def log(self, operator: str) -> str:
        return (self._plane.directory / f"{operator}.log").read_text()

    def writes(self) -> list[Write]:
        """Returns the operators' writes in order of arrival, except those to Leases."""
        with (self._plane.directory / "audit.log").open("rb") as audit:
            audit.seek(self._audit_bytes_read)
            *lines, unfinished = audit.read().split(b"\n")
            self._audit_bytes_read = audit.tell() - len(unfinished)
        found = (
            Write(
                entry["user"]["username"],
                "/".join(filter(None, map(entry["objectRef"].get, ("resource", "subresource")))),
                entry["objectRef"].get("name", ""),
                datetime.fromisoformat(entry["requestReceivedTimestamp"]),
            )
            for entry in map(json.loads, lines)
        )
        added = [write for write in found if write.resource != "leases"]
        self._writes = sorted(self._writes + added, key=lambda write: write.at)
        return self._writes


@contextmanager
def open_stage(controllers: Sequence[str] = WORKLOAD_CONTROLLERS) -> Iterator[Stage]:
    with tempfile.TemporaryDirectory(prefix="stage-") as name, ExitStack() as cleanup:
        directory, (port, *etcd_ports) = Path(name), _free_ports(3)
        (directory / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
        (directory / "audit.log").touch()
        plane = ControlPlane(directory, "127.0.0.1", port)
        cleanup.callback(kill_all, directory)
        plane.start_api_server(
            *etcd_ports,
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            f"--audit-policy-file={directory / 'audit.json'}",
            f"--audit-log-path={directory / 'audit.log'}",
            "--audit-log-maxsize=10000",
        )
        create_crds(plane.kubeconfig)
        if controllers:
            _start_controllers(plane, controllers)
        yield Stage(plane, cleanup)


def for_each(step: Callable[[Any], object], items: Iterable[object]) -> None:
    with ThreadPoolExecutor(_PARALLEL_WRITES) as pool:
        for _ in pool.map(step, items):
            pass


def _start_controllers(plane: ControlPlane, controllers: Sequence[str]) -> None:
    common = [f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    common += ["--kube-api-qps=200", "--kube-api-burst=400"]
    chosen = [f"--controllers={','.join(controllers)}", "--pvclaimbinder-sync-period=1s"]
    for program, flags in {"kube-scheduler": common, "kube-controller-manager": common + chosen}.items():
        Daemon(plane.directory, program).start(toolchain.binary(program), *flags)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
