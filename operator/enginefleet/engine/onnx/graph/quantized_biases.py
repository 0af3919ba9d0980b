"""Replaces the quantized constants that TensorRT does not take by their float values."""

from pathlib import Path

import onnx
import onnx_ir as ir

from enginefleet.engine.onnx.graph.nodes import all_nodes
from enginefleet.engine.onnx.graph.quantization import DEQUANTIZE, ConstantTensors, dequantized_constant
from enginefleet.engine.onnx.graph.rewriting import add_initializer, new_node, to_ir, to_proto


def with_float_biases(model: onnx.ModelProto, directory: Path) -> onnx.ModelProto:
    """Returns the model with each INT32 bias and each quantized scalar dequantized.

    TensorRT quantizes a bias itself, and its compiler refuses a quantized constant without dimensions.
    """
    constants = ConstantTensors(model, directory)
    floats = {
        node.output[0]: ir.tensor(values)
        for node in all_nodes(model)
        if node.op_type == DEQUANTIZE and (values := dequantized_constant(node, constants)) is not None
    }
    if not floats:
        return model
    edited = to_ir(model)
    for graph in list(edited.graphs()):
        for node in list(graph):
            if (name := node.outputs[0].name) not in floats:
                continue
            if node.outputs[0].is_graph_output():
                constant = new_node("Constant", [], name, node.name or "", value=floats[name])
                ir.convenience.replace_nodes_and_values(graph, node, [node], [constant], node.outputs, constant.outputs)
            else:
                node.outputs[0].replace_all_uses_with(add_initializer(graph, name, floats[name]))
                graph.remove(node, safe=True)
    return to_proto(edited)
