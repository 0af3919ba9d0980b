"""Checks that an engine never answers a request with the result of an earlier one.

Triton has been reported to do so with CUDA graphs. Repeating one request cannot show that, so two different requests of
the same shapes are sent in turn.
"""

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
    """Returns two different requests of these shapes.

    Samples are shifted by one place to make the second, since their values are valid and generated ones may not be.
    """
    first = sampler.at(shapes, style)
    shifted = {name: np.roll(array, 1) for name, array in first.items()}
    if sampler.samples and not _identical(first, shifted):
        return first, shifted
    return first, sampler.generated_at(shapes, style, seed=1)


class AlternatingRequests:
    """Sends each of two requests several times in a row, and then does so again.

    The last answer of a request's first series is its *settled* answer, which all later ones must match.
    """

    def __init__(self, run: Infer, requests: tuple[Arrays, Arrays], instances: int) -> None:
        self._run, self._requests = run, requests
        # Triton rotates requests over the instances, and each instance alternates between two sets of CUDA graphs.
        self._repeats = 2 * instances + 2
        ends = [deque(self._answers(request), maxlen=2) for request in requests]
        self._settled = [last for _, last in ends]
        # A plugin may be random, which the graph does not show.
        self._unrepeatable = {name for before, last in ends for name in _changed(before, last, last)}

    @property
    def ignores_its_inputs(self) -> bool:
        return _identical(*self._settled)

    def stale_output(self, tolerance: float, outputs: Mapping[str, bool]) -> str | None:
        """Returns the name of an output that depends on the previous request, if any does.

        `outputs` has those that are not random, each with whether a near tie can change it between two runs.
        """
        for own, other, request in zip(self._settled, self._settled[::-1], self._requests, strict=True):
            for answer in self._answers(request):
                for name in _changed(answer, own, outputs):
                    may_vary = outputs[name] or name in self._unrepeatable
                    is_explained = may_vary or _is_near(answer[name], own[name], tolerance)
                    if _same(answer[name], other[name]) or not is_explained:
                        return name
        return None

    def _answers(self, request: Arrays) -> Iterator[Arrays]:
        return (self._run(request) for _ in range(self._repeats))


def _changed(answer: Arrays, settled: Arrays, names: Collection[str]) -> list[str]:
    return [name for name in names if not _same(answer[name], settled[name])]


def _is_near(actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    return Criteria(tolerance, tolerance).measure_overall(actual, expected).passes_overall


def _identical(one: Arrays, other: Arrays) -> bool:
    return not _changed(one, other, one)


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
