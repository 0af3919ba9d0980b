"""Finds the layers with weights, which are what a recipe quantizes."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from numpy.typing import NDArray

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, attribute, key_of, operator, opset_of
from enginefleet.engine.onnx.graph.normalize import normalize
from enginefleet.engine.onnx.graph.opsets import CONVERSION_ERRORS
from enginefleet.engine.onnx.graph.weights import read

_OPSET, _IR_VERSION = 19, 9  # the first with FP8, and with pairs on FP16 tensors
_OPERATORS = ("Conv", "Gemm", "MatMul")
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_FP8_CHANNELS = 16


@dataclass(frozen=True)
class Layer:
    """A Conv, Gemm or MatMul of the main graph whose second input is a weight."""

    node: onnx.NodeProto
    position: int
    """Its index in `products`, which a conversion to FP16 keeps."""
    stored: onnx.TensorProto
    axes: tuple[int, ...]
    """The order in which the node reads the axes of `stored`."""

    @property
    def key(self) -> str:
        return key_of(self.node)

    @property
    def weight_shape(self) -> list[int]:
        return [self.stored.dims[axis] for axis in self.axes]

    @property
    def output_channels(self) -> int:
        is_first = self.node.op_type == "Conv" or attribute(self.node, "transB", 0)
        return self.weight_shape[0 if is_first else 1]

    @property
    def has_fp8_kernel(self) -> bool:
        """Whether TensorRT can run it in FP8. Elsewhere the pairs would cost accuracy and gain nothing."""
        is_aligned = not any(channels % _FP8_CHANNELS for channels in self.weight_shape[:2])
        return self.node.op_type != "Conv" or (is_aligned and attribute(self.node, "group", 1) == 1)

    def weights(self) -> NDArray[Any]:
        return read(self.stored).transpose(self.axes).astype(np.float32, copy=False)


def with_opset_for_pairs(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a normalized model in an opset that has the pairs. It may change and return the given object."""
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if (opset := opset_of(model)) >= _OPSET:
        return model
    try:
        model = onnx.version_converter.convert_version(model, _OPSET)
    except CONVERSION_ERRORS as error:
        cause = str(error).rpartition("failed: ")[2].strip()
        message = (
            f"quantizing needs opset {_OPSET}, and the graph cannot be converted from opset {opset} ({cause}):"
            f" export it with opset {_OPSET} or higher"
        )
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, message) from error
    for graph in all_graphs(model.graph):
        graph.ClearField("value_info")
    return normalize(model)


def products(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if operator(node) in _OPERATORS]


def find_layers(model: onnx.ModelProto) -> list[Layer]:
    """Returns the layers of a normalized model, in execution order. They stay valid when the model is rewritten."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    producers = {name: node for node in model.graph.node for name in node.output}
    layers = []
    for position, node in enumerate(products(model.graph)):
        stored, axes = _weight(node.input[1], constants, producers)
        if stored is None or _weight(node.input[0], constants, producers)[0] is not None:
            continue
        if stored.data_type in _FLOAT_TYPES and all(stored.dims) and (node.op_type == "Conv" or len(axes) == 2):
            layers.append(Layer(deepcopy(node), position, deepcopy(stored), axes))
    return layers


def _weight(
    name: str, constants: Mapping[str, onnx.TensorProto], producers: Mapping[str, onnx.NodeProto]
) -> tuple[onnx.TensorProto | None, tuple[int, ...]]:
    """Returns the constant behind a tensor, and the order of its axes there. Exporters share and transpose weights."""
    if name in constants:
        return constants[name], tuple(range(len(constants[name].dims)))
    if not (node := producers.get(name)) or operator(node) not in ("Identity", "Transpose"):
        return None, ()
    stored, axes = _weight(node.input[0], constants, producers)
    if stored is not None and node.op_type == "Transpose":
        axes = tuple(axes[axis] for axis in attribute(node, "perm", range(len(axes))[::-1]))
    return stored, axes
