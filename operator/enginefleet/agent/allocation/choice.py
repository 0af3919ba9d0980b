"""Chooses the GPUs for a job: reserved if one is free, or shared if that is allowed and fits. It does no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.api.gpunode import Gpu
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS

DRA_DRIVER = "gpu.nvidia.com"
CONTEXT_BYTES = 1 << 30  # a CUDA context and the builder's kernels
IDLE_SHARE = 0.9
_TRITON_CONTAINER = "triton"


@dataclass(frozen=True)
class GpuContainer:
    """A container that has a GPU, other than that of a holder or placeholder pod."""

    namespace: str
    pod: str
    name: str
    gpu_uuid: str

    @property
    def is_triton(self) -> bool:
        return self.name == _TRITON_CONTAINER

    @property
    def pod_key(self) -> str:
        return f"{self.namespace}/{self.pod}"


@dataclass(frozen=True)
class TimeSlices:
    """The number of a GPU's time slices, and how many of them pods have."""

    total: int = 0
    taken: int = 0


@dataclass(frozen=True)
class GpuAllocations:
    """The GPUs that the kubelet has given to containers, by UUID."""

    serving: Collection[str] = field(default_factory=set)
    held: Collection[str] = field(default_factory=set)
    """The GPUs of pods that run nothing: holder and placeholder pods."""
    holder_pods: int = 0
    """The number of this agent's own holder pods."""
    free: Mapping[str, int] = field(default_factory=dict)
    """The number of free GPUs, by resource name. Held GPUs count as free."""
    containers: Collection[GpuContainer] = field(default_factory=set)
    slices: Mapping[str, TimeSlices] = field(default_factory=dict)
    """The slices of each time-sliced GPU."""
    claimed: Collection[str] = field(default_factory=set)
    """The GPUs that `containers` have through DRA."""
    is_partial: bool = False
    """Whether a container has claimed a device whose UUID is unknown, so that any GPU may be serving."""


@dataclass(frozen=True)
class GpuMemoryBudget:
    """The GPU memory that must be left to serving pods, and that a job is known to need."""

    reserved_bytes: Mapping[str, int] = field(default_factory=dict)
    """The memory that each GPU's Triton pods need at their largest shapes, by UUID."""
    unknown_gpus: Collection[str] = ()
    """The GPUs that have a pod whose need was never measured."""
    known_need_bytes: int = 0
    """The memory that an earlier attempt showed this job to need."""
    promised_gpus: Collection[str] = ()
    """The GPUs of admitted pods that the kubelet does not show. They count as serving."""

    def available_bytes(self, gpu: Gpu, free: int) -> int:
        """Returns the memory that a job may take. How much of their need the pods already hold cannot be seen."""
        if not (reserved_bytes := self.reserved_bytes.get(gpu.uuid)):
            return free
        if gpu.uuid in self.unknown_gpus or gpu.unified_memory or not gpu.memory_mib:
            return free - reserved_bytes
        return min(free, (gpu.usable_mib << 20) - reserved_bytes)


@dataclass(frozen=True)
class UseGpus:
    """The decision to run on these GPUs now."""

    gpu_uuids: tuple[str, ...]
    workspace_mib: int | None = None
    """TensorRT's workspace limit on a shared GPU, which keeps the builder within the free memory."""
    is_shared: bool = False
    available_bytes: int | None = None
    """The most memory that the job may take on a shared GPU."""


@dataclass(frozen=True)
class ReserveGpus:
    """The decision to ask for `count` holder pods in all. The device plugin may give one a GPU of another class."""

    count: int


