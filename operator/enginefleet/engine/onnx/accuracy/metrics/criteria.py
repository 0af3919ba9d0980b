"""Measure one answer against the right one, in every way that the gate has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.accuracy.metrics.local_errors import LocalError, LocalLimits
from enginefleet.engine.onnx.accuracy.metrics.segments import Segment
from enginefleet.engine.onnx.accuracy.metrics.spread import Floats
from enginefleet.engine.onnx.accuracy.metrics.tolerance import malformation, masked_as_nan, relative_error

_FEWEST_IN_A_ROW = 8
_MOST_AT_ONCE = 1 << 24  # values; judging them takes a dozen copies
_NONE = LocalError()


@dataclass(frozen=True)
class OutputErrors:
    error: float | None = None
    """Of the whole output. None where the answer is malformed."""
    limit: float = 0
    malformed: str | None = None
    value: LocalError = _NONE
    slice: LocalError = _NONE
    decision: LocalError = _NONE

    @property
    def is_near(self) -> bool:
        """As a whole."""
        return self.error is not None and self.error <= self.limit

    def fault(self, where: str = "this request") -> str | None:
        """Completes "output 'y' ..."."""
        if self.malformed:
            return f"{self.malformed} at {where}"
        if not self.is_near:
            return f"has relative error {self.error:.3g} at {where}; the limit is {self.limit:.3g}"
        for excess in (self.decision, self.value, self.slice):
            if excess.share > 1:
                times = f"; that is {excess.share:.3g} times the limit" if math.isfinite(excess.share) else ""
                return f"{excess.what}, at {where}{times}"
        return None


@dataclass(frozen=True)
class Criteria:
    """What an answer is held to."""

    tolerance: float
    spared: float = 0
    """The share of the values that may be anything, since they may follow a near tie that cannot be tried."""
    parts: Sequence[Segment] = ()
    deviations: Sequence[Floats] = ()
    """How far other sound answers lie from the right one."""

    def measure(self, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        return self.in_detail(self.as_a_whole(actual, expected), actual, expected)

    def as_a_whole(self, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        if malformed := malformation(actual, expected):
            return OutputErrors(malformed=malformed)
        own = max((relative_error(expected + deviation, expected) for deviation in self.deviations), default=0)
        # The error of a few values differs much from one run to the next.
        room = own * (1.4 + 3 / math.sqrt(expected.size or 1))
        return OutputErrors(relative_error(actual, expected), math.hypot(self.tolerance, room))

    def in_detail(self, whole: OutputErrors, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        if whole.malformed or np.array_equal(actual, expected):
            return whole
        if expected.dtype.kind in "biu":
            return self._of_whole_numbers(whole, actual != expected, actual, expected)
        parts = [(part, "probabilities") for part in self.parts] + [
            (part, "values") for part in _pieces(expected.shape)
        ]
        for part, kind in parts:
            at = part.index(expected.ndim)
            if np.array_equal(actual[at], expected[at]):
                continue
            with np.errstate(all="ignore"):  # values may be near either end of FP32's range
                found = self._of_floats(actual[at], masked_as_nan(expected[at]), [d[at] for d in self.deviations])
            where = f" of its {kind} from index {part.start} of axis {part.axis}" if part.start else ""
            value, slice_, decision = (excess.within(where) for excess in found)
            whole = replace(
                whole,
                value=max(whole.value, value),
                slice=max(whole.slice, slice_),
                decision=max(whole.decision, decision),
            )
        return whole

    def _of_floats(
        self, actual: NDArray[Any], expected: NDArray[Any], deviations: Sequence[Floats]
    ) -> tuple[LocalError, LocalError, LocalError]:
        yardstick = LocalLimits(expected, self.tolerance)
        if deviations:
            yardstick.allow_for_runs(deviations)
        errors = yardstick.errors(actual)
        value = yardstick.worst_value(actual, errors, self.spared)
        if self.spared:
            return value, _NONE, _NONE
        return value, yardstick.worst_slice(errors), yardstick.worst_decision(actual, errors)

    def _of_whole_numbers(
        self, whole: OutputErrors, wrong: NDArray[np.bool_], actual: NDArray[Any], expected: NDArray[Any]
    ) -> OutputErrors:
        if not self.spared:
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            what = f"has {actual[at]} in place of {expected[at]} at {list(map(int, at))}, which no near tie explains"
            return replace(whole, decision=LocalError(math.inf, what))
        if (rows := wrong.reshape(len(wrong), -1)).shape[1] < _FEWEST_IN_A_ROW:
            return whole
        shares = rows.mean(axis=1) / (0.5 + 5 * self.tolerance)
        return replace(whole, slice=LocalError(float(shares.max()), f"is off throughout row {shares.argmax()}"))


def _pieces(shape: Sequence[int]) -> list[Segment]:
    """The whole output, cut along its first long enough axis if it is large."""
    count = min(math.prod(shape) // _MOST_AT_ONCE + 1, max(shape) or 1)
    axis = next((axis for axis, size in enumerate(shape) if size >= count), 0)
    return [Segment(axis, shape[axis] * piece // count, shape[axis] * (piece + 1) // count) for piece in range(count)]
