"""enginefleet installed in a test cluster, as its users meet it: Helm, kubectl, the CLI and Triton's client."""

import json
import shlex
import socket
import ssl
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from e2e.cluster.base import Cluster
from e2e.cluster.shell import REPOSITORY, run, wait_until
from e2e.images import product
from e2e.models import minilm
from e2e.simulation.bases import TENSORRT_VERSION
from enginefleet.api import names
from enginefleet.api.gpunode import AgentReport, GpuNode
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, InterfaceChange, ModelStatus
from enginefleet.kube import kinds
from enginefleet.kube.client import Kube

CHART = REPOSITORY / "charts/enginefleet"
SYSTEM = "enginefleet"
CLI = Path(sys.executable).with_name("enginefleet")

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]


def runtime_values(built: product.Images, tensorrt_version: str = TENSORRT_VERSION) -> Json:
    return {"tritonImage": built.triton, "builderImage": built.builder, "tensorrtVersion": tensorrt_version}


class Fleet:
    """Use it inside `cluster.network()`."""

    def __init__(self, cluster: Cluster, built: product.Images, namespace: str = "default") -> None:
        self.cluster, self.images, self.namespace = cluster, built, namespace
        self.kube = Kube(kubeconfig=str(cluster.kubeconfig))

    def install(self, *overrides: Json, chart: Path = CHART) -> None:
        """Install or upgrade, and wait for the operator and the agents."""
        simulated = {
            "operator": {"image": self.images.operator},
            "runtimes": {"default": runtime_values(self.images)},
            "source": {"env": [minilm.HUB_VARIABLE]},
        }
        if chart == CHART:
            simulated["router"] = {"image": self.images.router}
            # The tests' clients and their Prometheus are no pods, so they are admitted by address.
            simulated["access"] = {"from": [{"ipBlock": {"cidr": self.cluster.client_range}}]}
            simulated["monitoring"] = {"from": [{"ipBlock": {"cidr": f"{self.cluster.host_address}/32"}}]}
        flags = []
        for index, values in enumerate([simulated, *overrides]):
            (path := self.cluster.directory / f"values-{index}.json").write_text(json.dumps(values))
            flags.append(f"--values={path}")
        self.cluster.helm("upgrade", "--install", "enginefleet", chart, "-n", SYSTEM, "--create-namespace", *flags)
        self.cluster.kubectl(
            "rollout",
            "status",
            "-n",
            SYSTEM,
            "deployments,daemonsets",
            "-l=app.kubernetes.io/managed-by=Helm",
            "--timeout=120s",
        )

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        return self.cluster.kubectl(f"--namespace={self.namespace}", *arguments, input=input)

    def cli(self, *arguments: str) -> str:
        return run(CLI, *arguments, f"--kubeconfig={self.cluster.kubeconfig}", f"--namespace={self.namespace}")

    def apply(self, name: str, **spec: object) -> None:
        metadata = {"namespace": self.namespace, "name": name}
        self.kube.apply(kinds.INFERENCE_MODEL, kinds.INFERENCE_MODEL.manifest(metadata, spec=spec), "user")

    def apply_secret(self, namespace: str, name: str, values: dict[str, str]) -> None:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}
        self.cluster.kubectl("apply", "-n", namespace, "-f=-", input=json.dumps(secret))

    def edit(self, name: str, **spec: object) -> None:
        self.kube.merge(kinds.INFERENCE_MODEL, self.namespace, name, {"spec": spec})

    def model(self, name: str) -> InferenceModel:
        return InferenceModel.model_validate(self.kube.get(kinds.INFERENCE_MODEL, self.namespace, name))

    def agent(self, node: str, runtime: str = "default") -> AgentReport | None:
        raw = self.kube.get(kinds.GPU_NODE, "", node)
        return GpuNode.model_validate(raw).status.runtimes.get(runtime) if raw else None

    def labels(self, node: str) -> dict[str, str]:
        labels = self.kube.get(kinds.NODE, "", node)["metadata"]["labels"]
        return {key: value for key, value in labels.items() if names.GROUP in key}

    def pods(self, name: str, role: str = "server") -> list[Json]:
        """Less those that are on their way out."""
        selector = f"{names.MODEL_LABEL}={names.short_name(name)},{names.ROLE_LABEL}={role}"
        return _staying(self.kube.list(kinds.POD, self.namespace, label_selector=selector))

    def pod_names(self, name: str) -> set[str]:
        return {pod["metadata"]["name"] for pod in self.pods(name)}

    def deployments(self, name: str) -> list[str]:
        """As `deployment.apps/NAME`: one for each release that runs."""
        selector = f"{names.MODEL_LABEL}={names.short_name(name)},{names.ROLE_LABEL}=server"
        return self.kubectl("get", "deployments", "-l", selector, "-o=name").split()

    def system_pods(self, role: str, node: str | None = None) -> list[Json]:
        pods = _staying(self.kube.list(kinds.POD, SYSTEM, label_selector=f"{names.ROLE_LABEL}={role}"))
        return [pod for pod in pods if node in (None, pod["spec"].get("nodeName"))]

    def operator_restarts(self) -> int:
        return sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in self.system_pods("operator"))

    def wait(self, name: str, condition: Callable[[ModelStatus], object], timeout: float = 120) -> ModelStatus:
        """Until a status of the current spec meets the condition."""
        seen = []

        def holds() -> bool:
            model = self.model(name)
            check_invariants(model.status)
            seen[:] = [model.status]
            return model.status.observed_generation == model.metadata.generation and bool(condition(model.status))

        try:
            wait_until(f"model {name}", holds, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.cli('status', name)}\n{self.cli('explain', name)}") from None
        return seen[0]

    def wait_ready(self, name: str, timeout: float = 120) -> ModelStatus:
        return self.wait(name, is_ready, timeout)

    def wait_failure(self, name: str, reason: str, timeout: float = 120) -> FailureInfo:
        return self.wait(name, lambda status: reason_of(status) == reason, timeout).last_failure_info

    def approve_change(self, name: str, timeout: float = 120) -> InterfaceChange:
        """Wait until a change is held for its clients, and run the command that the status gives."""
        held = self.wait(name, lambda s: s.interface_change and s.interface_change.approve_command, timeout)
        self.cluster.kubectl(*shlex.split(held.interface_change.approve_command)[1:])
        return held.interface_change

    def address(self, name: str, protocol: str) -> AbstractContextManager[str]:
        return self.cluster.service(self.namespace, names.short_name(name), 8001 if protocol == "grpc" else 8000)

    def await_route(self, address: str) -> None:
        wait_until("kube-proxy to learn of the pods", lambda: accepts(address), 20)

    def infer(self, name: str, inputs: Arrays, output: str = "y", protocol: str = "grpc") -> np.ndarray:
        """One request through the model's Service."""
        with self.address(name, protocol) as address:
            self.await_route(address)
            with connect(address, protocol, name) as infer:
                return infer(inputs).as_numpy(output)

    def mounted_plans(self, pod: Json) -> list[Json]:
        """Every plan that the pod can see, read from inside it."""
        script = "python3 -m simulation.plan $(find /engines -name '*.plan')"
        output = self.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script)
        return [json.loads(line) for line in output.splitlines()]

    def gpu_class_of(self, pod: Json) -> str:
        """As the launcher announced it."""
        return self.kubectl("logs", pod["metadata"]["name"], "--limit-bytes=200").splitlines()[0].rpartition(" ")[2]