def choose_gpu(
    assigned: AssignedEngine,
    allocations: GpuAllocations | None,
    free_bytes: Mapping[str, int],
    building: Collection[str],
    failed_on: Collection[str],
    may_reserve: bool,
    budget: GpuMemoryBudget = GpuMemoryBudget(),
) -> UseGpus | ReserveGpus | EngineWait:
    """Decides whether the job runs, reserves more GPUs first, or waits.

    `allocations` is None if the kubelet cannot be asked. A GPU with memory in use then counts as serving. `building`
    names the GPUs that another runtime has locked.
    """
    revision, count = assigned.revision, assigned.revision.gpus_per_pod
    estimate = CONTEXT_BYTES + FORMATS[revision.format].build_bytes(revision, assigned.assignment.source_bytes)
    # It is only an estimate, so an idle GPU gets to try rather than wait for memory that it will never have.
    needed = min(estimate, int(IDLE_SHARE * (assigned.gpus[0].memory_mib << 20)) or estimate)
    needed_beside = max(estimate, budget.known_need_bytes)

    def free(gpu: Gpu) -> int:
        return free_bytes.get(gpu.uuid, needed)  # if NVML does not report it, try anyway

    def available_bytes(gpu: Gpu) -> int | None:
        known = free_bytes.get(gpu.uuid)
        return budget.available_bytes(gpu, known) if known is not None and serves(gpu) else known

    def serves(gpu: Gpu) -> bool:
        in_use = gpu.uuid in allocations.serving if allocations else free(gpu) < IDLE_SHARE * (gpu.memory_mib << 20)
        return in_use or gpu.uuid in budget.promised_gpus

    def fits(gpu: Gpu) -> bool:
        return not serves(gpu) or (left := available_bytes(gpu)) is None or left >= needed_beside

    available = [gpu for gpu in assigned.gpus if gpu.uuid not in building]
    if len(available) < count:
        return EngineWait(WaitReason.GPU, "another runtime is building on this GPU")
    with_memory = sorted(
        (gpu for gpu in available if free(gpu) >= needed), key=lambda gpu: available_bytes(gpu) or 0, reverse=True
    )
    if len(with_memory) < count:
        message = f"too few GPUs have the {needed >> 20} MiB free that the build needs"
        return EngineWait.on(Problem.of(Reason.GPU_OUT_OF_MEMORY, message, Stage.CHECK, Scope.NODE))
    allowed = [gpu for gpu in with_memory if assigned.assignment.share_gpu or not serves(gpu)]
    if len(allowed) < count:
        return EngineWait(WaitReason.GPU, "the GPUs are serving, and build.shareGpu is false")
    allowed = [gpu for gpu in allowed if not (gpu.exclusive and serves(gpu))]
    if len(allowed) < count:
        message = "the GPUs are serving in exclusive-process mode, so a build cannot share them"
        return EngineWait.on(Problem.of(Reason.GPU_BUSY, message, Stage.CHECK, Scope.NODE))
    if sum(map(fits, allowed)) < count:
        # The message omits the free memory, whose every change would cause a status write.
        kept = min(budget.reserved_bytes.get(gpu.uuid, 0) for gpu in allowed if not fits(gpu))
        pods = f"{kept >> 20} MiB that serving pods need at their largest shapes" if kept else "pods that have the GPUs"
        return EngineWait(
            WaitReason.GPU_MEMORY, f"the engine needs {needed_beside >> 20} MiB, which do not fit beside the {pods}"
        )
    held = allocations.held if allocations else ()
    ranked = sorted(filter(fits, allowed), key=lambda gpu: (gpu.uuid in failed_on, serves(gpu), gpu.uuid not in held))
    chosen = ranked[:count]
    uuids, is_shared = tuple(gpu.uuid for gpu in chosen), any(map(serves, chosen))

    if allocations and may_reserve and (unheld := sum(not serves(gpu) and gpu.uuid not in held for gpu in chosen)):
        return ReserveGpus(allocations.holder_pods + unheld)
    left = min((known for known in map(available_bytes, chosen) if known is not None), default=None)
    # TensorRT's default workspace is the whole device, which with unified memory is the node's.
    if left is None or not (is_shared or chosen[0].unified_memory):
        return UseGpus(uuids, is_shared=is_shared)
    workspace_mib = revision.engine.workspace_mib or max((left - needed) >> 20, 1)
    return UseGpus(uuids, workspace_mib, is_shared, left if is_shared else None)
