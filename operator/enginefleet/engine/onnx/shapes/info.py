"""What is known of each tensor, in terms of the inputs' dynamic axes."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.engine.onnx.graph.nodes import attribute, describe_node, operator
from enginefleet.engine.onnx.graph.weights import read
from enginefleet.engine.onnx.shapes.symbolic import UNKNOWN, Formula, Size, atom_of, least, sides_of, symbols_of

Shape = tuple[Size, ...]
MAX_PROPAGATED_VALUES = 64  # enough for any shape, padding or split


class NotInferableError(Exception):
    """A rule needs what the analysis does not know."""


@dataclass(frozen=True)
class Constraint:
    """What a node needs in order to run: `left` equals `right`, or is at most that."""

    left: Size
    right: Size
    is_equality: bool
    node: str = field(default="", compare=False)


@dataclass
class GraphInfo:
    opset: int
    types: dict[str, onnx.TypeProto]
    constants: dict[str, onnx.TensorProto]
    shapes: dict[str, Shape] = field(default_factory=dict)
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Of the small tensors that follow from constants and shapes."""
    upper_bounds: dict[str, Size] = field(default_factory=dict)
    """The largest value, of the tensors that count positions."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """Of a tensor of coordinates: the tensors that were put side by side to make it."""
    constraints: dict[Constraint, None] = field(default_factory=dict)

    def element_type(self, name: str) -> int:
        return self.types[name].tensor_type.elem_type if name in self.types else onnx.TensorProto.UNDEFINED

    def value(self, name: str) -> NDArray[Any] | None:
        tensor = self.constants.get(name)
        if name not in self.values and tensor is not None and math.prod(tensor.dims) <= MAX_PROPAGATED_VALUES:
            self.values[name] = read(tensor).astype(object)
        return self.values.get(name)


class OpView:
    """One node, as a rule sees it."""

    def __init__(self, node: onnx.NodeProto, info: GraphInfo) -> None:
        self.node, self.info = node, info
        self.operator, self.inputs = operator(node), list(node.input)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def shape(self, index: int = 0) -> Shape:
        if (shape := self.info.shapes.get(self.inputs[index])) is None:
            raise NotInferableError
        return shape

    def shapes(self) -> list[Shape]:
        return [self.shape(index) for index in range(len(self.inputs))]

    def value(self, index: int = 0) -> NDArray[Any]:
        if (value := self.info.value(self.inputs[index])) is None:
            raise NotInferableError
        return value

    def attribute_or_input(self, name: str, index: int, default: Any = None) -> Any:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        return list(self.value(index).flat) if self.has(index) else self.attribute(name, default)

    def axis(self, default: int = 0) -> int:
        return int(self.attribute("axis", default)) % len(self.shape())

    def require_equal(self, a: Size, b: Size) -> Size:
        """Demand that two sizes are equal, and give the plainer."""
        if a == b:
            return a
        a, b = sorted((a, b), key=_complexity)
        for whole, part in ((a, b), (b, a)):
            # A slice that is to be as long as was asked must not reach past the end.
            if (atom := atom_of(part)) and atom.function is np.minimum and whole in atom.arguments:
                self.require_at_most(whole, atom.arguments[atom.arguments[0] == whole])
                return whole
        self._constrain(a, b, is_equality=True)
        return a

    def require_at_most(self, size: Size, limit: Size) -> None:
        if least(limit - size) < 0:
            self._constrain(*sides_of(size - limit), is_equality=False)

    def broadcast(self, *shapes: Shape) -> Shape:
        result = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if size != 1:
                    result[axis] = size if result[axis] == 1 else self.require_equal(result[axis], size)
        return tuple(result)

    def _constrain(self, left: Size, right: Size, is_equality: bool) -> None:
        if (symbols := symbols_of(left, right)) and UNKNOWN not in symbols:
            self.info.constraints.setdefault(Constraint(left, right, is_equality, describe_node(self.node)))


def _complexity(size: Size) -> tuple[bool, int]:
    return UNKNOWN in symbols_of(size), sum(1 + atom.depth for atom in size.atoms) if isinstance(size, Formula) else 0
