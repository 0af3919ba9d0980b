"""Choose the GPUs for a build: reserved if one is free, shared if that is allowed and fits. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from enginefleet.agent.orders import Order, Wait
from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS

_CONTEXT_BYTES = 1 << 30  # a CUDA context and the builder's kernels
_IDLE_SHARE = 0.9


@dataclass(frozen=True)
class Allocations:
    """Whom the kubelet has given which GPU, by UUID."""

    serving: Collection[str] = field(default_factory=set)
    held: Collection[str] = field(default_factory=set)
    """By a pod that runs nothing: our holder, or a placeholder."""
    holder_pods: int = 0
    """This agent's own."""
    free: Mapping[str, int] = field(default_factory=dict)
    """By resource name. Those that are held count as free."""


@dataclass(frozen=True)
class Use:
    gpu_uuids: tuple[str, ...]
    workspace_mib: int | None = None
    """Set where the GPU is shared, so that the builder stays within what is free."""


@dataclass(frozen=True)
class Reserve:
    """More holders are needed. The device plugin may well give one a GPU of another class."""

    count: int


def needed_bytes(order: Order) -> int:
    revision = order.assignment.revision
    estimate = _CONTEXT_BYTES + FORMATS[revision.format].build_bytes(revision, order.assignment.source_bytes)
    # It is only an estimate, so an idle GPU gets to try rather than wait for memory that it will never have.
    return min(estimate, int(_IDLE_SHARE * (order.gpus[0].memory_mib << 20)) or estimate)


def choose_gpu(
    order: Order,
    allocations: Allocations | None,
    free_bytes: Mapping[str, int],
    building: Collection[str],
    failed_on: Collection[str],
    may_reserve: bool,
) -> Use | Reserve | Wait:
    """`allocations` is None where the kubelet cannot be asked; memory in use then marks a serving GPU."""
    needed, count = needed_bytes(order), order.assignment.revision.gpus_per_pod

    def free(gpu: Gpu) -> int:
        return free_bytes.get(gpu.uuid, needed)  # where NVML will not say, try

    def serves(gpu: Gpu) -> bool:
        return gpu.uuid in allocations.serving if allocations else free(gpu) < _IDLE_SHARE * (gpu.memory_mib << 20)

    available = [gpu for gpu in order.gpus if gpu.uuid not in building]
    if len(available) < count:
        return Wait(WaitReason.GPU, "another runtime is building on this GPU")
    roomy = sorted((gpu for gpu in available if free(gpu) >= needed), key=free, reverse=True)
    if len(roomy) < count:
        message = f"too few GPUs have the {needed >> 20} MiB free that the build needs"
        return Wait.on(Problem.of(Reason.GPU_OUT_OF_MEMORY, message, Stage.CHECK, Scope.NODE))
    allowed = [gpu for gpu in roomy if order.assignment.share_gpu or not serves(gpu)]
    if len(allowed) < count:
        return Wait(WaitReason.GPU, "the GPUs are serving, and build.shareGpu is false")
    held = allocations.held if allocations else ()
    chosen = sorted(allowed, key=lambda gpu: (gpu.uuid in failed_on, serves(gpu), gpu.uuid not in held))[:count]
    uuids = tuple(gpu.uuid for gpu in chosen)

    if allocations and may_reserve and (unheld := sum(not serves(gpu) and gpu.uuid not in held for gpu in chosen)):
        return Reserve(allocations.holder_pods + unheld)
    if not any(map(serves, chosen)):
        return Use(uuids)
    asked = order.assignment.revision.engine.workspace_mib
    return Use(uuids, asked or max((min(map(free, chosen)) - needed) >> 20, 1))
