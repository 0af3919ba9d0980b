"""Decides whether a GPU and its driver can run this runtime's engines."""

from dataclasses import dataclass

from enginefleet.api.problem import Problem, Scope
from enginefleet.api.spec.accelerators import compute_capability_of
from enginefleet.diagnosis import Reason

# The first TensorRT that builds for each SM after Hopper; docs/project/development.md has the sources.
# In doubt, this lists the earlier release: a failed build says why, while a GPU that is ruled out is never tried.
_FIRST_RELEASE = {100: (10, 8), 101: (10, 8), 120: (10, 8), 103: (10, 13), 110: (10, 13), 121: (10, 13)}
_FIRST_RELEASE |= {107: (11, 3)}
_HOPPER = 90
_NEWEST_KNOWN_RELEASE = (11, 4)


@dataclass(frozen=True)
class NvmlDevice:
    """A GPU as NVML describes it."""

    uuid: str
    product: str
    sm: int
    vgpu: bool = False
    mig_without_instances: bool = False
    exclusive: bool = False
    prohibited: bool = False
    unified_memory: bool = False
    total_bytes: int | None = None
    free_bytes: int | None = None
    reserved_bytes: int | None = None
    minor: int | None = None
    """The number in /dev/nvidia<minor>. A MIG instance has none of its own."""


@dataclass(frozen=True)
class SoftwareStack:
    """The versions of the driver, CUDA and TensorRT that a GPU would run under."""

    driver: str
    driver_cuda: int
    """The newest CUDA that the driver supports, in NVML's form: 12040 for CUDA 12.4."""
    tensorrt: str | None
    cuda_major: int

    @property
    def driver_is_too_old(self) -> bool:
        return self.driver_cuda // 1000 < self.cuda_major


def incompatibility(device: NvmlDevice, stack: SoftwareStack) -> Problem | None:
    """Returns the problem that rules this GPU out without even trying CUDA, if there is one."""
    if why := _why_sm_unsupported(device.sm, stack):
        message = f"{device.product} has compute capability {compute_capability_of(device.sm)}, {why}"
        return Problem.of(Reason.UNSUPPORTED_SM, message, scope=Scope.CLASS)
    if stack.driver_is_too_old:
        offered = f"{stack.driver_cuda // 1000}.{stack.driver_cuda % 1000 // 10}"
        message = f"driver {stack.driver} supports CUDA {offered}, but this runtime needs CUDA {stack.cuda_major}"
        return Problem.of(Reason.DRIVER_TOO_OLD, message, scope=Scope.NODE)
    if device.mig_without_instances:
        message = f"{device.product} is in MIG mode and has no instance"
        return Problem.of(Reason.MIG_NOT_CONFIGURED, message, scope=Scope.GPU)
    if device.prohibited:
        return Problem.of(Reason.GPU_BUSY, f"{device.product} is in the compute mode Prohibited", scope=Scope.GPU)
    return None


def without_memory_pools(device: NvmlDevice) -> Problem:
    """Returns the limitation to report for a GPU that has no CUDA memory pools."""
    kind = "the vGPU" if device.vgpu else "the GPU"
    return Problem.of(
        Reason.MEMORY_POOLS_UNSUPPORTED,
        f"{kind} {device.product} has no CUDA memory pools. ONNX models run; TensorRT-LLM would not load",
        scope=Scope.CLASS,
    )


def _why_sm_unsupported(sm: int, stack: SoftwareStack) -> str | None:
    if not (tensorrt := stack.tensorrt):
        is_dropped = stack.cuda_major >= 13 and sm < 75
        return f"too old for CUDA {stack.cuda_major}, which needs 7.5" if is_dropped else None
    major, minor = map(int, tensorrt.split(".")[:2])
    release = (major, minor)
    oldest = 75 if release >= (10, 5) else 70
    if sm < oldest:
        return f"too old for TensorRT {tensorrt}, which needs {compute_capability_of(oldest)}"
    # A TensorRT newer than this table may know GPUs that it does not, so it gets to try.
    if sm > _HOPPER and release <= _NEWEST_KNOWN_RELEASE and release < _FIRST_RELEASE.get(sm, (99, 0)):
        return f"too new for TensorRT {tensorrt}"
    return None
