"""Gives scalar inputs and outputs the shape [1], since Triton serves no tensor without dimensions."""

import numpy as np
import onnx
import onnx_ir as ir

from enginefleet.engine.onnx.graph.loading import is_scalar
from enginefleet.engine.onnx.graph.rewriting import add_initializer, new_node, prepend_node, to_ir, to_proto


def with_scalars_as_vectors(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with a Reshape at each scalar input and output. Inside the graph they stay scalars."""
    scalars = {value.name for value in (*model.graph.input, *model.graph.output) if is_scalar(value)}
    if not scalars:
        return model
    graph = (edited := to_ir(model)).graph

    def reshape(source: ir.Value | None, output: str, shape: list[int]) -> ir.Node:
        target = add_initializer(graph, f"{output}/shape", ir.tensor(np.array(shape, np.int64)))
        return new_node("Reshape", [source, target], output)

    for value in [value for value in graph.inputs if value.name in scalars]:
        prepend_node(graph, node := reshape(None, f"{value.name}/scalar", []))
        value.replace_all_uses_with(node.outputs[0])
        node.replace_input_with(0, value)
        value.shape = ir.Shape([1])
    for index, value in enumerate(graph.outputs):
        if value.name in scalars:
            graph.append(node := reshape(value, value.name, [1]))
            value.name += "/scalar"
            graph.outputs[index] = vector = node.outputs[0]
            vector.type, vector.shape = value.type, ir.Shape([1])
    return to_proto(edited)
