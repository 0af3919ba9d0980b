"""A three-node cluster whose GPUs each scenario chooses, with a web server for its models."""

import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from itertools import count
from pathlib import Path

import onnx
import psutil

from e2e.cluster.base import Cluster, NodeSpec
from e2e.cluster.process import Daemon
from e2e.cluster.shell import CommandError, wait_until
from e2e.harness.fleet import CHART, SYSTEM, Fleet, Json
from e2e.models import minilm
from e2e.simulation import gpus
from e2e.simulation.gpus import Fixture, Gpu
from e2e.supplies import Supplies, gather
from enginefleet.api import names
from enginefleet.api.gpunode import EngineReport
from enginefleet.kube import kinds
from tests.servers.files import FileServer

NODES = ("one", "two", "three")
CACHE = "/var/lib/enginefleet/default"
DRAIN_SECONDS = 4
_VALUES = {"agent": {"checkIntervalSeconds": 2}}
_UNUSED = {"key": "e2e/unused", "effect": "NoSchedule"}
_RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


class Lab(Fleet):
    def __init__(self, cluster: Cluster, supplies: Supplies, web: FileServer) -> None:
        super().__init__(cluster, supplies.plain)
        self.upgraded, self.llm, self.web = supplies.upgraded, supplies.llm, web
        self.supplies, self._numbers = supplies, count()

    def install(self, *overrides: Json, chart: Path = CHART) -> None:
        super().install(_VALUES, *overrides, chart=chart)

    def new_namespace(self) -> str:
        self.namespace = f"tenant-{secrets.token_hex(3)}"
        namespace = {"name": self.namespace, "labels": _RESTRICTED}
        kind = kinds.Kind("v1", "Namespace", "namespaces")
        self.kube.create(kind, kind.manifest(namespace))
        account = (kinds.Kind("v1", "ServiceAccount", "serviceaccounts"), self.namespace, "default")
        wait_until("the namespace's service account", lambda: self.kube.get(*account))
        return self.namespace

    @contextmanager
    def other_tenant(self) -> Iterator["Lab"]:
        """The same lab, seen from a namespace of its own. Its models go at the end."""
        other = copy(self)
        other.new_namespace()
        try:
            yield other
        finally:
            other.kubectl("delete", "imodel", "--all")

    def hardware(self, **nodes: Sequence[Gpu] | Fixture) -> None:
        """Give these nodes these GPUs, and keep models off the other nodes."""
        fixtures = {node: have if isinstance(have, Fixture) else Fixture(tuple(have)) for node, have in nodes.items()}
        for node, fixture in fixtures.items():
            self.cluster.set_gpus(node, fixture)
        for node, fixture in fixtures.items():
            wait_until(f"{node} to notice its GPUs", lambda n=node, f=fixture: self._has_noticed(n, f))
        for node in NODES:
            self.kube.merge(kinds.NODE, "", node, {"spec": {"taints": [] if node in nodes else [_UNUSED]}})

    def change_gpus(self, node: str, **changes: object) -> None:
        self.cluster.set_gpus(node, [gpu.but(**changes) for gpu in self.cluster.fixture(node).gpus])

    def host(self, model: onnx.ModelProto | bytes, **save_options: object) -> str:
        """Returns its URL."""
        path = self.web.directory / str(next(self._numbers)) / "model.onnx"
        path.parent.mkdir()
        path.write_bytes(model) if isinstance(model, bytes) else onnx.save(model, path, **save_options)
        return f"http://models.test:{self.web.port}/{path.relative_to(self.web.directory)}"

    def serve(self, name: str, model: onnx.ModelProto | str, **spec: object) -> None:
        """Apply a small model, with short waits in its rollouts."""
        uri = model if isinstance(model, str) else self.host(model)
        spec["rollout"] = {"drainSeconds": DRAIN_SECONDS, "minReadySeconds": 1, **spec.get("rollout", {})}
        spec["build"] = {"maxBatchSize": 8, **spec.get("build", {})}
        self.apply(name, storageUri=uri, **spec)

    def serve_as_is(self, name: str, model: onnx.ModelProto, **spec: object) -> None:
        """With every default, as the benchmarks do."""
        self.apply(name, storageUri=self.host(model), **spec)

    def engines(self, node: str, revision: str | None = None, runtime: str = "default") -> list[EngineReport]:
        agent = self.agent(node, runtime)
        return [engine for engine in (agent.engines if agent else []) if revision in (None, engine.revision)]

    def cache(self, node: str, *parts: str) -> Path:
        return self.cluster.node_path(node, CACHE).joinpath(*parts)

    def events(self, name: str) -> list[Json]:
        return list(self.kube.list(kinds.EVENT, self.namespace, field_selector=f"involvedObject.name={name}"))

    def in_agent(self, node: str, *command: str) -> str:
        (pod,) = self.system_pods("agent", node)
        return self.cluster.kubectl("exec", "-n", SYSTEM, pod["metadata"]["name"], "--", *command)

    def processes(self, node: str, *words: str) -> list[psutil.Process]:
        """Those on this node of our own cluster whose command line has these words."""
        found = []
        root = psutil.Process(Daemon(self.cluster.directory / "nodes" / node, "node").require())
        for process in root.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if set(words) <= {Path(word).name for word in process.cmdline()} else []
        return found

    def kill(self, pod: Json) -> None:
        where = kinds.POD.path(pod["metadata"]["namespace"], pod["metadata"]["name"])
        self.cluster.kubectl("delete", f"--raw={where}?gracePeriodSeconds=0")

    def clear(self) -> None:
        """Delete every model without waiting for drains, and wait until the agents have let go."""
        self.cluster.kubectl("delete", "imodel", "--all", "--all-namespaces")

        def is_empty() -> bool:
            pods = list(self.kube.list(kinds.POD, label_selector=names.MODEL_LABEL))
            for pod in pods:
                if "deletionTimestamp" in pod["metadata"]:
                    self.cluster.kubectl("delete", "pods", "-A", "-l", names.MODEL_LABEL, "--force", "--wait=false")
                    break
            return not (pods or self.system_pods("holder") or any(map(self.engines, filter(self._has_agent, NODES))))

        wait_until("the models to go", is_empty)

    def end_dra(self) -> None:
        """Delete every claim with its pods, and give each node's GPUs back to the device plugin."""
        if not (nodes := self.cluster.dra_nodes()):
            return
        for pod in self.kube.list(kinds.POD):
            if pod["spec"].get("resourceClaims"):
                with suppress(CommandError):  # it went by itself
                    self.kill(pod)
        self.cluster.kubectl("delete", "resourceclaims", "--all", "--all-namespaces")
        for node in nodes:
            self.cluster.set_gpus(node, replace(self.cluster.fixture(node), dra=None))

        def is_clean(node: str) -> bool:
            return self.cluster.has_published(node) and not self.cluster.node_exec(node, "ls", gpus.CDI_DIRECTORY)

        wait_until("the DRA driver to let go", lambda: all(map(is_clean, nodes)))

    def _has_agent(self, node: str) -> bool:
        return bool(self.system_pods("agent", node))

    def _has_noticed(self, node: str, fixture: Fixture) -> bool:
        devices = {device.uuid for device in fixture.devices() if not device.lost}
        offered = self.kube.get(kinds.NODE, "", node)["status"]["allocatable"].get(fixture.resource, "0")
        agent = self.agent(node)
        if int(offered) != sum(not device.lost for device in fixture.offered().values()):
            return False
        if not self.cluster.has_published(node):
            return False
        if not fixture.gpus:
            return not self._has_agent(node)
        is_up = any(
            pod["status"].get("containerStatuses", [{}])[0].get("ready") for pod in self.system_pods("agent", node)
        )
        found = agent and {gpu.uuid for gpu in agent.gpus}
        return is_up and found == devices and agent.driver_version == fixture.driver_version


@contextmanager
def open_lab(cluster: Cluster, *, keep: bool = False, nodes: Sequence[str] = NODES) -> Iterator[Lab]:
    """With `keep`, a running cluster is used again and left running."""
    supplies = gather(cluster)
    with ExitStack() as stack:
        if not keep:
            stack.callback(cluster.stop)
        if keep and cluster.running:
            cluster.load_images(*supplies.images)
        else:
            cluster.start([NodeSpec(name, [gpus.l4()]) for name in nodes], supplies.images)
            minilm.start_hub(cluster)
        stack.enter_context(cluster.network())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lab = Lab(cluster, supplies, stack.enter_context(FileServer(directory, cluster.host_address)))
        lab.install()
        lab.clear()
        lab.end_dra()
        yield lab


def post_mortem(lab: Lab) -> str:
    selector = f"{names.ROLE_LABEL} in (operator,agent)"
    logs = lab.cluster.kubectl("logs", "-n", SYSTEM, "-l", selector, "--prefix", "--tail=30", "--ignore-errors")
    return lab.cluster.kubectl("get", "imodel,gpunodes,deployments,pods", "-A", "-o=wide") + logs
