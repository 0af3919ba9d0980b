"""Acts out a GPU's build faults, with log lines in TensorRT's manner: the cause, then its symptoms."""

import math
import time

import tensorrt_rtx_bindings as rtx

from ..gpus import Gpu
from . import machine

_ERROR, _WARNING = rtx.ILogger.Severity.ERROR, rtx.ILogger.Severity.WARNING
_STEP_SECONDS = 0.25
_FAULTY_BYTES = 768 << 20
_PHASE = "Computing profile costs"

_CAUSES = {
    "illegal-access": "Error Code 1: Cuda Runtime (an illegal memory access was encountered)",
    "out-of-memory": "Error Code 2: OutOfMemory (Requested size was {size} bytes.)",
}
_SYMPTOMS = (
    (_WARNING, "Requested amount of GPU memory ({size} bytes) could not be allocated."),
    (_ERROR, "Error Code 9: Skipping tactic 0x0000000000000001 due to exception allocator returned null"),
    (
        _ERROR,
        "IBuilder::buildSerializedNetwork: Error Code 10: Internal Error "
        "(Could not find any implementation for node {{ForeignNode[main_graph]}}.)",
    ),
)


def build_survives(gpu: Gpu, logger: rtx.ILogger, monitor: rtx.IProgressMonitor | None) -> bool:
    if gpu.build_seconds and not _spend(gpu.build_seconds, monitor):
        logger.log(_ERROR, "IBuilder::buildSerializedNetwork: Error Code 1: Build interrupted by the user")
        return False
    while gpu.build_fault == "hang":  # A stuck kernel reports no progress and cannot be cancelled.
        time.sleep(60)
    if gpu.build_fault:
        _report(gpu.build_fault, _FAULTY_BYTES, logger)
    return not gpu.build_fault


def tactics_fit(size: int, logger: rtx.ILogger) -> bool:
    """TensorRT times its tactics on the GPU, so a build needs at least the memory that its engine will."""
    try:
        free = machine.allocate(size)
    except machine.CudaError:
        _report("out-of-memory", size, logger)
        return False
    free()
    return True


def _report(fault: str, size: int, logger: rtx.ILogger) -> None:
    for severity, line in ((_ERROR, f"[defaultAllocator.cpp::allocate::31] {_CAUSES[fault]}"), *_SYMPTOMS):
        logger.log(severity, line.format(size=size))


def _spend(seconds: float, monitor: rtx.IProgressMonitor | None) -> bool:
    """False if the monitor cancels."""
    if monitor is None:
        time.sleep(seconds)
        return True
    steps = math.ceil(seconds / _STEP_SECONDS)
    monitor.phase_start(_PHASE, None, steps)
    try:
        for step in range(steps):
            time.sleep(seconds / steps)
            if not monitor.step_complete(_PHASE, step):
                return False
        return True
    finally:
        monitor.phase_finish(_PHASE)
