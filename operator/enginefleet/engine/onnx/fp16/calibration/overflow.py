"""Records which tensors come close to overflowing FP16 while a graph runs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from enginefleet.engine.onnx.fp16.calibration.executor import Array, NodeResult, UnrunnableError
from enginefleet.engine.onnx.fp16.value_ranges import LARGEST_FP16

# Real inputs give larger values than generated ones.
_HEADROOM = 8


class OverflowMonitor:
    def __init__(self) -> None:
        self.near_overflow: set[str] = set()
        """The tensors whose peak, times the headroom, is above the largest FP16 value."""

    def watch(self, run: Iterable[NodeResult], max_work: float, headroom: float = _HEADROOM) -> Iterator[NodeResult]:
        """Yields the results of a run until `max_work` is spent. If a node cannot run, those before it still count."""
        with suppress(UnrunnableError):
            for result in run:
                self.record(result, headroom)
                yield result
                if (max_work := max_work - result.work) < 0:
                    return

    def record(self, result: NodeResult, headroom: float) -> None:
        for name, array in result.outputs.items():
            if name not in self.near_overflow and array.dtype.kind == "f" and _peak(array) * headroom > LARGEST_FP16:
                self.near_overflow.add(name)


def _peak(array: Array) -> float:
    """Returns the largest finite magnitude. Infinities do not count, since FP16 can hold them."""
    peak = np.maximum(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array).max(initial=0, where=np.isfinite(array)))
