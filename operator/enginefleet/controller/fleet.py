"""The cluster's nodes, indexed by name and by GPU class, so that a plan finds a few without reading them all."""

from bisect import bisect_left, insort
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from enginefleet.api.gpunode import AgentReport, Gpu
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

PoolKey = tuple[str, str]
"""A runtime and a GPU class."""


@dataclass
class Pool:
    """The nodes on which one runtime's agent has found one GPU class."""

    sample: Gpu
    free: list[str] = field(default_factory=list)
    """The sorted names of the nodes with a free GPU. `full` has the others, sorted too."""
    full: list[str] = field(default_factory=list)

    def walk(self, seed: int, *, only_free: bool = False) -> Iterator[str]:
        """Yields the nodes with a free GPU first. Each seed starts at another node, so that models spread out."""
        for names in [self.free] if only_free else [self.free, self.full]:
            yield from (names[(seed + step) % len(names)] for step in range(len(names)))


class ShareState(Enum):
    FIXED = auto()
    MOVABLE = auto()
    """The pod would move, to let its GPU come free."""
    LEAVING = auto()
    """The pod is being replaced on another GPU."""
    EXPECTED = auto()
    """The pod has no node yet, or does not exist yet."""
    PROMISED = auto()
    """Like EXPECTED, and room was made for it, which other models' pods must leave."""


@dataclass(frozen=True, slots=True)
class Share:
    """What a model's plan says of one of its pods that is on a shared GPU, or is expected there."""

    namespace: str
    model: str
    pod: str
    """The pod's name, which is empty until the pod is created."""
    state: ShareState
    gpu: Gpu
    memory_mib: int
    load: float
    """The share of the GPU's time that it needs."""


@dataclass(frozen=True, slots=True)
class NodeState:
    """All that the accounts of a node's shared GPUs are made from."""

    node: Node
    gpu_node: GpuNodeView
    pods: Sequence[Pod]
    """The Triton pods that have not ended."""
    shares: Sequence[Share]
    agents_up: Collection[str]
    uses_dra: bool


@dataclass
class Fleet:
    """The Nodes, the GpuNodes and the pods on them. Only the cache changes it, and each plan reads a copy."""

    nodes: dict[str, Node] = field(default_factory=dict)
    gpu_nodes: dict[str, GpuNodeView] = field(default_factory=dict)
    pools: dict[PoolKey, Pool] = field(default_factory=dict)
    pods: dict[str, Mapping[tuple[str, str], Pod]] = field(default_factory=dict)
    """The agents and Triton pods of each node, by namespace and name."""
    shares: dict[str, Sequence[Share]] = field(default_factory=dict)
    """By node, what the models' last plans say of their pods on its shared GPUs."""
    uses_dra: bool = False

    def copy(self) -> "Fleet":
        """Returns a copy that later changes do not affect. It shares the views, which are immutable."""
        pools = {key: Pool(pool.sample, pool.free.copy(), pool.full.copy()) for key, pool in self.pools.items()}
        return Fleet(
            self.nodes.copy(), self.gpu_nodes.copy(), pools, self.pods.copy(), self.shares.copy(), self.uses_dra
        )

    def agent(self, node: str, runtime: str) -> AgentReport | None:
        return self.agents(node).get(runtime)

    def agents(self, node: str) -> Mapping[str, AgentReport]:
        """Returns the node's reports by runtime, unless they are of an earlier machine with the same name."""
        gpu_node = self.gpu_nodes.get(node)
        return gpu_node.agents if gpu_node and gpu_node.describes(self.nodes.get(node)) else {}

    def pods_on(self, node: str, role: Role) -> list[Pod]:
        return [pod for pod in self.pods.get(node, {}).values() if pod.role == role]

    def state_of(self, node: str) -> NodeState | None:
        if not self.agents(node):
            return None
        pods = [pod for pod in self.pods_on(node, Role.SERVER) if not pod.has_ended]
        shares, agents_up = self.shares.get(node, ()), self.agents_up(node)
        return NodeState(self.nodes[node], self.gpu_nodes[node], pods, shares, agents_up, self.uses_dra)

    def has(self, pod: Pod) -> bool:
        """Whether the watch knows the pod, and it has not ended."""
        known = self.pods.get(pod.node, {}).get((pod.metadata.namespace, pod.name))
        return known is not None and not known.has_ended

    def agents_up(self, node: str) -> set[str]:
        """Returns the runtimes whose agent pod is ready on the node."""
        pods = self.pods_on(node, Role.AGENT)
        return {pod.metadata.labels.get(RUNTIME_LABEL, "") for pod in pods if pod.ready and pod.is_live}

    def pools_of(self, node: str) -> dict[PoolKey, Gpu]:
        return {(runtime, gpu.gpu_class): gpu for runtime, agent in self.agents(node).items() for gpu in agent.gpus}

    def put_node(self, name: str, node: Node | None, gpu_node: GpuNodeView | None) -> None:
        """Replaces both views of a node. None removes one."""
        self._leave_pools(name)
        _put(self.nodes, name, node)
        _put(self.gpu_nodes, name, gpu_node)
        self._join_pools(name)

    def put_pod(self, node: str, key: tuple[str, str], pod: Pod | None) -> None:
        """Replaces or removes a pod. The node's mapping is replaced too, since copies of the fleet share it."""
        pods = dict(self.pods.get(node, {}))
        _put(pods, key, pod)
        _put(self.pods, node, pods or None)

    def put_shares(self, node: str, model: tuple[str, str], shares: Sequence[Share]) -> None:
        others = (share for share in self.shares.get(node, ()) if (share.namespace, share.model) != model)
        _put(self.shares, node, (*others, *shares) or None)

    def _leave_pools(self, node: str) -> None:
        for key in self.pools_of(node):
            pool = self.pools[key]
            names = self._side(pool, node, key[0])
            del names[bisect_left(names, node)]
            if not (pool.free or pool.full):
                del self.pools[key]

    def _join_pools(self, node: str) -> None:
        for key, gpu in self.pools_of(node).items():
            insort(self._side(self.pools.setdefault(key, Pool(gpu)), node, key[0]), node)

    def _side(self, pool: Pool, node: str, runtime: str) -> list[str]:
        free = self.gpu_nodes[node].agents[runtime].free_gpus
        return pool.free if free is None or any(free.values()) else pool.full


def _put(table: dict[_Key, _Value], key: _Key, value: _Value | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
