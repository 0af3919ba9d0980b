"""Tiny ONNX models, so that a scenario's time goes into the cluster and not into arithmetic."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

X = {"x": np.array([[1, 2, 3, 4]], np.float32)}
X_AS_JSON = {"inputs": [{"name": "x", "datatype": "FP32", "shape": X["x"].shape, "data": X["x"].ravel().tolist()}]}


def times(factor: float, width: int = 4, input_name: str = "x") -> onnx.ModelProto:
    """y = factor * x, through a weight matrix of 4 x `width` x 2 values."""
    there, back = np.eye(4, width, dtype=np.float32) * factor, np.eye(width, 4, dtype=np.float32)
    nodes = [
        helper.make_node("MatMul", [input_name, "there"], ["wide"]),
        helper.make_node("MatMul", ["wide", "back"], ["y"]),
    ]
    return _model(nodes, {"there": there, "back": back}, [_value(input_name, ["batch", 4])])


def failing_on(value: float) -> onnx.ModelProto:
    """y = x, but for a request that holds this value, which no sample does. That one ends in a server error.

    It writes out of bounds, which TensorRT leaves undefined. Reading there would give zeros.
    """
    nodes = [
        helper.make_node("Equal", ["x", "value"], ["found"]),
        helper.make_node("Where", ["found", "beyond", "places"], ["index"]),
        helper.make_node("ScatterElements", ["x", "index", "x"], ["y"], axis=1),
    ]
    return _model(nodes, {"value": np.array(value, np.float32), "places": np.arange(4), "beyond": np.array(4)})


def unknown_operator() -> onnx.ModelProto:
    return _model([helper.make_node("Frobnicate", ["x"], ["y"])], {})


def scored() -> onnx.ModelProto:
    """With an input and an output of shape [batch]: score = sum(x) * weight."""
    nodes = [
        helper.make_node("ReduceSum", ["x", "axis"], ["sum"], keepdims=0),
        helper.make_node("Cast", ["weight"], ["factor"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["sum", "factor"], ["score"]),
    ]
    inputs = [_value("x", ["batch", "length"]), _value("weight", ["batch"], TensorProto.INT32)]
    return _model(nodes, {"axis": np.array([1])}, inputs, [_value("score", ["batch"])])


def _value(name: str, shape: list[int | str], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


def _model(nodes, weights, inputs=None, outputs=None) -> onnx.ModelProto:
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    inputs, outputs = inputs or [_value("x", ["batch", 4])], outputs or [_value("y", ["batch", 4])]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
