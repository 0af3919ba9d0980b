"""Prepares the ONNX graph that a simulated plan computes with."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# Operators whose result can be larger than their operands.
_GROWING = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Exp", "Reciprocal", "Sum", "CumSum", "Cast", "PRelu"),
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "BatchNormalization", "LayerNormalization"),
    *("ReduceSum", "ReduceSumSquare", "ReduceProd", "ReduceL1", "ReduceL2"),
}
# FP16 overflows at 2**16 and FP32 at 2**128.
_HEADROOM = 2.0**112


def expose_fp16_overflow(model: onnx.ModelProto) -> bool:
    """Make FP16 results overflow as on a GPU, in place. False if the graph has none.

    ONNX Runtime's CPU provider computes chains of FP16 operators in FP32, and drops the casts between them.
    Scaling a result up and back down in FP32 leaves it exact, unless it is too large for FP16: then it
    becomes infinite. The session must not optimise the graph. The bodies of If and Loop are left alone.
    """
    inferred = onnx.shape_inference.infer_shapes(model).graph
    values = (*inferred.value_info, *inferred.output)
    halves = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}
    if not halves:
        return False
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type in _GROWING and node.output[0] in halves:
            name = node.output[0]
            node.output[0] = f"{name}/unchecked"
            nodes += [
                helper.make_node("Cast", [node.output[0]], [f"{name}/wide"], to=TensorProto.FLOAT),
                helper.make_node("Mul", [f"{name}/wide", "overflow/up"], [f"{name}/scaled"]),
                helper.make_node("Mul", [f"{name}/scaled", "overflow/down"], [f"{name}/checked"]),
                helper.make_node("Cast", [f"{name}/checked"], [name], to=TensorProto.FLOAT16),
            ]
    rewritten = onnx.GraphProto(node=nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(rewritten.node)
    for name, factor in (("overflow/up", _HEADROOM), ("overflow/down", 1 / _HEADROOM)):
        model.graph.initializer.append(numpy_helper.from_array(np.array(factor, np.float32), name))
    return True
