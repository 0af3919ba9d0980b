"""Chooses sizes for the independent axes that satisfy the graph's constraints and are close to the wanted sizes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.shapes.axes import AxisKind, InputAxes
from enginefleet.engine.onnx.shapes.info import Constraint
from enginefleet.engine.onnx.shapes.symbolic import UNKNOWN, Atom, Size, least, name_of, substitute, symbols_of

AxisSizes = dict[str, int]
ShapeDict = dict[str, list[int]]

_EVERY_SIZE_UP_TO = 8192
# Only audio is longer than that, and its hop lengths are multiples of 160 or 256.
_CANDIDATES = np.unique(np.concatenate([range(_EVERY_SIZE_UP_TO + 2), range(0, 2**19, 160), range(0, 2**19, 256)]))
_SAME_SIZE_RATIO = 1.15  # sizes this close together differ only by the remainder of a stride


class SizeSolver:
    """Solves the constraints by evaluating them on an array of all candidate sizes."""

    def __init__(self, axes: InputAxes) -> None:
        self.axes = axes
        sizes = {size for shape in axes.shapes.values() for size in shape if symbols_of(size) and least(size) < 0}
        self._constraints = [*axes.info.constraints, *(Constraint(1, size, is_equality=False) for size in sizes)]
        self._allowed = {name: self._allowed_for([name], {}, self._constraints) for name in axes.kinds}
        self._volumes = {
            volume for shape in set(axes.info.shapes.values()) if UNKNOWN not in symbols_of(volume := math.prod(shape))
        }

    def limit(self, name: str) -> int | None:
        """Returns the largest size that the graph allows for an axis, or None if it sets no limit."""
        allowed = self._allowed[name]
        return int(allowed[-1]) if allowed.size and allowed[-1] <= _EVERY_SIZE_UP_TO else None

    def shapes(self, sizes: AxisSizes) -> ShapeDict:
        """Returns the inputs' shapes at these axis sizes."""
        return {name: [int(substitute(size, sizes)) for size in shape] for name, shape in self.axes.shapes.items()}

    def largest_tensor(self, sizes: AxisSizes, *, only_dynamic: bool = False) -> int:
        """Returns the number of elements in the graph's largest tensor at these axis sizes."""
        known: dict[Atom, Size] = {}
        volumes = (volume for volume in self._volumes if symbols_of(volume) or not only_dynamic)
        return int(max((substitute(volume, sizes, known) for volume in volumes), default=0))

    def solve(self, wanted: AxisSizes, floor: AxisSizes, given: Mapping[str, Sequence[int]]) -> AxisSizes | None:
        """Returns valid sizes near `wanted`, or None if it finds none.

        No size is below its `floor`, and the inputs in `given` have exactly those shapes.
        """
        sizes = {name: _nearest(self._allowed[name], wanted[name], floor[name]) for name in wanted}
        given_sizes = [
            Constraint(size, number, is_equality=True)
            for name, shape in given.items()
            for size, number in zip(self.axes.shapes[name], shape, strict=True)
        ]
        fixed = {name: given_size.right for given_size in reversed(given_sizes) if (name := name_of(given_size.left))}
        sizes |= fixed
        # No choice of the other axes can satisfy a constraint that involves only given ones.
        constraints = [d for d in (*self._constraints, *given_sizes) if not symbols_of(d.left, d.right) <= fixed.keys()]
        for _ in range(len(sizes) + 1):
            if not (unmet := unmet_constraints(constraints, sizes)):
                return sizes
            names = [name for name in sizes if name in symbols_of(unmet[0].left, unmet[0].right) - fixed.keys()]
            sizes |= self._adjust(names, sizes, floor, constraints)
        return None

    def _adjust(self, names: list[str], sizes: AxisSizes, floor: AxisSizes, constraints: list[Constraint]) -> AxisSizes:
        """Moves all named axes to one valid size, as for a square image, or else one of them, trying the batch last."""
        lengths = [name for name in names if self.axes.kinds[name] is not AxisKind.BATCH]
        for moved in filter(None, (lengths, *([name] for name in (*reversed(lengths), *names)))):
            others = {name: size for name, size in sizes.items() if name not in moved}
            allowed = self._allowed_for(moved, others, constraints)
            lowest = max(floor[name] for name in moved)
            if allowed.size and allowed[-1] >= lowest:
                return dict.fromkeys(moved, _nearest(allowed, max(sizes[name] for name in moved), lowest))
        return {}

    def _allowed_for(self, names: list[str], others: AxisSizes, constraints: Iterable[Constraint]) -> NDArray[Any]:
        values: dict[str, Size] = others | dict.fromkeys(names, _CANDIDATES.astype(float))
        allowed = np.ones(len(_CANDIDATES), bool)
        for constraint in constraints:
            symbols = symbols_of(constraint.left, constraint.right)
            if symbols <= values.keys() and not symbols.isdisjoint(names):
                allowed &= _holds(constraint, values, {})
        return _CANDIDATES[allowed]


def sizes_in(axes: InputAxes, shapes: Mapping[str, Sequence[int]]) -> AxisSizes:
    """Returns the sizes that the independent axes have in inputs of these shapes."""
    stated = [zip(axes.shapes[name], shapes[name], strict=True) for name in reversed(list(shapes))]
    found = {name: number for pairs in stated for size, number in pairs if (name := name_of(size))}
    return {name: found.get(name, 1) for name in axes.kinds}


def unmet_constraints(constraints: Iterable[Constraint], sizes: AxisSizes) -> list[Constraint]:
    known: dict[Atom, Size] = {}
    return [constraint for constraint in constraints if not _holds(constraint, sizes, known)]


def _holds(constraint: Constraint, values: Mapping[str, Size], known: dict[Atom, Size]) -> Any:
    left, right = substitute(constraint.left, values, known), substitute(constraint.right, values, known)
    return left == right if constraint.is_equality else left <= right


def _nearest(allowed: NDArray[Any], wanted: int, floor: int) -> int:
    """Returns the smallest allowed size that is at least `wanted`, or else the largest allowed size."""
    sizes = [int(size) for size in allowed[allowed >= floor]]
    if not sizes:
        return max(wanted, floor)
    if 0 < sizes[-1] < _SAME_SIZE_RATIO * allowed[allowed > 0][0]:
        return max(sizes, key=lambda size: size & -size)  # the roundest is the one that the model was made for
    return next((size for size in sizes if size >= wanted), sizes[-1])
