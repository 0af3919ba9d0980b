"""Try whether one row of a batch can change another's answer."""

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
_BESIDE_OTHERS, _ALONE = 1e-3, 1e-2
_LOUDER, _QUIETER = 100, 0.01
_REPEATS = 8


def treats_rows_apart(run: Infer, sampler: Sampler, shapes: Shapes) -> bool:
    """For a graph, which takes any batch size: a row's answer is the same alone, and beside any neighbours."""
    for style, inputs in sampler.attempts(shapes):
        with suppress(Failure):
            trial = _Trial(run, inputs, sampler.scalable)
            if not any(np.isnan(array).any() for array in trial.together.values()):
                others = sampler.seeded_at(shapes, style, seed=1)
                return trial.is_batch and not (trial.changed_alone() or trial.changed_by(others))
    return False


def output_changed_by_neighbours(
    run: Infer, sampler: Sampler, shapes: Shapes, style: ValueStyle, refusal: type[Exception]
) -> str | None:
    """For an engine, which takes only its profiles' batch sizes."""
    inputs = sampler.at(shapes, style)
    # The samples' own rows are valid, which seeded ones need not be.
    others = inputs if sampler.samples else sampler.seeded_at(shapes, style, seed=1)
    return _Trial(run, inputs, sampler.scalable).changed_by(others, refusal)


class _Trial:
    def __init__(self, run: Infer, inputs: Arrays, scalable: set[str]) -> None:
        self._run, self._inputs, self._scalable = run, inputs, scalable
        self._rows = len(next(iter(inputs.values())))
        self._ends = (slice(0, 1), slice(self._rows - 1, self._rows))  # mixing may run one way only
        self.together = run(inputs)
        self._random: set[str] = set()

    @property
    def is_batch(self) -> bool:
        return all(len(array) == self._rows for array in self.together.values())

    def changed_alone(self) -> str | None:
        for row in self._ends:
            alone = self._run(inputs := {name: array[row] for name, array in self._inputs.items()})
            for name, rows in self.together.items():
                if _differs(alone[name], rows[row], _ALONE) and self._is_steady(name, inputs, alone):
                    return name
        return None

    def changed_by(self, others: Arrays, refusal: type[Exception] = Failure) -> str | None:
        for row, inputs in self._companies(others):
            try:
                answer = self._run(inputs)
            except refusal:  # these neighbours are no valid request
                continue
            for name, rows in self.together.items():
                if _differs(answer[name][row], rows[row], _BESIDE_OTHERS) and self._is_steady(
                    name, inputs, answer, row
                ):
                    return name
        return None

    def _is_steady(self, name: str, inputs: Arrays, answer: Arrays, row: slice = slice(None)) -> bool:
        """A random output differs from itself too. For it, the graph's analysis has to suffice."""
        repeats = [(inputs, answer), (self._inputs, self.together)] * _REPEATS
        if name in self._random or any(
            _differs(self._run(given)[name][row], got[name][row], _BESIDE_OTHERS / 10) for given, got in repeats
        ):
            self._random.add(name)
        return name not in self._random

    def _companies(self, others: Arrays) -> Iterator[tuple[slice, Arrays]]:
        for row in self._ends:
            for gain in (_LOUDER, _QUIETER) if self._scalable else (1,):
                inputs = {}
                for name, array in others.items():
                    inputs[name] = (array * gain if name in self._scalable else array).astype(array.dtype)
                    inputs[name][row] = self._inputs[name][row]
                yield row, inputs


def _differs(actual: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    if np.array_equal(actual, expected, equal_nan=True):
        return False
    # Whole numbers of a row alone may follow a near tie. The limits for parts of an output are made for FP16.
    spared = limit if limit >= _ALONE and expected.dtype.kind in "biu" else 0
    found = Criteria(limit, spared).measure(actual, expected)
    return not found.is_near or max(found.value, found.slice, found.decision).share > limit / _ALONE
