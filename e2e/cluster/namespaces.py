"""The Docker-free provider: real kubelets in Linux namespaces. It changes nothing machine-wide."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from e2e.cluster import image_store, network, toolchain
from e2e.cluster.base import Cluster, NodeSpec
from e2e.cluster.control_plane import ControlPlane
from e2e.cluster.node import Node
from e2e.cluster.node_root import node_root
from e2e.cluster.process import Daemon
from e2e.cluster.shell import in_parallel, run
from e2e.simulation.bases import plugins_image


class NamespaceCluster(Cluster):
    @property
    def running(self) -> bool:
        daemons = [self._network.holder, *(Daemon(self.directory, n) for n in ("kube-apiserver", "policy-enforcer"))]
        daemons += [node.daemon for node in self._nodes()]
        return self.kubectl_script.exists() and all(daemon.pid for daemon in daemons)

    @property
    def host_address(self) -> str:
        return network.HOST_ADDRESS

    @property
    def client_range(self) -> str:
        return network.NODE_RANGE

    @property
    def prefix(self) -> list[str]:
        return self._network.prefix

    def network(self) -> AbstractContextManager[None]:
        return self._network.entered()

    def prepare(self, images: Sequence[str] = ()) -> None:
        in_parallel(partial(toolchain.binary, "kubelet"), node_root, image_store.pause_image, plugins_image)
        if images:
            image_store.seed([plugins_image(), *images], keep_others=True)

    def node_exec(self, node: str, *command: str) -> str:
        return run(*self._node(node).prefix, *command)

    def reboot_node(self, name: str) -> None:
        node = self._node(name)
        self._network.detach(node.slot)
        node.power_off()
        node.boot(self._network, {})
        self._route_services()

    def _create(self, nodes: Sequence[NodeSpec], images: Sequence[str]) -> None:
        self._network.create()
        plane = self._plane()
        in_parallel(partial(plane.start_api_server, 2379, 2380), partial(image_store.seed, images))
        plane.start_controllers()
        plane.start_dns()
        plane.start_policy_enforcer()
        for slot, spec in zip(network.SLOTS, nodes, strict=False):
            self._node(spec.name).reserve(slot)
        in_parallel(*(partial(self._node(s.name).start, plane, self._network, s.all_labels) for s in nodes))
        self._route_services()

    def _add_node(self, spec: NodeSpec, images: Sequence[str]) -> None:
        node = self._node(spec.name)
        node.reserve(min(set(network.SLOTS) - {other.slot for other in self._nodes()}))
        node.start(self._plane(), self._network, spec.all_labels)
        self._load_on(node, images)
        self._route_services()

    def _remove_node(self, name: str) -> None:
        node = self._node(name)
        if node.daemon.pid:
            self._network.detach(node.slot)
        if node.directory.exists():
            node.remove()
        self._route_services()

    def _load_images(self, images: Sequence[str]) -> None:
        self._network.holder.require()
        in_parallel(*(partial(self._load_on, node, images) for node in self._nodes()))

    def _destroy(self) -> None:
        in_parallel(*(node.remove for node in self._nodes()))

    @property
    def _network(self) -> "network.Network":
        return network.Network(self.directory)

    def _plane(self) -> ControlPlane:
        return ControlPlane(self.directory, network.HOST_ADDRESS, 6443, self.prefix)

    def _node(self, name: str) -> Node:
        return Node(self.directory / "nodes" / name)

    def _nodes(self) -> list[Node]:
        return [Node(slot.parent) for slot in self.directory.glob("nodes/*/slot")]

    def _load_on(self, node: Node, images: Sequence[str]) -> None:
        image_store.load(images, node.prefix, self.node_path(node.name, "/var/lib"))

    def _route_services(self) -> None:
        """Only nodes run kube-proxy, so one of them carries this machine's traffic to ClusterIPs."""
        if slots := [node.slot for node in self._nodes()]:
            self._network.route_services_through(min(slots))
