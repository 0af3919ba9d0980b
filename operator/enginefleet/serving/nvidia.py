"""Asks the CUDA driver and libnvinfer about this process's GPUs and TensorRT version, through ctypes."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MEMORY_POOLS_SUPPORTED = 115

MPS_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
WITHOUT_MPS = {MPS_VARIABLE: os.devnull}
"""The environment for a probe. An MPS server has one user, and CUDA blocks any other until that server ends."""

_START_SECONDS = 60
_START_CUDA = """
import ctypes, sys
driver, version = ctypes.CDLL(sys.argv[1]), ctypes.c_int()
if not (driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))):
    print(version.value)
"""


class CudaError(Exception):
    """A driver call failed. The text is worded as CUDA words it, so that it can be diagnosed."""


class CudaDevice(NamedTuple):
    handle: int
    uuid: str
    name: str
    sm: int
    memory_pools: bool


class Cuda:
    """A thin wrapper around the CUDA driver API."""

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
        uuid = "-".join(identity.raw[start:end].hex() for start, end in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16)))
        return CudaDevice(handle, uuid, name.value.decode(), major * 10 + minor, bool(pools))

    def _integer(self, function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        self.call(function, ctypes.byref(result), *arguments)
        return result.value


class NewerCuda(NamedTuple):
    """The image's forward-compatible libcuda, with the environment that selects it."""

    version: int
    """Its CUDA version, such as 13010 for CUDA 13.1."""
    environment: dict[str, str]


def forward_compatibility(environment: Mapping[str, str]) -> NewerCuda | None:
    """Returns the image's own libcuda if it works on these GPUs: data-centre ones, under an older driver.

    The entry point of NVIDIA's images runs the same test, but neither an agent nor a pod starts through it.
    """
    if not (root := environment.get("_CUDA_COMPAT_PATH")):
        return None
    library = Path(root, "lib.real", "libcuda.so.1")
    search_path = os.pathsep.join(filter(None, [str(library.parent), environment.get("LD_LIBRARY_PATH")]))
    added = {"LD_LIBRARY_PATH": search_path}
    command = [sys.executable, "-I", "-S", "-c", _START_CUDA, str(library)]
    try:
        trial = subprocess.run(
            command, env={**environment, **added, **WITHOUT_MPS}, capture_output=True, timeout=_START_SECONDS
        )
        return NewerCuda(int(trial.stdout), added)
    except (subprocess.TimeoutExpired, ValueError):
        return None


def libnvinfer_version(major: int) -> str:
    """Returns the four-part version of the TensorRT library that Triton would load. Raises OSError without one."""
    library = ctypes.CDLL(f"libnvinfer.so.{major}")
    parts = ("Major", "Minor", "Patch", "Build")
    return ".".join(str(getattr(library, f"getInferLib{part}Version")()) for part in parts)
