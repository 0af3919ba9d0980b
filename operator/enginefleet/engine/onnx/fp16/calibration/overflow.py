"""How large each float tensor gets."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from enginefleet.engine.onnx.fp16.calibration.executor import Array, NodeResult, UnrunnableError
from enginefleet.engine.onnx.fp16.value_ranges import LARGEST_FP16

# Real inputs reach further than invented ones.
_HEADROOM = 8


class OverflowMonitor:
    def __init__(self) -> None:
        self.loud: set[str] = set()
        """The tensors that came near the end of FP16."""

    def watch(self, run: Iterable[NodeResult], most_work: float, headroom: float = _HEADROOM) -> Iterator[NodeResult]:
        """Hands the results on, until the work is spent. What ran before a node that cannot run still counts."""
        with suppress(UnrunnableError):
            for result in run:
                for name, array in result.outputs.items():
                    if name not in self.loud and array.dtype.kind == "f" and _peak(array) * headroom > LARGEST_FP16:
                        self.loud.add(name)
                yield result
                if (most_work := most_work - result.work) < 0:
                    return


def _peak(array: Array) -> float:
    """FP16 has infinities too, so only finite values count."""
    peak = np.maximum(array.max(initial=0), -array.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(array).max(initial=0, where=np.isfinite(array)))
