"""Holds the results of shape inference, and gives the rules a view of one node with those results."""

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
MAX_PROPAGATED_VALUES = 64  # enough for any tensor that holds a shape, pads or split sizes


class NotInferableError(Exception):
    """A rule needs a shape or a value that has not been inferred."""


@dataclass(frozen=True)
class Constraint:
    """A condition for a node to run: `left` equals `right`, or is at most `right`."""

    left: Size
    right: Size
    is_equality: bool
    node: str = field(default="", compare=False)


@dataclass
class GraphInfo:
    """What is known about each tensor of a graph, in terms of the inputs' dynamic axes."""

    opset: int
    types: dict[str, onnx.TypeProto]
    constants: dict[str, onnx.TensorProto]
    shapes: dict[str, Shape] = field(default_factory=dict)
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The values of the small tensors that depend only on constants and shapes."""
    upper_bounds: dict[str, Size] = field(default_factory=dict)
    """The largest value of each tensor that holds positions or a mask."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """For each tensor of coordinates, the tensors that were concatenated to make its columns."""
    constraints: dict[Constraint, None] = field(default_factory=dict)
    """The constraints on the axes, as an ordered set."""

    def element_type(self, name: str) -> int:
        return self.types[name].tensor_type.elem_type if name in self.types else onnx.TensorProto.UNDEFINED

    def value(self, name: str) -> NDArray[Any] | None:
        tensor = self.constants.get(name)
        if name not in self.values and tensor is not None and math.prod(tensor.dims) <= MAX_PROPAGATED_VALUES:
            self.values[name] = read(tensor).astype(object)
        return self.values.get(name)


class OpView:
    """One node, with what is known about its inputs. The rules for each operator take it as their argument."""

    def __init__(self, node: onnx.NodeProto, info: GraphInfo) -> None:
        self.node, self.info = node, info
        self.operator, self.inputs = operator(node), list(node.input)

    def has(self, index: int) -> bool:
        """Whether the node has the optional input at this index."""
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
        """Returns a list that older opsets give as an attribute, and newer ones as an input."""
        return list(self.value(index).flat) if self.has(index) else self.attribute(name, default)

    def axis(self, default: int = 0) -> int:
        """Returns the `axis` attribute as a non-negative index into the first input's shape."""
        return int(self.attribute("axis", default)) % len(self.shape())

    def require_equal(self, a: Size, b: Size) -> Size:
        """Records that two sizes must be equal, and returns the simpler one."""
        if a == b:
            return a
        a, b = sorted((a, b), key=_complexity)
        for whole, part in ((a, b), (b, a)):
            # min(n, limit) == n, as for a slice that must have its full length, means n <= limit.
            if (atom := atom_of(part)) and atom.function is np.minimum and whole in atom.arguments:
                self.require_at_most(whole, atom.arguments[atom.arguments[0] == whole])
                return whole
        self._constrain(a, b, is_equality=True)
        return a

    def require_at_most(self, size: Size, limit: Size) -> None:
        if least(limit - size) < 0:
            self._constrain(*sides_of(size - limit), is_equality=False)

    def broadcast(self, *shapes: Shape) -> Shape:
        """Returns the shape that these broadcast to. A dynamic size is assumed not to be 1."""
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