@dataclass
class Credentials:
    """What a client has. A new token takes effect with its next request."""

    token: str | None = None
    authority: Path | None = None
    """The certificate to trust. Without one, the client speaks no TLS."""

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}

    @property
    def scheme(self) -> str:
        return "https" if self.authority else "http"

    def tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self.authority)


ANONYMOUS = Credentials()


@contextmanager
def connect(
    address: str, protocol: str, name: str, credentials: Credentials = ANONYMOUS
) -> Iterator[Callable[[Arrays], Any]]:
    """A function that sends one request with Triton's own client, on one connection."""
    library = tritonclient.grpc if protocol == "grpc" else tritonclient.http
    # A node that is switched off answers nothing, not even with a reset.
    for_client, for_request = ({}, {"client_timeout": 30}) if protocol == "grpc" else ({"network_timeout": 30}, {})
    if credentials.authority and protocol == "grpc":
        for_client = {"ssl": True, "root_certificates": str(credentials.authority)}
    elif credentials.authority:
        for_client |= {"ssl": True, "ssl_context_factory": credentials.tls_context}
    with library.InferenceServerClient(address, **for_client) as client:

        def infer(inputs: Arrays) -> Any:
            tensors = [library.InferInput(k, list(v.shape), np_to_triton_dtype(v.dtype)) for k, v in inputs.items()]
            for tensor, array in zip(tensors, inputs.values(), strict=True):
                tensor.set_data_from_numpy(array)
            return client.infer(name, tensors, headers=credentials.headers, **for_request)

        yield infer


def is_ready(status: ModelStatus) -> bool:
    return any(condition.type == "Ready" and condition.status == "True" for condition in status.conditions)


def reason_of(status: ModelStatus) -> str | None:
    return status.last_failure_info and status.last_failure_info.reason


def is_serving(pod: Json) -> bool:
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def check_invariants(status: ModelStatus) -> None:
    """What Flux, Argo CD and `kubectl wait` rely on, in every status that a test comes across."""
    true = [condition.type for condition in status.conditions if condition.status == "True"]
    assert len(true) == bool(status.conditions), status.conditions
    assert all(condition.observed_generation == status.observed_generation for condition in status.conditions)
    newest = status.canary.revision if status.canary else status.serving_revision
    assert not is_ready(status) or newest == status.target_revision
    assert status.last_failure_info is None or status.last_failure_info.remedy


def _staying(pods: Iterator[Json]) -> list[Json]:
    """Kubernetes keeps a pod that a kubelet refused or evicted, as Failed."""
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] != "Failed"]


def accepts(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), timeout=0.5):
        return True
    return False
