"""Measures one output tensor against the expected one, and says whether it passes.

It must pass twice: overall, by its relative L2 error, and locally, in its worst value, slice and decision. The local
measures (`local_errors.py`) catch what a single norm hides.
"""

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

_MIN_ROW_LENGTH = 8
_MAX_CHUNK_VALUES = 1 << 24  # measuring them takes a dozen copies
_NO_ERROR = LocalError()


@dataclass(frozen=True)
class OutputErrors:
    """The errors of one output in one response."""

    error: float | None = None
    """The overall error, or None if the output is malformed."""
    limit: float = 0
    malformed: str | None = None
    """What is wrong at any tolerance, such as the shape or a NaN."""
    value: LocalError = _NO_ERROR
    slice: LocalError = _NO_ERROR
    decision: LocalError = _NO_ERROR

    @property
    def passes_overall(self) -> bool:
        return self.error is not None and self.error <= self.limit

    def fault(self, where: str = "this request") -> str | None:
        """Returns why the output fails, worded to follow "output 'y'", or None if it passes."""
        if self.malformed:
            return f"{self.malformed} at {where}"
        if not self.passes_overall:
            return f"has relative error {self.error:.3g} at {where}; the limit is {self.limit:.3g}"
        for local in (self.decision, self.value, self.slice):
            if local.share > 1:
                times = f"; that is {local.share:.3g} times the limit" if math.isfinite(local.share) else ""
                return f"{local.description}, at {where}{times}"
        return None


@dataclass(frozen=True)
class Criteria:
    """The tolerance for an output, with the allowances that apply to it."""

    tolerance: float
    exempt_share: float = 0
    """The share of the values that may be anything, since they may follow a near tie that cannot be tested."""
    segments: Sequence[Segment] = ()
    """The ranges of the output that hold probabilities, which are also measured by themselves."""
    deviations: Sequence[Floats] = ()
    """The differences of other acceptable answers from the expected one. They widen the limits."""
    only_rows: bool = False
    """Whether rows are the only slices. Among the hundreds of tokens of a correct INT8 answer, one may be far off."""

    def measure(self, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        return self.measure_locally(self.measure_overall(actual, expected), actual, expected)

    def measure_overall(self, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        """Measures the output's relative L2 error, or for integers the share that differs."""
        if malformed := malformation(actual, expected):
            return OutputErrors(malformed=malformed)
        noise = max((relative_error(expected + deviation, expected) for deviation in self.deviations), default=0)
        # The fewer the values, the more their error varies from run to run.
        allowance = noise * (1.4 + 3 / math.sqrt(expected.size or 1))
        return OutputErrors(relative_error(actual, expected), math.hypot(self.tolerance, allowance))

    def measure_locally(self, overall: OutputErrors, actual: NDArray[Any], expected: NDArray[Any]) -> OutputErrors:
        """Returns `overall` with the worst value, slice and decision added."""
        if overall.malformed or np.array_equal(actual, expected):
            return overall
        if expected.dtype.kind in "biu":
            return self._measure_integers(overall, actual != expected, actual, expected)
        segments = [(segment, "probabilities") for segment in self.segments]
        segments += [(chunk, "values") for chunk in _chunks(expected.shape)]
        for segment, kind in segments:
            at = segment.index(expected.ndim)
            if np.array_equal(actual[at], expected[at]):
                continue
            with np.errstate(all="ignore"):  # values may be near either end of FP32's range
                found = self._local_errors_of_floats(
                    actual[at], masked_as_nan(expected[at]), [d[at] for d in self.deviations]
                )
            where = f" of its {kind} from index {segment.start} of axis {segment.axis}" if segment.start else ""
            value, slice_, decision = (local.within(where) for local in found)
            overall = replace(
                overall,
                value=max(overall.value, value),
                slice=max(overall.slice, slice_),
                decision=max(overall.decision, decision),
            )
        return overall

    def _local_errors_of_floats(
        self, actual: NDArray[Any], expected: NDArray[Any], deviations: Sequence[Floats]
    ) -> tuple[LocalError, LocalError, LocalError]:
        limits = LocalLimits(expected, self.tolerance)
        if deviations:
            limits.allow_for_runs(deviations)
        errors = limits.errors(actual)
        value = limits.worst_value(actual, errors, self.exempt_share)
        if self.exempt_share:
            return value, _NO_ERROR, _NO_ERROR
        return value, limits.worst_slice(errors, only_rows=self.only_rows), limits.worst_decision(actual, errors)

    def _measure_integers(
        self, overall: OutputErrors, wrong: NDArray[np.bool_], actual: NDArray[Any], expected: NDArray[Any]
    ) -> OutputErrors:
        """Fails any wrong integer, or with an exempt share, a row that is mostly wrong."""
        if not self.exempt_share:
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            description = (
                f"has {actual[at]} in place of {expected[at]} at {list(map(int, at))}, which no near tie explains"
            )
            return replace(overall, decision=LocalError(math.inf, description))
        if (rows := wrong.reshape(len(wrong), -1)).shape[1] < _MIN_ROW_LENGTH:
            return overall
        shares = rows.mean(axis=1) / (0.5 + 5 * self.tolerance)
        return replace(overall, slice=LocalError(float(shares.max()), f"is off throughout row {shares.argmax()}"))


def _chunks(shape: Sequence[int]) -> list[Segment]:
    """Returns the whole output as one segment, or if it is large, cut along its first axis that is long enough."""
    count = min(math.prod(shape) // _MAX_CHUNK_VALUES + 1, max(shape) or 1)
    axis = next((axis for axis, size in enumerate(shape) if size >= count), 0)
    return [Segment(axis, shape[axis] * chunk // count, shape[axis] * (chunk + 1) // count) for chunk in range(count)]
