"""How much of the GPU's memory a served engine takes, by NVML, which needs no CUDA context of its own."""

import os
from contextlib import suppress

import pynvml

_CONTEXT_BYTES = 518 << 20  # a bare one, on an H100


class GpuMemoryMeter:
    """Make it before Triton starts, call `at_peak` while it runs, and read `taken_bytes` once it has gone.

    NVML names processes by the host's IDs, which a container cannot match, so this goes by the free memory.
    """

    def __init__(self) -> None:
        self._before = self._peak = _free_bytes()

    def at_peak(self) -> None:
        self._peak = _free_bytes()

    def taken_bytes(self) -> int:
        """0 where NVML will not say. A neighbour that grows or ends meanwhile makes it too high, not too low."""
        if self._before is None or self._peak is None:
            return 0
        return max(self._before, _free_bytes() or 0, self._peak) - self._peak

    def needed_mib(self, expected_bytes: int) -> int | None:
        """That, or what the compiler expects beyond a context, whichever is more."""
        return -(-max(self.taken_bytes(), expected_bytes and _CONTEXT_BYTES + expected_bytes) >> 20) or None


def _free_bytes() -> int | None:
    with suppress(pynvml.NVMLError):  # unified memory has no figure
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(card) == os.environ.get("CUDA_VISIBLE_DEVICES"):
                return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
    return None
