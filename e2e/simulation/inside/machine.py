"""What this process finds when it asks the stand-in libraries: its GPUs, their memory and its TensorRT."""

import ctypes
import uuid
from collections.abc import Callable
from functools import partial

from ..gpus import Fixture, Gpu

_CUDA_13 = 13000
_INSUFFICIENT_DRIVER = (35, "CUDA driver version is insufficient for CUDA runtime version")
_NO_DEVICE = (100, "no CUDA-capable device is detected")
_OUT_OF_MEMORY = (2, "out of memory")
_UNAVAILABLE = (46, "CUDA-capable device(s) is/are busy or unavailable")


class CudaError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


def visible_gpus() -> list[Gpu]:
    """In CUDA's order, and never empty."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        # The CUDA runtime says the same of no driver as of an old one.
        raise CudaError(*_INSUFFICIENT_DRIVER) from None
    if driver.cuInit(0):
        raise CudaError(*_NO_DEVICE)
    fixture, version = Fixture.read(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _CUDA_13:
        raise CudaError(*_INSUFFICIENT_DRIVER)
    by_identity = {uuid.UUID(device.uuid[len("GPU-") :]).bytes: device for device in fixture.devices()}
    gpus: list[Gpu] = []
    identity = ctypes.create_string_buffer(16)
    while not driver.cuDeviceGetUuid_v2(identity, len(gpus)):
        gpus.append(by_identity[identity.raw])
    return gpus


def open_context(ordinal: int = 0) -> None:
    """It lasts as long as the process. Call `visible_gpus` first."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if code := driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal):
        raise CudaError(*(_UNAVAILABLE if code == _UNAVAILABLE[0] else _OUT_OF_MEMORY))
    driver.cuCtxSetCurrent(context)


def allocate(size: int, ordinal: int = 0) -> Callable[[], object]:
    """Returns what frees it. So does the end of the process."""
    open_context(ordinal)
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    if driver.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(max(size, 1))):
        raise CudaError(*_OUT_OF_MEMORY)
    return partial(driver.cuMemFree_v2, pointer)


def tensorrt_version() -> str:
    library = ctypes.CDLL("libnvinfer.so")
    return ".".join(str(library[f"getInferLib{part}Version"]()) for part in ("Major", "Minor", "Patch", "Build"))
