"""How much of the GPU's memory a served engine takes, by NVML, which needs no CUDA context of its own."""

import os
from contextlib import suppress

import pynvml


class Footprint:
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


def _free_bytes() -> int | None:
    with suppress(pynvml.NVMLError):  # unified memory has no figure
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            if pynvml.nvmlDeviceGetUUID(card) == os.environ.get("CUDA_VISIBLE_DEVICES"):
                return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
    return None
