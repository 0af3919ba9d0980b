"""Finds the worst of many answers, overall and in a single value, slice or decision."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.api.difference import Difference
from enginefleet.engine.onnx.accuracy.comparator import ComparedOutput
from enginefleet.engine.onnx.accuracy.metrics.criteria import OutputErrors
from enginefleet.engine.onnx.accuracy.metrics.local_errors import LocalError
from enginefleet.engine.onnx.accuracy.metrics.tolerance import masked_as_nan

_MAX_DOUBLINGS, _BISECTIONS = 20, 4


def worst_of(differences: Sequence[Difference]) -> Difference:
    """Returns the difference with a mismatch or the largest relative error, and adds any larger local error."""

    def severity(each: Difference) -> tuple[bool, float]:
        return bool(each.mismatch), -1 if each.relative_error is None else each.relative_error

    worst = max(differences, key=severity, default=Difference())
    local = max(differences, key=lambda each: each.local_error or 0, default=worst)
    if worst.mismatch or (local.local_error or 0) <= (worst.relative_error or 0):
        local = Difference()
    return worst.replace(local_error=local.local_error, local_example=local.local_example)


class WorstDifference:
    """Keeps the worst difference of one network, over all its outputs and requests."""

    def __init__(self) -> None:
        self.found = Difference()

    def add(self, difference: Difference) -> None:
        self.found = worst_of([self.found, difference])

    def add_output(self, output: ComparedOutput) -> None:
        name, error = output.name, output.errors.error
        if error is None or not math.isfinite(error):
            self.add(Difference(mismatch=f"output {name!r} {output.errors.malformed or 'overflows'}", output=name))
        elif not error:
            self.add(Difference(relative_error=0))
        else:
            example = _example(output.actual, output.expected)
            self.add(Difference(relative_error=float(f"{error:.3g}"), output=name, example=example))
            # The share of integers that differ hides none of them.
            if output.expected.dtype.kind not in "biu" and not self.found.mismatch:
                self.add(_local_difference(output, self.found.smallest_limit or 0))


def _local_difference(output: ComparedOutput, known: float) -> Difference:
    """Finds the smallest tolerance that the output's local errors pass, if that is above the `known` one.

    The operator can then apply any limit without another run.
    """
    low = max(known, output.errors.limit)
    if _worst_local(output.errors).share <= 1 or (fault := _worst_local(output.errors_at(low))).share <= 1:
        return Difference()
    for _ in range(_MAX_DOUBLINGS):
        if _worst_local(output.errors_at(high := 2 * low)).share <= 1:
            break
        low = high
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if _worst_local(output.errors_at(middle)).share <= 1 else (middle, high)
    return Difference(local_error=float(f"{high:.3g}"), local_example=f"output {output.name!r} {fault.description}")


def _worst_local(errors: OutputErrors) -> LocalError:
    return max(errors.value, errors.slice, errors.decision)


def _example(actual: NDArray[Any], expected: NDArray[Any]) -> str | None:
    if actual.shape != expected.shape or not actual.size:
        return None
    with np.errstate(invalid="ignore"):
        distances = np.abs(actual.astype(np.float64) - masked_as_nan(expected.astype(np.float64)))
    at = np.unravel_index(np.nan_to_num(distances).argmax(), actual.shape)
    new, old = actual[at].item(), expected[at].item()
    if isinstance(new, float):
        digits = next((digits for digits in range(4, 9) if f"{new:.{digits}g}" != f"{old:.{digits}g}"), 9)
        new, old = f"{new:.{digits}g}", f"{old:.{digits}g}"
    return f"{new} in place of {old} at {list(map(int, at))}"
