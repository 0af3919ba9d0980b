"""Tiny ONNX models, so that a scenario's time goes into the cluster and not into arithmetic."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

X = {"x": np.array([[1, 2, 3, 4]], np.float32)}
X_AS_JSON = {"inputs": [{"name": "x", "datatype": "FP32", "shape": X["x"].shape, "data": X["x"].ravel().tolist()}]}
# The classifier passes this in INT8 and in FP8, and the default limit in neither.
CLASSIFIER_VALIDATION = {"minTopClassAgreement": 0.95}
_PATTERNS = np.random.default_rng(0).normal(size=(8, 32))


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


def classifier() -> onnx.ModelProto:
    """Three layers with weights, whose `logits` say which of eight patterns each row of `x` is a noisy copy of."""
    random = np.random.default_rng(1)
    first, second = random.normal(0, 0.25, (32, 64)), random.normal(0, 0.18, (64, 64))
    features = np.maximum(np.maximum(_examples(1024)[0] @ first, 0) @ second, 0)
    last = np.linalg.lstsq(features, 8 * np.eye(len(_PATTERNS))[_examples(1024)[1]], rcond=None)[0]
    nodes = [
        helper.make_node("MatMul", ["x", "w1"], ["h1"], name="first"),
        helper.make_node("Relu", ["h1"], ["r1"]),
        helper.make_node("MatMul", ["r1", "w2"], ["h2"], name="second"),
        helper.make_node("Relu", ["h2"], ["r2"]),
        helper.make_node("MatMul", ["r2", "w3"], ["logits"], name="last"),
    ]
    weights = {"w1": np.float32(first), "w2": np.float32(second), "w3": np.float32(last)}
    return _model(nodes, weights, [_value("x", ["batch", 32])], [_value("logits", ["batch", len(_PATTERNS)])])


def classifier_samples(rows: int = 128) -> dict[str, np.ndarray]:
    return {"x": _examples(rows, seed=3)[0]}


def save_classifier_samples(path: Path) -> Path:
    """Writes an .npz for `validation.samplesUri`."""
    np.savez(path, **classifier_samples())
    return path


def _examples(rows: int, seed: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Inputs of the classifier, and their classes."""
    random = np.random.default_rng(seed)
    classes = random.integers(len(_PATTERNS), size=rows)
    return np.float32(_PATTERNS[classes] + random.normal(0, 0.3, (rows, 32))), classes


def _value(name: str, shape: list[int | str], kind: int = TensorProto.FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, shape)


def _model(nodes, weights, inputs=None, outputs=None) -> onnx.ModelProto:
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    inputs, outputs = inputs or [_value("x", ["batch", 4])], outputs or [_value("y", ["batch", 4])]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
