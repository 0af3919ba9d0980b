"""Tests whether one row of a batch can change the answer to another.

Dynamic batching puts different clients' requests in one batch, so it is safe only if rows are independent. The test
keeps one row, replaces the others with much larger and much smaller values, and compares the kept row's answer.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.diagnosis import Failure
from enginefleet.engine.arrays import Arrays, Infer, Shapes
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.inputs.generator import ValueStyle
from enginefleet.engine.onnx.inputs.sampler import Sampler

TEST_ROWS = 3
# Batches of one shape run the same kernels. A row alone may run others, which round differently.
_BATCHED_TOLERANCE, _ALONE_TOLERANCE = 1e-3, 1e-2
_LARGE_GAIN, _SMALL_GAIN = 100, 0.01
_REPEATS = 8


def treats_rows_apart(run: Infer, sampler: Sampler, shapes: Shapes) -> bool:
    """Whether a graph gives a row the same answer alone and beside any neighbours. It must take any batch size."""
    for style, inputs in sampler.attempts(shapes):
        with suppress(Failure):
            test = _BatchTest(run, inputs, sampler.scalable)
            if not any(np.isnan(array).any() for array in test.together.values()):
                others = sampler.generated_at(shapes, style, seed=1)
                return test.is_batch and not (test.changed_alone() or test.changed_by(others))
    return False


def output_changed_by_neighbours(
    run: Infer, sampler: Sampler, shapes: Shapes, style: ValueStyle, engine_error: type[Exception]
) -> str | None:
    """Returns the name of an output in which an engine's row changes with its neighbours, if there is one.

    No row is run alone, since an engine takes only the batch sizes of its profiles.
    """
    inputs = sampler.at(shapes, style)
    # The samples' rows are valid, and generated ones may not be.
    others = inputs if sampler.samples else sampler.generated_at(shapes, style, seed=1)
    return _BatchTest(run, inputs, sampler.scalable).changed_by(others, engine_error)


class _BatchTest:
    """Runs one batch, and then looks for an output whose first or last row changes when the other rows do."""

    def __init__(self, run: Infer, inputs: Arrays, scalable: set[str]) -> None:
        self._run, self._inputs, self._scalable = run, inputs, scalable
        self._rows = len(next(iter(inputs.values())))
        self._ends = (slice(0, 1), slice(self._rows - 1, self._rows))  # a leak may go in one direction only
        self.together = run(inputs)
        self._random: set[str] = set()

    @property
    def is_batch(self) -> bool:
        return all(len(array) == self._rows for array in self.together.values())

    def changed_alone(self) -> str | None:
        for row in self._ends:
            alone = self._run(inputs := {name: array[row] for name, array in self._inputs.items()})
            for name, rows in self.together.items():
                if _differs(alone[name], rows[row], _ALONE_TOLERANCE) and self._is_repeatable(name, inputs, alone):
                    return name
        return None

    def changed_by(self, others: Arrays, engine_error: type[Exception] = Failure) -> str | None:
        for row, inputs in self._neighbour_batches(others):
            try:
                answer = self._run(inputs)
            except engine_error:  # these neighbours do not make a valid request
                continue
            for name, rows in self.together.items():
                is_changed = _differs(answer[name][row], rows[row], _BATCHED_TOLERANCE)
                if is_changed and self._is_repeatable(name, inputs, answer, row):
                    return name
        return None

    def _is_repeatable(self, name: str, inputs: Arrays, answer: Arrays, row: slice = slice(None)) -> bool:
        """Whether the output is the same on repeated runs. A random one is left to the analysis of the graph."""
        repeats = [(inputs, answer), (self._inputs, self.together)] * _REPEATS
        if name in self._random or any(
            _differs(self._run(given)[name][row], got[name][row], _BATCHED_TOLERANCE / 10) for given, got in repeats
        ):
            self._random.add(name)
        return name not in self._random

    def _neighbour_batches(self, others: Arrays) -> Iterator[tuple[slice, Arrays]]:
        """Yields the row to keep, with a batch that has it among the rows of `others`, scaled up or down."""
        for row in self._ends:
            for gain in (_LARGE_GAIN, _SMALL_GAIN) if self._scalable else (1,):
                inputs = {}
                for name, array in others.items():
                    inputs[name] = (array * gain if name in self._scalable else array).astype(array.dtype)
                    inputs[name][row] = self._inputs[name][row]
                yield row, inputs


def _differs(actual: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    if np.array_equal(actual, expected, equal_nan=True):
        return False
    # The integers of a row that runs alone may follow a near tie.
    exempt_share = limit if limit >= _ALONE_TOLERANCE and expected.dtype.kind in "biu" else 0
    errors = Criteria(limit, exempt_share).measure(actual, expected)
    # The local limits are made for FP16, so they shrink with the tolerance.
    return (
        not errors.passes_overall or max(errors.value, errors.slice, errors.decision).share > limit / _ALONE_TOLERANCE
    )
