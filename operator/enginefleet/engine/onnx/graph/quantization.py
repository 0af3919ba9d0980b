"""Checks quantized graphs. TensorRT takes only Q/DQ nodes, with signed types and zero points of 0."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, attribute, describe_nodes

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_DYNAMIC = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_ON_INTEGERS = {
    *("ConvInteger", "MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat"),
    *("QAttention", "QEmbedLayerNormalization", "QGemm"),
}
_PACKED = {"GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4", "MatMulNBits"}
_UNSIGNED = {TensorProto.UINT4, TensorProto.UINT8, TensorProto.UINT16}


def check_quantization(model: onnx.ModelProto, directory: Path) -> None:
    """Raises a Failure for quantization that TensorRT does not support. `directory` holds the external data."""
    constants = ConstantTensors(model, directory)
    unsupported = defaultdict(list)
    for node in all_nodes(model):
        if form := _unsupported_form(node, constants):
            unsupported[form].append(node)
    if unsupported:
        forms = ", nor ".join(f"{form} ({describe_nodes(nodes)})" for form, nodes in list(unsupported.items())[:2])
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, f"TensorRT does not take {forms}. Use the float export")


def computes_on_integers(model: onnx.ModelProto) -> bool:
    """Whether the graph has operators with integer kernels, as opposed to QuantizeLinear and DequantizeLinear."""
    return any(node.op_type in _DYNAMIC or _is_on_integers(node) for node in all_nodes(model))


class ConstantTensors:
    """A model's constant tensors, including those behind the Identity and Cast nodes that exporters add."""

    def __init__(self, model: onnx.ModelProto, directory: Path) -> None:
        self._directory = directory
        self._tensors = {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}
        self.types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        self.types |= {name: tensor.data_type for name, tensor in self._tensors.items()}
        for node in all_nodes(model):
            if node.output:
                self._record(node, node.output[0])

    def _record(self, node: onnx.NodeProto, output: str) -> None:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._tensors[output], self.types[output] = node.attribute[0].t, node.attribute[0].t.data_type
        elif node.op_type in ("Identity", "Cast") and node.input:
            self.types[output] = attribute(node, "to", self.types.get(node.input[0], TensorProto.UNDEFINED))
            if node.input[0] in self._tensors:
                self._tensors[output] = self._tensors[node.input[0]]

    def is_constant(self, name: str) -> bool:
        return name in self._tensors

    def is_scalar(self, name: str) -> bool:
        return name in self._tensors and not self._tensors[name].dims

    def values(self, name: str) -> NDArray[Any] | None:
        if name not in self._tensors:
            return None
        try:
            stored = numpy_helper.to_array(self._tensors[name], str(self._directory))
            return stored.astype(helper.tensor_dtype_to_np_dtype(self.types[name]))
        except (KeyError, TypeError, ValueError) as error:
            raise Failure(Reason.CORRUPT_ONNX, f"tensor {name!r} cannot be read: {error}") from error


def _unsupported_form(node: onnx.NodeProto, constants: ConstantTensors) -> str | None:
    """Names the kind of quantization that the node uses, if TensorRT does not support it."""
    if node.op_type in _DYNAMIC:
        return "dynamic quantization"
    if _is_on_integers(node):
        return "operators that compute on integers"
    if node.op_type in _PACKED:
        return "ONNX Runtime's packed weights"
    data = _operands(node)[0]
    if node.op_type == "Gather" and constants.is_constant(data) and constants.types[data] == TensorProto.INT8:
        return "INT8 weights that are read before they are dequantized"
    return _unsupported_qdq_form(node, constants) if node.op_type in (QUANTIZE, DEQUANTIZE) else None


def _is_on_integers(node: onnx.NodeProto) -> bool:
    return node.op_type in _ON_INTEGERS or node.op_type.startswith(("QLinear", "QOrdered"))


def _unsupported_qdq_form(node: onnx.NodeProto, constants: ConstantTensors) -> str | None:
    data, _, zero_point = _operands(node)
    if node.op_type == DEQUANTIZE:
        kind = constants.types.get(zero_point or data)
    else:
        kind = constants.types.get(zero_point) if zero_point else attribute(node, "output_dtype", TensorProto.UINT8)
    if kind == TensorProto.INT32:
        return "INT32 other than as a constant bias" if dequantized_constant(node, constants) is None else None
    if (offsets := constants.values(zero_point)) is not None and offsets.any():
        return "asymmetric quantization, with a zero point other than 0"
    if kind in _UNSIGNED:  # the parser may read UINT8 as INT8, and cut off half of the range
        return "asymmetric quantization, to an unsigned type"
    return "quantization to 16 bits" if kind == TensorProto.INT16 else None


def dequantized_constant(node: onnx.NodeProto, constants: ConstantTensors) -> NDArray[Any] | None:
    """Returns the result of a DequantizeLinear that reads an INT32 or scalar constant, or None for any other."""
    names = _operands(node)
    if constants.types.get(names[0]) != TensorProto.INT32 and not constants.is_scalar(names[0]):
        return None
    integers, scale, offset = (constants.values(name) if name else np.zeros((), np.int32) for name in names)
    if integers is None or scale is None or offset is None or attribute(node, "block_size", 0):
        return None
    # One value for the tensor, or one for each index of an axis. ONNX Runtime leaves a vector's axis at the default.
    shape = [1] * integers.ndim
    if integers.ndim:
        shape[attribute(node, "axis", 1) % integers.ndim] = -1
    integers, scale, offset = (
        array.astype(np.float64) for array in (integers, scale.reshape(shape), offset.reshape(shape))
    )
    kind = attribute(node, "output_dtype", 0) or constants.types[names[1]]
    return np.asarray((integers - offset) * scale, helper.tensor_dtype_to_np_dtype(kind))


def _operands(node: onnx.NodeProto) -> list[str]:
    return [*node.input, "", "", ""][:3]
