"""Try whether one row of a batch can change another's answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.diagnosis import Failure
from enginefleet.engine.accuracy import relative_error
from enginefleet.engine.samples import Arrays, Sampler
from enginefleet.engine.seeds import Shapes, Style

Run = Callable[[Arrays], Arrays]

ROWS = 3
# Batches of one shape run the same kernels. A row alone may run others, which round differently.
_BESIDE_OTHERS, _ALONE = 1e-3, 1e-2
_LOUDER, _QUIETER = 100, 0.01


def treats_rows_apart(run: Run, sampler: Sampler, shapes: Shapes) -> bool:
    """For a graph, which takes any batch size: a row's answer is the same alone, and beside any neighbours."""
    for style, inputs in sampler.attempts(shapes):
        with suppress(Failure):
            trial = _Trial(run, inputs, sampler.scalable)
            if not any(np.isnan(array).any() for array in trial.together.values()):
                others = sampler.seeded_at(shapes, style, seed=1)
                return trial.is_batch and not (trial.changed_alone() or trial.changed_by(others))
    return False


def output_changed_by_neighbours(run: Run, sampler: Sampler, shapes: Shapes, style: Style) -> str | None:
    """For an engine, which takes only its profiles' batch sizes."""
    inputs = sampler.at(shapes, style)
    # The samples' own rows are valid, which seeded ones need not be.
    others = inputs if sampler.samples else sampler.seeded_at(shapes, style, seed=1)
    return _Trial(run, inputs, sampler.scalable).changed_by(others)


class _Trial:
    def __init__(self, run: Run, inputs: Arrays, scalable: set[str]) -> None:
        self._run, self._inputs, self._scalable = run, inputs, scalable
        self._rows = len(next(iter(inputs.values())))
        self._ends = (slice(0, 1), slice(self._rows - 1, self._rows))  # mixing may run one way only
        self.together = run(inputs)
        again = run(inputs)
        # A random output differs from itself. For it, the graph's analysis has to suffice.
        self._steady = [name for name in again if not _differs(again[name], self.together[name], _BESIDE_OTHERS / 10)]

    @property
    def is_batch(self) -> bool:
        return all(len(array) == self._rows for array in self.together.values())

    def changed_alone(self) -> str | None:
        for row in self._ends:
            alone = self._run({name: array[row] for name, array in self._inputs.items()})
            for name in self._steady:
                if _differs(alone[name], self.together[name][row], _ALONE):
                    return name
        return None

    def changed_by(self, others: Arrays) -> str | None:
        for row, inputs in self._companies(others):
            try:
                answer = self._run(inputs)
            except Failure:  # these neighbours are no valid request
                continue
            for name in self._steady:
                if _differs(answer[name][row], self.together[name][row], _BESIDE_OTHERS):
                    return name
        return None

    def _companies(self, others: Arrays) -> Iterator[tuple[slice, Arrays]]:
        for row in self._ends:
            for gain in (_LOUDER, _QUIETER) if self._scalable else (1,):
                inputs = {}
                for name, array in others.items():
                    inputs[name] = (array * gain if name in self._scalable else array).astype(array.dtype)
                    inputs[name][row] = self._inputs[name][row]
                yield row, inputs


def _differs(actual: NDArray[Any], expected: NDArray[Any], limit: float) -> bool:
    return actual.shape != expected.shape or not relative_error(actual, expected) <= limit
