"""Triton serves no tensor without dimensions, so a scalar input or output travels with the shape [1]."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from enginefleet.engine.onnx.graph.loading import is_scalar
from enginefleet.engine.onnx.graph.nodes import all_graphs


def with_scalars_as_vectors(model: onnx.ModelProto) -> bool:
    """Give them that shape, in place, and leave them scalars inside the graph. False if there are none."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if is_scalar(value) and value.name not in weights]
    outputs = [value for value in graph.output if is_scalar(value)]
    inside = {value.name: f"{value.name}/scalar" for value in (*inputs, *outputs)}
    if not inside:
        return False
    _rename(graph, inside)

    def reshape(value: onnx.ValueInfoProto, source: str, target: str, shape: list[int]) -> onnx.NodeProto:
        value.type.tensor_type.shape.dim.add(dim_value=1)
        graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), f"{target}/shape"))
        return helper.make_node("Reshape", [source, f"{target}/shape"], [target])

    for value in inputs:
        graph.node.insert(0, reshape(value, value.name, inside[value.name], []))
    graph.node.extend([reshape(value, inside[value.name], value.name, [1]) for value in outputs])
    model.ir_version = max(model.ir_version, 4)  # before it, every initializer had to be an input too
    return True


def _rename(main: onnx.GraphProto, names: dict[str, str]) -> None:
    for graph in all_graphs(main):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        own = () if graph is main else (*graph.input, *graph.output)
        for value in (*graph.value_info, *own):
            value.name = names.get(value.name, value.name)
        for tensor in graph.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
