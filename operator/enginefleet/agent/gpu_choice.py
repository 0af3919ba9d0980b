"""Choose the GPU for a build: reserved if one is free, shared if that is allowed and fits. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from enginefleet.agent.orders import Order, Wait
from enginefleet.api.gpunode import Gpu
from enginefleet.diagnosis import Reason

_CONTEXT_BYTES = 1 << 30  # a CUDA context and the builder's kernels
_IDLE_SHARE = 0.9


@dataclass(frozen=True)
class Allocations:
    """Whom the kubelet has given which GPU, by UUID."""

    serving: Collection[str] = field(default_factory=set)
    held: Collection[str] = field(default_factory=set)
    """By a pod that runs nothing: our holder, or a placeholder."""
    holders: int = 0


@dataclass(frozen=True)
class Use:
    gpu_uuid: str
    workspace_mib: int | None = None
    """Set where the GPU is shared, so that the builder stays within what is free."""


@dataclass(frozen=True)
class Reserve:
    """One more holder is needed. The device plugin may well give it a GPU of another class."""

    count: int


def needed_bytes(order: Order) -> int:
    workspace = (order.assignment.revision.engine.workspace_mib or 0) << 20
    return _CONTEXT_BYTES + 2 * order.assignment.source_bytes + workspace


def choose_gpu(
    order: Order,
    allocations: Allocations | None,
    free_bytes: Mapping[str, int],
    building: Collection[str],
    failed_on: str | None,
    may_reserve: bool,
) -> Use | Reserve | Wait:
    """`allocations` is None where the kubelet cannot be asked; memory in use then marks a serving GPU."""
    needed = needed_bytes(order)

    def free(gpu: Gpu) -> int:
        return free_bytes.get(gpu.uuid, needed)  # where NVML will not say, try

    def serves(gpu: Gpu) -> bool:
        return gpu.uuid in allocations.serving if allocations else free(gpu) < _IDLE_SHARE * (gpu.memory_mib << 20)

    available = [gpu for gpu in order.gpus if gpu.uuid not in building]
    if not available:
        return Wait("WaitingForGpu", "another runtime is building on this GPU")
    roomy = sorted((gpu for gpu in available if free(gpu) >= needed), key=free, reverse=True)
    if not roomy:
        return Wait(Reason.GPU_OUT_OF_MEMORY, f"no GPU has the {needed >> 20} MiB free that the build needs")
    allowed = [gpu for gpu in roomy if order.assignment.share_gpu or not serves(gpu)]
    if not allowed:
        return Wait("WaitingForGpu", "every GPU is serving, and build.shareGpu is false")
    candidates = [gpu for gpu in allowed if gpu.uuid != failed_on] or allowed

    if idle := [gpu for gpu in candidates if not serves(gpu)]:
        held = [gpu for gpu in idle if allocations and gpu.uuid in allocations.held]
        if allocations and may_reserve and not held:
            return Reserve(allocations.holders + 1)
        return Use((held or idle)[0].uuid)
    asked = order.assignment.revision.engine.workspace_mib
    return Use(candidates[0].uuid, asked or max((free(candidates[0]) - needed) >> 20, 1))
