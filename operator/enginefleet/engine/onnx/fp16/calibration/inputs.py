"""The inputs that a graph is measured on. They follow from the graph and its profiles, never from samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.inputs.generator import InputGenerator, ValueStyle
from enginefleet.engine.onnx.shapes.axes import AxisKind, InputAxes
from enginefleet.engine.onnx.shapes.solver import AxisSizes, ShapeDict, SizeSolver, sizes_in
from enginefleet.engine.profiles.from_spec import ResolvedProfile

# In values of the largest tensor.
_MODEST, _LARGE = 2**22, 2**26
_TOKENS, _MAX_ROWS = 37, 2**14  # no other axis is likely to have 37 places


class CalibrationInputs:
    def __init__(self, axes: InputAxes, profiles: Sequence[ResolvedProfile], seeds: InputGenerator) -> None:
        self._kinds, self._solver, self._seeds = axes.kinds, SizeSolver(axes), seeds
        self._corners = [
            {corner: sizes_in(axes, {n: getattr(r, corner) for n, r in p.items()}) for corner in ("min", "opt", "max")}
            for p in profiles
        ]
        self._first, self._unseen = self._corners[0], 1.0

    def usual(self) -> ShapeDict:
        return self._shapes(self._with_rows(self._first["opt"], 2), self._first["min"], _MODEST)

    def calibrate(self, largest: int) -> None:
        """With the largest tensor of a usual run. The analysis misses sizes that depend on values, as speech's do."""
        self._unseen = max(largest / max(self._largest(sizes_in(self._solver.axes, self.usual())), 1), 1)

    def extremes(self) -> Iterator[ShapeDict]:
        """One row of each profile's smallest and largest shapes. The largest reaches every position."""
        for corners in self._corners:
            for corner in ("min", "max"):
                yield self._shapes(self._with_rows(corners[corner], 1), corners["min"], _LARGE)

    def many_tokens(self, wanted: int) -> ShapeDict:
        """Short rows, which need little attention, and as many as fit or are wanted."""
        lengths = [name for name, kind in self._kinds.items() if kind in (AxisKind.LENGTH, AxisKind.PAST)]
        short = self._first["opt"] | {name: min(self._first["max"][name], _TOKENS) for name in lengths}
        rows = min(wanted + 1, _MAX_ROWS)
        while rows > 1 and self._largest(self._with_rows(short, rows)) > _MODEST:
            rows //= 2
        return self._shapes(self._with_rows(short, rows - 1 or 1), self._first["min"], _MODEST)

    def attempts(self, shapes: ShapeDict) -> Iterator[Arrays]:
        """The most telling values first, and then others, for a graph that cannot take those."""
        suggested = self._seeds.draw(shapes, ValueStyle.SUGGESTED)
        yield self._seeds.unpadded(suggested)
        yield suggested
        yield from (self._seeds.draw(shapes, style) for style in (ValueStyle.PLAIN, ValueStyle.POSITIVE))
        yield from ({name: np.full_like(array, fill) for name, array in suggested.items()} for fill in (1, 0))

    def _largest(self, sizes: AxisSizes) -> float:
        return self._solver.largest_tensor(sizes, only_dynamic=True) * self._unseen

    def _with_rows(self, sizes: AxisSizes, rows: int) -> AxisSizes:
        return sizes | {name: rows for name, kind in self._kinds.items() if kind is AxisKind.BATCH}

    def _shapes(self, wanted: AxisSizes, smallest: AxisSizes, most_values: int) -> ShapeDict:
        """Lengths shrink until no tensor has more values than that."""
        floor = self._with_rows(smallest, 1)
        while True:
            sizes = self._solver.solve(wanted, floor, {}) or smallest
            shorter = wanted | {
                name: max(size * 3 // 4, floor[name])
                for name, size in wanted.items()
                if self._kinds[name] is not AxisKind.BATCH
            }
            if shorter == wanted or self._largest(sizes) <= most_values:
                return self._solver.shapes(sizes)
            wanted = shorter
