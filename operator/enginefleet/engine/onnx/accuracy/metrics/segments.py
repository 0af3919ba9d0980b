"""Find the probabilities in an output that joins them with other values, as a detector's joins scores with boxes."""

import math
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass

import onnx
from onnx import helper

_KEEP_AXES = {"Cast", "Identity", "Transpose", "QuantizeLinear", "DequantizeLinear"}
_LARGEST_KEPT = 1024  # values; shape inference reads only small tensors


@dataclass(frozen=True)
class Segment:
    axis: int
    start: int
    stop: int | None
    """As in a slice. Either counts from the end where a dynamic size comes before it."""

    def index(self, rank: int) -> tuple[slice, ...]:
        return tuple(slice(self.start, self.stop) if axis == self.axis % rank else slice(None) for axis in range(rank))


def probability_segments(model: onnx.ModelProto, probabilities: Set[str]) -> dict[str, list[Segment]]:
    """By output, as far as the sizes of the parts are known. `probabilities` names the tensors that hold such."""
    producers = {name: node for node in model.graph.node for name in node.output}
    joins = {}
    for output in model.graph.output:
        node, orders = producers.get(output.name), list[list[int]]()
        while node and node.op_type in _KEEP_AXES:
            if node.op_type == "Transpose":
                orders.insert(0, [axis for attribute in node.attribute for axis in attribute.ints])
            node = producers.get(node.input[0])
        if node and node.op_type == "Concat" and not probabilities.isdisjoint(node.input):
            joins[output.name] = node, orders
    shapes = _shapes(model) if joins else {}
    return {name: _parts(node, orders, shapes, probabilities) for name, (node, orders) in joins.items()}


def _parts(
    node: onnx.NodeProto, orders: list[list[int]], shapes: dict[str, list[int]], probabilities: Set[str]
) -> list[Segment]:
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    sizes = [shapes[name][axis] if shapes.get(name) else 0 for name in node.input]
    for order in orders:  # a Transpose without one reverses the axes
        axis = order.index(axis % len(order)) if order else -1 - axis

    def edge(place: int) -> int | None:
        return sum(sizes[:place]) if all(sizes[:place]) else -sum(sizes[place:]) if all(sizes[place:]) else None

    edges = [(edge(place), edge(place + 1)) for place, name in enumerate(node.input) if name in probabilities]
    return [Segment(axis, start, stop or None) for start, stop in edges if start is not None and stop is not None]


def _shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """0 for a size that is not fixed."""
    graph = model.graph
    light = helper.make_graph(graph.node, "light", graph.input, graph.output)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _LARGEST_KEPT:
            light.initializer.append(tensor)
        else:
            light.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        whole = helper.make_model(light, opset_imports=model.opset_import)
        light = onnx.shape_inference.infer_shapes(whole, data_prop=True).graph
    values = (*light.input, *light.value_info, *light.output)
    return {value.name: [max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim] for value in values}
