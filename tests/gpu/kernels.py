"""Real work and real faults on the first visible GPU. As a program, it does what the task's model is named."""

import ctypes
import json
import sys

from enginefleet.serving.nvidia import Cuda, CudaError

_STORE_42 = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry store(.param .u64 target) {
    .reg .u64 %address;
    ld.param.u64 %address, [target];
    st.global.u32 [%address], 42;
    ret;
}
"""


def _open() -> Cuda:
    cuda = Cuda()
    cuda.open_context(cuda.devices()[0])
    return cuda


def _allocate(cuda: Cuda, size: int) -> ctypes.c_uint64:
    address = ctypes.c_uint64()
    cuda.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
    return address


def _store(cuda: Cuda, address: ctypes.c_uint64) -> None:
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    cuda.call("cuModuleLoadData", ctypes.byref(module), _STORE_42)
    cuda.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"store")
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)
    cuda.call("cuCtxSynchronize")


def can_run() -> bool:
    """The simulated driver has memory, but no kernels."""
    return hasattr(ctypes.CDLL("libcuda.so.1"), "cuLaunchKernel")


def healthy() -> None:
    cuda, result = _open(), ctypes.c_uint32()
    address = _allocate(cuda, 4)
    if can_run():
        _store(cuda, address)
        cuda.call("cuMemcpyDtoH_v2", ctypes.byref(result), address, ctypes.c_size_t(4))
        assert result.value == 42
    cuda.call("cuMemFree_v2", address)


def illegal_access() -> None:
    _store(_open(), ctypes.c_uint64(8))


def out_of_memory() -> None:
    """One request that cannot be met, since filling the card would starve whoever else uses it."""
    cuda, free, total = _open(), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    _allocate(cuda, total.value)


if __name__ == "__main__":
    try:
        globals()[json.load(sys.stdin)["model"]]()
        print("done")
    except CudaError as error:
        sys.exit(f"error: {error}")
