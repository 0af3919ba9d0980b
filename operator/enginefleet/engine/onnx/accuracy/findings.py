"""Measure one answer against the right one, in every way that the gate has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.accuracy.local_errors import Excess, Yardstick
from enginefleet.engine.onnx.accuracy.parts import Part
from enginefleet.engine.onnx.accuracy.spread import Floats
from enginefleet.engine.onnx.accuracy.tolerance import comparable, malformation, relative_error

_FEWEST_IN_A_ROW = 8
_MOST_AT_ONCE = 1 << 24  # values; judging them takes a dozen copies
_NONE = Excess()


@dataclass(frozen=True)
class Findings:
    error: float | None = None
    """Of the whole output. None where the answer is malformed."""
    limit: float = 0
    malformed: str | None = None
    value: Excess = _NONE
    slice: Excess = _NONE
    decision: Excess = _NONE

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
class Standard:
    """What an answer is held to."""

    tolerance: float
    spared: float = 0
    """The share of the values that may be anything, since they may follow a near tie that cannot be tried."""
    parts: Sequence[Part] = ()
    deviations: Sequence[Floats] = ()
    """How far other sound answers lie from the right one."""

    def measure(self, actual: NDArray[Any], expected: NDArray[Any]) -> Findings:
        return self.in_detail(self.as_a_whole(actual, expected), actual, expected)

    def as_a_whole(self, actual: NDArray[Any], expected: NDArray[Any]) -> Findings:
        if malformed := malformation(actual, expected):
            return Findings(malformed=malformed)
        own = max((relative_error(expected + deviation, expected) for deviation in self.deviations), default=0)
        # The error of a few values differs much from one run to the next.
        room = own * (1.4 + 3 / math.sqrt(expected.size or 1))
        return Findings(relative_error(actual, expected), math.hypot(self.tolerance, room))

    def in_detail(self, whole: Findings, actual: NDArray[Any], expected: NDArray[Any]) -> Findings:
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
                found = self._of_floats(actual[at], comparable(expected[at]), [d[at] for d in self.deviations])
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
    ) -> tuple[Excess, Excess, Excess]:
        yardstick = Yardstick(expected, self.tolerance)
        if deviations:
            yardstick.allow_for_runs(deviations)
        errors = yardstick.errors(actual)
        value = yardstick.worst_value(actual, errors, self.spared)
        if self.spared:
            return value, _NONE, _NONE
        return value, yardstick.worst_slice(errors), yardstick.worst_decision(actual, errors)

    def _of_whole_numbers(
        self, whole: Findings, wrong: NDArray[np.bool_], actual: NDArray[Any], expected: NDArray[Any]
    ) -> Findings:
        if not self.spared:
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            what = f"has {actual[at]} in place of {expected[at]} at {list(map(int, at))}, which no near tie explains"
            return replace(whole, decision=Excess(math.inf, what))
        if (rows := wrong.reshape(len(wrong), -1)).shape[1] < _FEWEST_IN_A_ROW:
            return whole
        shares = rows.mean(axis=1) / (0.5 + 5 * self.tolerance)
        return replace(whole, slice=Excess(float(shares.max()), f"is off throughout row {shares.argmax()}"))


def _pieces(shape: Sequence[int]) -> list[Part]:
    """The whole output, cut along its first long enough axis if it is large."""
    count = min(math.prod(shape) // _MOST_AT_ONCE + 1, max(shape) or 1)
    axis = next((axis for axis, size in enumerate(shape) if size >= count), 0)
    return [Part(axis, shape[axis] * piece // count, shape[axis] * (piece + 1) // count) for piece in range(count)]
