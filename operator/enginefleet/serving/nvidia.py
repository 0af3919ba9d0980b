"""What the CUDA driver and libnvinfer say about this process's GPUs and TensorRT.

Standard library only: the launcher runs this file in the stock Triton image.
"""

import ctypes
import uuid
from dataclasses import dataclass

_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MEMORY_POOLS_SUPPORTED = 115


class CudaError(Exception):
    """A driver call failed. The text is worded as CUDA words it, so that it can be diagnosed."""


@dataclass(frozen=True)
class CudaDevice:
    handle: int
    uuid: str
    name: str
    sm: int
    memory_pools: bool


class Cuda:
    def __init__(self) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise CudaError(str(error)) from error
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._driver, function)(*arguments):
            name, text = ctypes.c_char_p(b"CUDA_ERROR"), ctypes.c_char_p(b"")
            self._driver.cuGetErrorName(code, ctypes.byref(name))
            self._driver.cuGetErrorString(code, ctypes.byref(text))
            detail = b": ".join(part for part in (name.value, text.value) if part).decode()
            raise CudaError(f"{function} failed with CUDA error {code} ({detail})")

    def devices(self) -> list[CudaDevice]:
        return [self._device(index) for index in range(self._integer("cuDeviceGetCount"))]

    def open_context(self, device: CudaDevice) -> None:
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device.handle)
        self.call("cuCtxSetCurrent", context)

    def _device(self, index: int) -> CudaDevice:
        handle = self._integer("cuDeviceGet", index)
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        self.call("cuDeviceGetName", name, len(name), handle)
        self.call("cuDeviceGetUuid_v2", identity, handle)
        major, minor, pools = (
            self._integer("cuDeviceGetAttribute", attribute, handle)
            for attribute in (_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR, _MEMORY_POOLS_SUPPORTED)
        )
        return CudaDevice(
            handle, str(uuid.UUID(bytes=identity.raw)), name.value.decode(), major * 10 + minor, bool(pools)
        )

    def _integer(self, function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value


def libnvinfer_version(major: int) -> str:
    """The four-part version of the TensorRT library that Triton would load. Raises OSError without one."""
    library = ctypes.CDLL(f"libnvinfer.so.{major}")
    parts = ("Major", "Minor", "Patch", "Build")
    return ".".join(str(getattr(library, f"getInferLib{part}Version")()) for part in parts)
