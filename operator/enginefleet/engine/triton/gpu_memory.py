"""Measures the GPU memory that a served engine takes. It uses NVML, which needs no CUDA context of its own."""

import os
from contextlib import suppress

import pynvml

_CONTEXT_BYTES = 518 << 20  # an empty CUDA context on an H100


class GpuMemoryMeter:
    """Measures the drop in a GPU's free memory while Triton runs.

    Create it before Triton starts, call `record_peak` while Triton runs, and read the result after it has exited.
    NVML's figures by process are of no use, since they have the host's process IDs, which a container cannot match.
    """

    def __init__(self) -> None:
        self._before = self._peak = _free_bytes()

    def record_peak(self) -> None:
        self._peak = _free_bytes()

    def taken_bytes(self) -> int:
        """Returns the drop, or 0 if NVML has none. Another process that grows or exits can only make it too high."""
        if self._before is None or self._peak is None:
            return 0
        return max(self._before, _free_bytes() or 0, self._peak) - self._peak

    def needed_mib(self, expected_bytes: int) -> int | None:
        """Returns the larger of the measured memory and the compiler's estimate plus a CUDA context."""
        return -(-max(self.taken_bytes(), expected_bytes and _CONTEXT_BYTES + expected_bytes) >> 20) or None


def _free_bytes() -> int | None:
    with suppress(pynvml.NVMLError):  # unified memory has no figure
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(card) == os.environ.get("CUDA_VISIBLE_DEVICES"):
                return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
    return None
