"""Try whether an engine answers a request with an earlier one's result, as has been reported of CUDA graphs."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.arrays import Arrays, Infer, Shapes
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.inputs.generator import ValueStyle
from enginefleet.engine.onnx.inputs.sampler import Sampler


def two_requests(sampler: Sampler, shapes: Shapes, style: ValueStyle) -> tuple[Arrays, Arrays]:
    """Of the same shapes. The samples' own values are valid, which seeded ones need not be, so they are shifted."""
    first = sampler.at(shapes, style)
    moved = {name: np.roll(array, 1) for name, array in first.items()}
    if sampler.samples and not _identical(first, moved):
        return first, moved
    return first, sampler.seeded_at(shapes, style, seed=1)


class AlternatingRequests:
    """Sends each of two requests several times in a row, twice over. The last answer of a run is the settled one."""

    def __init__(self, run: Infer, requests: tuple[Arrays, Arrays], instances: int) -> None:
        self._run, self._requests = run, requests
        # Requests go round the instances, and each instance takes turns between two sets of graphs.
        self._repeats = 2 * instances + 2
        ends = [deque(self._answers(request), maxlen=2) for request in requests]
        self._settled = [last for _, last in ends]
        # A plugin may be random, which the graph does not show.
        self._unsteady = {name for before, last in ends for name in _changed(before, last, last)}

    @property
    def ignores_its_inputs(self) -> bool:
        return _identical(*self._settled)

    def stale_output(self, tolerance: float, outputs: Mapping[str, bool]) -> str | None:
        """`outputs` are those that are not random, each with whether a near tie may change it between two runs."""
        for own, other, request in zip(self._settled, self._settled[::-1], self._requests, strict=True):
            for answer in self._answers(request):
                for name in _changed(answer, own, outputs):
                    may_vary = outputs[name] or name in self._unsteady
                    if _same(answer[name], other[name]) or not (
                        may_vary or _is_near(answer[name], own[name], tolerance)
                    ):
                        return name
        return None

    def _answers(self, request: Arrays) -> Iterator[Arrays]:
        return (self._run(request) for _ in range(self._repeats))


def _changed(answer: Arrays, settled: Arrays, names: Collection[str]) -> list[str]:
    return [name for name in names if not _same(answer[name], settled[name])]


def _is_near(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    return Criteria(tolerance, tolerance).as_a_whole(actual, expected).is_near


def _identical(one: Arrays, other: Arrays) -> bool:
    return not _changed(one, other, one)


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
