"""Chooses the shared GPUs for a release's next pods, so that few GPUs are used and none is too busy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from enginefleet.api.model_status import Release
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.shared.room import FULL_LOAD, LEAST_LOAD, Occupant, SharedGpu, SharedNode


@dataclass(frozen=True)
class Spot:
    """A shared GPU with room for a pod."""

    node: EligibleNode
    gpu: SharedGpu
    memory_mib: int
    is_busy: bool
    """Whether the pod's load would not fit beside its neighbours'."""


def is_blocked(node: EligibleNode) -> bool:
    """Whether the node cannot get its engine now, since that failed or there is no room to verify it."""
    reasons = {engine.report.reason for engine in node.wanted if engine.report}
    return any(engine.problem for engine in node.wanted) or bool(reasons & {WaitReason.GPU, WaitReason.GPU_MEMORY})


class Packer:
    """Finds a GPU for one pod after another, beside the pods that run and those that other models expect."""

    def __init__(self, release: Release, nodes: Iterable[EligibleNode], workload: Workload) -> None:
        self._release, self._load, nodes = release, workload.pod_load, list(nodes)
        self._model = workload.model.namespace, workload.model.short_name
        doomed = {engine.gpu_class for node in nodes for engine in node.wanted if engine.is_doomed}
        self._nodes: dict[str, tuple[EligibleNode, SharedNode]] = {}
        self._chosen_before, self._moving_pod = set(), workload.moving_pod
        for node in nodes:
            is_hopeless = is_blocked(node) or any(e.gpu_class in doomed and not e.is_ready for e in node.wanted)
            if node.shared and node.free_slots and node.is_promising and not is_hopeless:
                others = [share for share in node.shared.expected if (share.namespace, share.model) != self._model]
                self._nodes[node.name] = node, node.shared.with_expected(others)
                self._chosen_before |= {node.name} if len(others) < len(node.shared.expected) else set()

    def best(self, is_allowed: Callable[[EligibleNode], bool] = lambda _: True) -> Spot | None:
        spots = (
            Spot(node, gpu, shared.mib_on(gpu, node.need), self._is_busy(gpu))
            for node, shared in self._nodes.values()
            if is_allowed(node)
            for gpu in shared.gpus_with_room(node.need)
            if not any(other.pod == self._moving_pod for other in gpu.occupants)
        )
        return min(spots, key=self._rank, default=None)

    def take(self, spot: Spot) -> None:
        node, shared = self._nodes[spot.node.name]
        pod = Occupant(*self._model, "", spot.memory_mib, self._release.name, self._load)
        self._nodes[node.name] = node, shared.with_occupant([spot.gpu.gpu.uuid], pod)

    def _own_pods(self, gpu: SharedGpu) -> tuple[list[Occupant], list[Occupant]]:
        """Returns the model's pods on the GPU: those of this release, and those of others."""
        own = [other for other in gpu.occupants if (other.namespace, other.model) == self._model]
        staying = [other for other in own if other.release != self._release.name and not other.is_leaving]
        return [other for other in own if other.release == self._release.name and not other.is_leaving], staying

    def _neighbours_load(self, gpu: SharedGpu) -> float:
        """A successor takes over its predecessor's load, so that counts only once."""
        return gpu.load - sum(predecessor.load for predecessor in self._own_pods(gpu)[1][:1])

    def _is_busy(self, gpu: SharedGpu) -> bool:
        return (load := self._neighbours_load(gpu)) >= LEAST_LOAD and load + self._load > FULL_LOAD

    def _rank(self, spot: Spot) -> tuple[object, ...]:
        gpu, preferred = spot.gpu, self._release.preferred_classes
        siblings, predecessors = self._own_pods(gpu)
        on_node = [other for each in self._nodes[spot.node.name][1].gpus for other in each.occupants]
        emptied_together = on_node if gpu.resource else gpu.occupants
        fill = (gpu.reserved_mib + spot.memory_mib) / max(gpu.gpu.usable_mib, 1) + gpu.load / FULL_LOAD
        return (
            self._neighbours_load(gpu) if spot.is_busy else 0,
            len(siblings),  # replicas on one GPU add no capacity, and fail together
            not predecessors,
            preferred.index(gpu.gpu.gpu_class) if gpu.gpu.gpu_class in preferred else len(preferred),
            spot.node.name not in self._chosen_before,  # it may be copying the engine already
            bool(gpu.foreign_mib),
            all(other.is_leaving for other in gpu.occupants),
            any(other.is_leaving or other.pod == self._moving_pod for other in emptied_together),
            not on_node,
            -fill if gpu.occupants else 0,
            not all(engine.is_ready for engine in spot.node.wanted),
            spot.node.name,
        )
