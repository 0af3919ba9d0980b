"""Chooses a graph's calibration inputs. They depend on the graph and its profiles, never on the samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.inputs.generator import InputGenerator, ValueStyle
from enginefleet.engine.onnx.shapes.axes import AxisKind, InputAxes
from enginefleet.engine.onnx.shapes.solver import AxisSizes, ShapeDict, SizeSolver, sizes_in
from enginefleet.engine.profiles.from_spec import ResolvedProfile

# Limits on the number of elements in the largest tensor.
_TYPICAL_ELEMENTS, _MAX_ELEMENTS = 2**22, 2**26
_TOKENS, _MAX_ROWS = 37, 2**14  # no other axis is likely to have the size 37


class CalibrationInputs:
    """Generates inputs within the profiles that are small enough to run on a CPU."""

    def __init__(self, axes: InputAxes, profiles: Sequence[ResolvedProfile], seeds: InputGenerator) -> None:
        self._kinds, self._solver, self._seeds = axes.kinds, SizeSolver(axes), seeds
        self._corners = [
            {corner: sizes_in(axes, {n: getattr(r, corner) for n, r in p.items()}) for corner in ("min", "opt", "max")}
            for p in profiles
        ]
        self._first, self._size_factor = self._corners[0], 1.0

    def usual(self) -> ShapeDict:
        """Returns the first profile's `opt` shapes, with a batch of two."""
        return self._shapes(self._with_rows(self._first["opt"], 2), self._first["min"], _TYPICAL_ELEMENTS)

    def correct_size_estimate(self, largest: int) -> None:
        """Scales later size estimates by the element count of the largest tensor in a run at the usual shapes.

        Shape inference misses sizes that depend on values, such as the length of synthesized speech.
        """
        self._size_factor = max(largest / max(self._largest(sizes_in(self._solver.axes, self.usual())), 1), 1)

    def extremes(self) -> Iterator[ShapeDict]:
        """Yields each profile's min and max shapes with a batch of one. The max shapes reach every position."""
        for corners in self._corners:
            for corner in ("min", "max"):
                yield self._shapes(self._with_rows(corners[corner], 1), corners["min"], _MAX_ELEMENTS)

    def many_tokens(self, wanted: int) -> ShapeDict:
        """Returns shapes with short rows, for which attention is cheap, and as many rows as are wanted and fit."""
        lengths = [name for name, kind in self._kinds.items() if kind in (AxisKind.LENGTH, AxisKind.PAST)]
        short = self._first["opt"] | {name: min(self._first["max"][name], _TOKENS) for name in lengths}
        rows = min(wanted + 1, _MAX_ROWS)
        while rows > 1 and self._largest(self._with_rows(short, rows)) > _TYPICAL_ELEMENTS:
            rows //= 2
        return self._shapes(self._with_rows(short, rows - 1 or 1), self._first["min"], _TYPICAL_ELEMENTS)

    def attempts(self, shapes: ShapeDict) -> Iterator[Arrays]:
        """Yields inputs of these shapes: the most realistic first, then simpler ones for a graph that rejects those."""
        suggested = self._seeds.draw(shapes, ValueStyle.SUGGESTED)
        yield self._seeds.unpadded(suggested)
        yield suggested
        yield from (self._seeds.draw(shapes, style) for style in (ValueStyle.PLAIN, ValueStyle.POSITIVE))
        yield from ({name: np.full_like(array, fill) for name, array in suggested.items()} for fill in (1, 0))

    def _largest(self, sizes: AxisSizes) -> float:
        return self._solver.largest_tensor(sizes, only_dynamic=True) * self._size_factor

    def _with_rows(self, sizes: AxisSizes, rows: int) -> AxisSizes:
        return sizes | {name: rows for name, kind in self._kinds.items() if kind is AxisKind.BATCH}

    def _shapes(self, wanted: AxisSizes, smallest: AxisSizes, max_elements: int) -> ShapeDict:
        """Returns valid shapes near `wanted`, with lengths reduced until no tensor exceeds `max_elements`."""
        floor = self._with_rows(smallest, 1)
        while True:
            sizes = self._solver.solve(wanted, floor, {}) or smallest
            shorter = wanted | {
                name: max(size * 3 // 4, floor[name])
                for name, size in wanted.items()
                if self._kinds[name] is not AxisKind.BATCH
            }
            if shorter == wanted or self._largest(sizes) <= max_elements:
                return self._solver.shapes(sizes)
            wanted = shorter
