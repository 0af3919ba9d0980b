"""Tracks the GPUs that no pod has, on which benchmarks and searches run without reserving them. It does no I/O."""

from collections.abc import Sequence

from enginefleet.agent.allocation.choice import GpuAllocations
from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.api.gpunode import Gpu
from enginefleet.api.waits import WaitReason

IDLE_SECONDS = 15  # a rollout passes a GPU to the next pod well within this


class IdleGpus:
    """Knows which GPUs are idle, and since when."""

    def __init__(self) -> None:
        self._allocations: GpuAllocations | None = None
        self._since: dict[str, float] = {}
        self._now = 0.0

    def observe(self, gpus: Sequence[Gpu], allocations: GpuAllocations | None, now: float) -> None:
        self._allocations, self._now = allocations, now
        self._since = {uuid: self._since.get(uuid, now) for uuid in self._idle(gpus)}

    def interrupt(self) -> None:
        """Restarts every GPU's idle time."""
        self._since = {}

    def settled(self, assigned: AssignedEngine) -> list[str]:
        """Returns the engine's GPUs that have been idle for so long that no pod seems to be on its way."""
        known = (gpu.uuid for gpu in assigned.gpus if gpu.uuid in self._since)
        return [uuid for uuid in known if self._now - self._since[uuid] >= IDLE_SECONDS]

    def why_none(self, assigned: AssignedEngine) -> EngineWait | None:
        """Returns why none of the engine's GPUs is idle, or None if one is."""
        if self._idle(assigned.gpus):
            return None
        if all(gpu.exclusive for gpu in assigned.gpus):
            message = "cannot run on this node, whose GPUs are in exclusive-process mode: a new pod would be locked out"
        elif not self._allocations:
            message = "cannot run without the kubelet's pod-resources API, which needs the chart's agent.reserveGpus"
        elif self._allocations.is_partial:
            message = "cannot run while a pod has claimed a device whose GPU is unknown, such as a MIG instance"
        else:
            message = "waits for a GPU that no pod has"
        return EngineWait(WaitReason.GPU, message)

    def _idle(self, gpus: Sequence[Gpu]) -> list[str]:
        """Without the kubelet no GPU is idle, since a new pod would go unnoticed."""
        if not self._allocations or self._allocations.is_partial:
            return []
        taken = {*self._allocations.serving, *self._allocations.held}
        return [gpu.uuid for gpu in gpus if gpu.uuid not in taken and not gpu.exclusive]
