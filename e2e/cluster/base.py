"""What every cluster provider offers."""

import json
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from e2e.cluster import toolchain
from e2e.cluster.process import kill_all
from e2e.cluster.shell import BUILD, run, wait_until
from e2e.simulation import node as simulation
from e2e.simulation.bases import plugins_image
from e2e.simulation.dra_devices import dra_devices
from e2e.simulation.gpus import Fixture, Gpu


@dataclass(frozen=True)
class NodeSpec:
    name: str
    # A fixture also sets the driver's version and the resource's name.
    gpus: Sequence[Gpu] | Fixture = ()
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def fixture(self) -> Fixture:
        return self.gpus if isinstance(self.gpus, Fixture) else Fixture(tuple(self.gpus))

    @property
    def all_labels(self) -> dict[str, str]:
        return {**({simulation.GPU_LABEL: "true"} if self.fixture.gpus else {}), **self.labels}


class Cluster(ABC):
    """A named cluster. All its state is on disk, so any process can pick it up by name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.directory = BUILD / "clusters" / name
        self.kubeconfig = self.directory / "kubeconfig"
        self.kubectl_script = self.directory / "kubectl"

    @property
    @abstractmethod
    def running(self) -> bool: ...

    @property
    @abstractmethod
    def host_address(self) -> str:
        """Where pods reach servers started inside `network()`. Every name under .test resolves to it."""

    @property
    @abstractmethod
    def client_range(self) -> str:
        """Where pods see calls from inside `network()` come from: `host_address`, or a node that passes them on."""

    @property
    @abstractmethod
    def prefix(self) -> list[str]:
        """Put before a command, runs it with access to the cluster's network."""

    @abstractmethod
    def network(self) -> AbstractContextManager[None]:
        """Move the calling thread, and the threads and processes it then starts, into that network."""

    @abstractmethod
    def prepare(self, images: Sequence[str] = ()) -> None:
        """Download, build and unpack what `start` needs. Optional: it lets that overlap with other work."""

    @abstractmethod
    def node_exec(self, node: str, *command: str) -> str: ...

    @abstractmethod
    def _create(self, nodes: Sequence[NodeSpec], images: Sequence[str]) -> None: ...

    @abstractmethod
    def _add_node(self, spec: NodeSpec, images: Sequence[str]) -> None: ...

    @abstractmethod
    def _remove_node(self, name: str) -> None: ...

    @abstractmethod
    def _load_images(self, images: Sequence[str]) -> None: ...

    @abstractmethod
    def _destroy(self) -> None: ...

    def start(self, nodes: Sequence[NodeSpec], images: Sequence[str] = ()) -> None:
        """Replace any cluster of this name, and return once the nodes are ready and offer their GPUs."""
        self.stop()
        self.prepare()
        self.directory.mkdir(parents=True)
        for spec in nodes:
            simulation.install(self.node_path(spec.name, simulation.DIRECTORY), spec.fixture)
        self._create(nodes, self._remember([plugins_image(), *images]))
        command = shlex.join([*self.prefix, str(toolchain.binary("kubectl")), f"--kubeconfig={self.kubeconfig}"])
        self.kubectl_script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.kubectl_script.chmod(0o755)
        self.kubectl("apply", "--validate=false", "--filename=-", input=simulation.manifests())
        if any(spec.fixture.dra for spec in nodes):
            self._update_device_class()
        wait_until("the default service account", lambda: self.kubectl("get", "serviceaccount", "default"))
        for spec in nodes:
            self._await_node(spec)

    def stop(self) -> None:
        """Remove the cluster, or whatever is left of it."""
        if self.directory.exists():
            kill_all(self.directory)
            self._destroy()
            shutil.rmtree(self.directory)

    def add_node(self, spec: NodeSpec) -> None:
        if self.node_path(spec.name, "/var/lib").exists():
            raise ValueError(f"there already is a node {spec.name}")
        simulation.install(self.node_path(spec.name, simulation.DIRECTORY), spec.fixture)
        self._add_node(spec, self._remember([]))
        if spec.fixture.dra:
            self._update_device_class()
        self._await_node(spec)

    def remove_node(self, name: str) -> None:
        """Switch the node off without draining it, and delete it."""
        had_dra = name in self.dra_nodes()
        self._remove_node(name)
        if had_dra:
            self._update_device_class()
        self.kubectl("delete", "node", name, "--ignore-not-found")
        # Kubernetes' own collector would take a minute to notice these.
        orphans = f"--field-selector=spec.nodeName={name}"
        self.kubectl("delete", "pods", "--all-namespaces", orphans, "--force", "--wait=false")

    def load_images(self, *images: str) -> None:
        """Put images on all nodes of the running cluster, and on those that join later."""
        self._load_images(images)
        self._remember(images)

    def kubectl(self, *arguments: str | Path, input: str | None = None) -> str:
        kubectl = toolchain.binary("kubectl")
        cache = f"--cache-dir={self.directory / 'kubectl-cache'}"
        return run(*self.prefix, kubectl, f"--kubeconfig={self.kubeconfig}", cache, *arguments, input=input)

    def helm(self, *arguments: str | Path) -> str:
        return run(*self.prefix, toolchain.binary("helm"), f"--kubeconfig={self.kubeconfig}", *arguments)

    @contextmanager
    def service(self, namespace: str, name: str, port: int) -> Iterator[str]:
        """The address at which a Service answers inside `network()`."""
        yield self.kubectl("get", "service", name, f"-n={namespace}", "-o=jsonpath={.spec.clusterIP}") + f":{port}"

    def node_path(self, node: str, path: str) -> Path:
        """Where this machine sees a path under the node's /var/lib."""
        return self.directory / "nodes" / node / "var-lib" / PurePosixPath(path).relative_to("/var/lib")

    def fixture(self, node: str) -> Fixture:
        return Fixture.read(self.node_path(node, simulation.FIXTURE))

    def set_gpus(self, node: str, gpus: Sequence[Gpu] | Fixture) -> None:
        """Change a node's GPUs, their faults or its driver. Running containers see it at their next call."""
        before = self.fixture(node)
        after = gpus if isinstance(gpus, Fixture) else replace(before, gpus=tuple(gpus))
        after.write(self.node_path(node, simulation.FIXTURE))
        if bool(before.gpus) != bool(after.gpus):
            self.kubectl("label", "node", node, simulation.GPU_LABEL + ("=true" if after.gpus else "-"))
        if before.dra != after.dra:
            self._update_device_class()

    def dra_nodes(self) -> list[str]:
        nodes = [path.name for path in self.directory.glob("nodes/*")]
        return [node for node in nodes if self.node_path(node, simulation.FIXTURE).exists() and self.fixture(node).dra]

    def has_published(self, node: str) -> bool:
        """Whether the node's ResourceSlices have caught up with its fixture."""
        path = f"/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.nodeName={node}"
        slices = json.loads(self.kubectl("get", "--raw", path))["items"]
        return [one["spec"]["devices"] for one in slices] == dra_devices(self.fixture(node))

    def _update_device_class(self) -> None:
        """It exists only while a node uses DRA, because the product takes it for a sign of the driver."""
        verb = ("apply", "--validate=false") if self.dra_nodes() else ("delete", "--ignore-not-found")
        self.kubectl(*verb, "--filename", simulation.DEVICE_CLASS)

    def _remember(self, images: Sequence[str]) -> list[str]:
        record = self.directory / "images"
        with record.open("a") as file:
            file.writelines(f"{image}\n" for image in images)
        return sorted(set(record.read_text().split()))

    def _await_node(self, spec: NodeSpec) -> None:
        def ready() -> bool:
            node = json.loads(self.kubectl("get", "--raw", f"/api/v1/nodes/{spec.name}"))
            offered = int(node["status"].get("capacity", {}).get(spec.fixture.resource, 0))
            # A new node is tainted until it is ready.
            return not node["spec"].get("taints") and offered == len(spec.fixture.offered())

        wait_until(f"node {spec.name} and its GPUs (logs: {self.directory})", ready)
        if spec.fixture.dra:
            wait_until(f"the ResourceSlices of {spec.name}", lambda: self.has_published(spec.name))
