"""Choose the GPUs for a build: reserved if one is free, shared if that is allowed and fits. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS

CONTEXT_BYTES = 1 << 30  # a CUDA context and the builder's kernels
_DRIVER_BYTES = 512 << 20  # what an idle GPU lacks of its total
_IDLE_SHARE = 0.9
_TRITON_CONTAINER = "triton"


@dataclass(frozen=True)
class GpuContainer:
    """A container that has a GPU, and is no holder or placeholder."""

    namespace: str
    pod: str
    container: str
    gpu_uuid: str

    @property
    def is_triton(self) -> bool:
        return self.container == _TRITON_CONTAINER


@dataclass(frozen=True)
class GpuAllocations:
    """Whom the kubelet has given which GPU, by UUID."""

    serving: Collection[str] = field(default_factory=set)
    held: Collection[str] = field(default_factory=set)
    """By a pod that runs nothing: our holder, or a placeholder."""
    holder_pods: int = 0
    """This agent's own."""
    free: Mapping[str, int] = field(default_factory=dict)
    """By resource name. Those that are held count as free."""
    tenants: Collection[GpuContainer] = field(default_factory=set)


@dataclass(frozen=True)
class GpuMemoryBudget:
    promised: Mapping[str, int] = field(default_factory=dict)
    """By UUID, the bytes that its Triton pods need at their largest shapes."""
    unknown: Collection[str] = ()
    """The GPUs that have a pod whose need nobody recorded."""
    known_need: int = 0
    """What an earlier attempt at this order has shown it to need."""

    def room(self, gpu: Gpu, free: int) -> int:
        """What may be taken of the GPU. How much of their need the pods hold already cannot be seen."""
        if not (promised := self.promised.get(gpu.uuid)):
            return free
        if gpu.uuid in self.unknown or gpu.unified_memory or not gpu.memory_mib:
            return free - promised
        return min(free, (gpu.memory_mib << 20) - _DRIVER_BYTES - promised)


@dataclass(frozen=True)
class UseGpus:
    gpu_uuids: tuple[str, ...]
    workspace_mib: int | None = None
    """Set where the GPU is shared, so that the builder stays within what is free."""
    is_shared: bool = False
    room_bytes: int | None = None
    """All that the job may take of a shared GPU."""


@dataclass(frozen=True)
class ReserveGpus:
    """More holders are needed. The device plugin may well give one a GPU of another class."""

    count: int


def choose_gpu(
    order: AssignedEngine,
    allocations: GpuAllocations | None,
    free_bytes: Mapping[str, int],
    building: Collection[str],
    failed_on: Collection[str],
    may_reserve: bool,
    budget: GpuMemoryBudget = GpuMemoryBudget(),
) -> UseGpus | ReserveGpus | EngineWait:
    """`allocations` is None where the kubelet cannot be asked; memory in use then marks a serving GPU."""
    revision, count = order.revision, order.revision.gpus_per_pod
    estimate = CONTEXT_BYTES + FORMATS[revision.format].build_bytes(revision, order.assignment.source_bytes)
    # It is only an estimate, so an idle GPU gets to try rather than wait for memory that it will never have.
    needed = min(estimate, int(_IDLE_SHARE * (order.gpus[0].memory_mib << 20)) or estimate)
    needed_beside = max(estimate, budget.known_need)

    def free(gpu: Gpu) -> int:
        return free_bytes.get(gpu.uuid, needed)  # where NVML will not say, try

    def room(gpu: Gpu) -> int | None:
        known = free_bytes.get(gpu.uuid)
        return budget.room(gpu, known) if known is not None and serves(gpu) else known

    def serves(gpu: Gpu) -> bool:
        return gpu.uuid in allocations.serving if allocations else free(gpu) < _IDLE_SHARE * (gpu.memory_mib << 20)

    def fits(gpu: Gpu) -> bool:
        return not serves(gpu) or (left := room(gpu)) is None or left >= needed_beside

    available = [gpu for gpu in order.gpus if gpu.uuid not in building]
    if len(available) < count:
        return EngineWait(WaitReason.GPU, "another runtime is building on this GPU")
    roomy = sorted((gpu for gpu in available if free(gpu) >= needed), key=lambda gpu: room(gpu) or 0, reverse=True)
    if len(roomy) < count:
        message = f"too few GPUs have the {needed >> 20} MiB free that the build needs"
        return EngineWait.on(Problem.of(Reason.GPU_OUT_OF_MEMORY, message, Stage.CHECK, Scope.NODE))
    allowed = [gpu for gpu in roomy if order.assignment.share_gpu or not serves(gpu)]
    if len(allowed) < count:
        return EngineWait(WaitReason.GPU, "the GPUs are serving, and build.shareGpu is false")
    allowed = [gpu for gpu in allowed if not (gpu.exclusive and serves(gpu))]
    if len(allowed) < count:
        message = "the GPUs are serving in exclusive-process mode, so a build cannot share them"
        return EngineWait.on(Problem.of(Reason.GPU_BUSY, message, Stage.CHECK, Scope.NODE))
    if sum(map(fits, allowed)) < count:
        # Without the free memory, which changes all the time and would have the status written again and again.
        kept = min(budget.promised.get(gpu.uuid, 0) for gpu in allowed if not fits(gpu))
        pods = f"{kept >> 20} MiB that serving pods need at their largest shapes" if kept else "pods that have the GPUs"
        return EngineWait(
            WaitReason.GPU_MEMORY, f"the engine needs {needed_beside >> 20} MiB, which do not fit beside the {pods}"
        )
    held = allocations.held if allocations else ()
    chosen = sorted(filter(fits, allowed), key=lambda gpu: (gpu.uuid in failed_on, serves(gpu), gpu.uuid not in held))[
        :count
    ]
    uuids, is_shared = tuple(gpu.uuid for gpu in chosen), any(map(serves, chosen))

    if allocations and may_reserve and (unheld := sum(not serves(gpu) and gpu.uuid not in held for gpu in chosen)):
        return ReserveGpus(allocations.holder_pods + unheld)
    left = min((known for known in map(room, chosen) if known is not None), default=None)
    # TensorRT's default workspace is the whole device, which with unified memory is the node's.
    if left is None or not (is_shared or chosen[0].unified_memory):
        return UseGpus(uuids, is_shared=is_shared)
    workspace_mib = revision.engine.workspace_mib or max((left - needed) >> 20, 1)
    return UseGpus(uuids, workspace_mib, is_shared, left if is_shared else None)
