"""Finds the probabilities in an output that concatenates them with other values.

A detector often puts scores and boxes in one tensor. Probabilities have limits of their own, so their ranges are
measured separately.
"""

import math
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

import onnx
from onnx import helper

_KEEP_AXES = {"Cast", "Identity", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_MAX_KEPT_VALUES = 1024  # shape inference reads the values of small tensors only


@dataclass(frozen=True)
class Segment:
    """A range of indices along one axis of an output."""

    axis: int
    start: int
    stop: int | None
    """The end, as in a Python slice. Either bound counts from the end if a dynamic size comes before it."""

    def index(self, rank: int) -> tuple[slice, ...]:
        return tuple(slice(self.start, self.stop) if axis == self.axis % rank else slice(None) for axis in range(rank))


def probability_segments(model: onnx.ModelProto, probabilities: Set[str]) -> dict[str, list[Segment]]:
    """Returns, for each output that a Concat makes, its segments of probabilities, as far as their sizes are known.

    `probabilities` names the tensors that hold probabilities.
    """
    producers = {name: node for node in model.graph.node for name in node.output}
    concats = {}
    for output in model.graph.output:
        node, permutations = producers.get(output.name), list[list[int]]()
        while node and node.op_type in _KEEP_AXES:
            if node.op_type == "Transpose":
                permutations.insert(0, [axis for attribute in node.attribute for axis in attribute.ints])
            node = producers.get(node.input[0])
        if node and node.op_type == "Concat" and not probabilities.isdisjoint(node.input):
            concats[output.name] = node, permutations
    shapes = _inferred_shapes(model) if concats else {}
    return {
        name: _segments(node, permutations, shapes, probabilities) for name, (node, permutations) in concats.items()
    }


def _segments(
    node: onnx.NodeProto, permutations: list[list[int]], shapes: dict[str, list[int]], probabilities: Set[str]
) -> list[Segment]:
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    sizes = [shapes[name][axis] if shapes.get(name) else 0 for name in node.input]
    for permutation in permutations:  # a Transpose without one reverses the axes
        axis = permutation.index(axis % len(permutation)) if permutation else -1 - axis

    def edge(place: int) -> int | None:
        return sum(sizes[:place]) if all(sizes[:place]) else -sum(sizes[place:]) if all(sizes[place:]) else None

    edges = [(edge(place), edge(place + 1)) for place, name in enumerate(node.input) if name in probabilities]
    return [Segment(axis, start, stop or None) for start, stop in edges if start is not None and stop is not None]


def _inferred_shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Returns the shape of each tensor, with 0 for a size that is not fixed."""
    graph = model.graph
    weightless = helper.make_graph(graph.node, "light", graph.input, graph.output)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MAX_KEPT_VALUES:
            weightless.initializer.append(tensor)
        else:
            weightless.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        whole = helper.make_model(weightless, opset_imports=model.opset_import)
        weightless = onnx.shape_inference.infer_shapes(whole, data_prop=True).graph
    values = (*weightless.input, *weightless.value_info, *weightless.output)
    return {value.name: [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim] for value in values}
