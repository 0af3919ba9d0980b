"""Finds the layers that TensorRT would compute in INT8 or FP8."""

from collections import Counter

import onnx
from onnx import TensorProto

from ..pass_time import Precision

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_PRECISIONS: dict[int, Precision] = {TensorProto.INT8: "int8", TensorProto.FLOAT8E4M3FN: "fp8"}


def quantized_shares(model: onnx.ModelProto) -> dict[Precision, float]:
    """The share of the layers with weights in each. A layer counts only if both of its inputs are dequantized."""
    graph = model.graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    varying = {value.name for value in graph.input} - set(types)
    dequantized: dict[str, Precision | None] = {}
    layers: list[Precision | None] = []
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type in _LAYERS and not varying.issuperset(node.input[:2]):
            first, second = map(dequantized.get, node.input[:2])
            layers.append(first if first == second else None)
        elif node.op_type == "Constant" and "value" in attributes:
            types[node.output[0]] = attributes["value"].t.data_type
        elif node.op_type == "QuantizeLinear":
            stated = attributes["output_dtype"].i if "output_dtype" in attributes else 0
            types[node.output[0]] = stated or types.get([*node.input, ""][2], TensorProto.UINT8)
        elif node.op_type == "DequantizeLinear":
            dequantized[node.output[0]] = _PRECISIONS.get(types.get(node.input[0], 0))
        elif node.op_type in ("Transpose", "Identity"):
            types[node.output[0]] = types.get(node.input[0], 0)
            dequantized[node.output[0]] = dequantized.get(node.input[0])
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
    return {precision: count / len(layers) for precision, count in Counter(layers).items() if precision}
