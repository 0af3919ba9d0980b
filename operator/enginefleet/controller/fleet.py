"""The nodes, by name and by GPU class, so that a model finds a few of them without reading all."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from enginefleet.api.gpunode import AgentReport, Gpu
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role

PoolKey = tuple[str, str]
"""A runtime and a GPU class."""


@dataclass
class Pool:
    """The nodes on which one runtime's agent has found one GPU class."""

    sample: Gpu
    free: list[str] = field(default_factory=list)
    full: list[str] = field(default_factory=list)

    def walk(self, seed: int, *, only_free: bool = False) -> Iterator[str]:
        """Those with a free GPU first. Each seed starts elsewhere, so that models spread out."""
        for names in [self.free] if only_free else [self.free, self.full]:
            yield from (names[(seed + step) % len(names)] for step in range(len(names)))


class Fleet:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.gpu_nodes: dict[str, GpuNodeView] = {}
        self.pools: dict[PoolKey, Pool] = {}
        self.pods: dict[str, dict[tuple[str, str], Pod]] = {}
        """Agents and Triton pods, by node."""

    def agent(self, node: str, runtime: str) -> AgentReport | None:
        return self.agents(node).get(runtime)

    def agents(self, node: str) -> Mapping[str, AgentReport]:
        gpu_node = self.gpu_nodes.get(node)
        return gpu_node.agents if gpu_node and gpu_node.describes(self.nodes.get(node)) else {}

    def pods_on(self, node: str, role: Role) -> list[Pod]:
        return [pod for pod in self.pods.get(node, {}).values() if pod.role == role]

    def has(self, pod: Pod) -> bool:
        known = self.pods.get(pod.node, {}).get((pod.metadata.namespace, pod.name))
        return known is not None and not known.has_ended

    def agents_up(self, node: str) -> set[str]:
        pods = self.pods_on(node, Role.AGENT)
        return {pod.metadata.labels.get(RUNTIME_LABEL, "") for pod in pods if pod.ready and pod.is_live}

    def pools_of(self, node: str) -> dict[PoolKey, Gpu]:
        return {(runtime, gpu.gpu_class): gpu for runtime, agent in self.agents(node).items() for gpu in agent.gpus}

    def leave_pools(self, node: str) -> None:
        for key in self.pools_of(node):
            pool = self.pools[key]
            names = self._side(pool, node, key[0])
            del names[bisect_left(names, node)]
            if not (pool.free or pool.full):
                del self.pools[key]

    def join_pools(self, node: str) -> None:
        for key, gpu in self.pools_of(node).items():
            insort(self._side(self.pools.setdefault(key, Pool(gpu)), node, key[0]), node)

    def _side(self, pool: Pool, node: str, runtime: str) -> list[str]:
        free = self.gpu_nodes[node].agents[runtime].free_gpus
        return pool.free if free is None or any(free.values()) else pool.full
