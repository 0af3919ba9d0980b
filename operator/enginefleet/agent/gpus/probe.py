"""Queries NVML, CUDA or the builder image, and prints JSON: `python -m enginefleet.agent.gpus.probe KIND`.

Each probe gets a new process: a lost GPU can hang the driver's libraries, a CUDA fault outlives its call, and a process
never sees a driver that was installed after it loaded the last one.
"""

import json
import sys
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from enginefleet.serving.nvidia import Cuda, CudaError

# A serving GPU may be too full, or have just become too exclusive, for one more context. That is no fault of the GPU.
_BUSY = ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE")


def probe_nvml() -> dict[str, Any]:
    pynvml.nvmlInit()
    gpus, errors = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus += _devices(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            errors.append(f"error: NVML cannot read GPU {index}: {error}")
    return {
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "cuda": pynvml.nvmlSystemGetCudaDriverVersion_v2(),
        "gpus": gpus,
        "errors": errors,
    }


def _devices(card: Any) -> list[dict[str, Any]]:
    """Describes the card itself, or each of its MIG instances."""
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    vgpu = mig_mode = False
    with suppress(pynvml.NVMLError_NotSupported):
        vgpu = pynvml.nvmlDeviceGetVirtualizationMode(card) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
    with suppress(pynvml.NVMLError_NotSupported):
        mig_mode = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    mode = pynvml.NVML_COMPUTEMODE_DEFAULT
    with suppress(pynvml.NVMLError_NotSupported):
        mode = mode if mig_mode else pynvml.nvmlDeviceGetComputeMode(card)
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card) if mig_mode else 0):
        with suppress(pynvml.NVMLError_NotFound):
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    shared = {"sm": major * 10 + minor, "vgpu": vgpu, "mig_without_instances": mig_mode and not instances}
    shared["exclusive"] = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    shared["prohibited"] = mode == pynvml.NVML_COMPUTEMODE_PROHIBITED
    with suppress(pynvml.NVMLError):  # only DRA needs it, so a GPU is usable without it
        shared["minor"] = None if mig_mode else pynvml.nvmlDeviceGetMinorNumber(card)
    return [shared | _identity(device) | _memory(device, is_card=not mig_mode) for device in instances or [card]]


def _identity(device: Any) -> dict[str, Any]:
    return {"uuid": pynvml.nvmlDeviceGetUUID(device), "product": pynvml.nvmlDeviceGetName(device)}


def _memory(device: Any, *, is_card: bool) -> dict[str, Any]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
    except pynvml.NVMLError_NoPermission:  # MIG, without privilege
        return {}
    except pynvml.NVMLError_NotSupported:
        # Such a card uses the node's memory. CUDA's own figure would count the page cache as taken.
        node = psutil.virtual_memory()
        return {"total_bytes": node.total, "free_bytes": node.available, "unified_memory": True} if is_card else {}
    reserved = None
    with suppress(pynvml.NVMLError):  # older drivers do not tell it from the memory in use
        reserved = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2).reserved
    return {"total_bytes": memory.total, "free_bytes": memory.free, "reserved_bytes": reserved}


def probe_cuda_without_context() -> dict[str, Any]:
    """Describes the one GPU that CUDA_VISIBLE_DEVICES names."""
    return {"memory_pools": Cuda().devices()[0].memory_pools}


def probe_cuda() -> dict[str, Any]:
    """Checks that a CUDA context can be created on the visible GPU, and describes it."""
    cuda = Cuda()
    try:
        cuda.open_context(cuda.devices()[0])
    except CudaError as error:
        if not any(name in str(error) for name in _BUSY):
            raise
    return probe_cuda_without_context()


def probe_runtime() -> dict[str, Any]:
    from enginefleet.engine.builder_image import describe_image  # slow, and only needed here

    return describe_image()


_PROBES = {"nvml": probe_nvml, "cuda": probe_cuda, "attributes": probe_cuda_without_context, "runtime": probe_runtime}

if __name__ == "__main__":
    try:
        print(json.dumps(_PROBES[sys.argv[1]]()))
    except pynvml.NVMLError as nvml_error:
        sys.exit(f"Failed to initialize NVML: {nvml_error}")
    except CudaError as cuda_error:
        sys.exit(f"error: {cuda_error}")
