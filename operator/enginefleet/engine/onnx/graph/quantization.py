"""Quantized graphs. TensorRT takes QuantizeLinear and DequantizeLinear with signed types and zero points of 0."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, describe_nodes

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_DYNAMIC = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_ON_INTEGERS = {
    *("ConvInteger", "MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat"),
    *("QAttention", "QEmbedLayerNormalization", "QGemm"),
}
_PACKED = {"GatherBlockQuantized", "MatMulBnb4", "MatMulFpQ4", "MatMulNBits"}
_UNSIGNED = {TensorProto.UINT4, TensorProto.UINT8, TensorProto.UINT16}


def check_quantization(model: onnx.ModelProto, directory: Path) -> None:
    """`directory` holds the model's external data."""
    constants = ConstantTensors(model, directory)
    faults = defaultdict(list)
    for node in all_nodes(model):
        if fault := _fault(node, constants):
            faults[fault].append(node)
    if faults:
        forms = ", nor ".join(f"{fault} ({describe_nodes(nodes)})" for fault, nodes in list(faults.items())[:2])
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, f"TensorRT does not take {forms}. Use the float export")


def computes_on_integers(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _DYNAMIC or _is_on_integers(node) for node in all_nodes(model))


def with_float_biases(model: onnx.ModelProto, directory: Path) -> bool:
    """Replace each INT32 bias and each quantized scalar by its float values, in place. False if there is none.

    TensorRT quantizes a bias itself, and its compiler refuses a quantized constant without dimensions.
    """
    constants = ConstantTensors(model, directory)
    released: set[str] = set()
    for graph in list(all_graphs(model.graph)):
        outputs = {value.name for value in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            if node.op_type == DEQUANTIZE and (values := _dequantized(node, constants)) is not None:
                released.update(node.input)
                if (tensor := numpy_helper.from_array(values, node.output[0])).name in outputs:
                    node.CopyFrom(helper.make_node("Constant", [], node.output, node.name, value=tensor))
                else:
                    graph.initializer.append(tensor)
                    del graph.node[index]
    if released:
        _drop_unused(model, released)
        model.ir_version = max(model.ir_version, 4)  # before it, every initializer had to be an input too
    return bool(released)


class ConstantTensors:
    """The tensors whose values the file states, also behind the Identity and Cast that exporters add."""

    def __init__(self, model: onnx.ModelProto, directory: Path) -> None:
        self._directory = directory
        self._tensors = {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}
        self.types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        self.types |= {name: tensor.data_type for name, tensor in self._tensors.items()}
        for node in all_nodes(model):
            if node.output:
                self._learn(node, node.output[0])

    def _learn(self, node: onnx.NodeProto, output: str) -> None:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            self._tensors[output], self.types[output] = node.attribute[0].t, node.attribute[0].t.data_type
        elif node.op_type in ("Identity", "Cast") and node.input:
            self.types[output] = _attribute(node, "to", self.types.get(node.input[0], TensorProto.UNDEFINED))
            if node.input[0] in self._tensors:
                self._tensors[output] = self._tensors[node.input[0]]

    def is_stated(self, name: str) -> bool:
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


def _fault(node: onnx.NodeProto, constants: ConstantTensors) -> str | None:
    if node.op_type in _DYNAMIC:
        return "dynamic quantization"
    if _is_on_integers(node):
        return "operators that compute on integers"
    if node.op_type in _PACKED:
        return "ONNX Runtime's packed weights"
    data = _operands(node)[0]
    if node.op_type == "Gather" and constants.is_stated(data) and constants.types[data] == TensorProto.INT8:
        return "INT8 weights that are read before they are dequantized"
    return _pair_fault(node, constants) if node.op_type in (QUANTIZE, DEQUANTIZE) else None


def _is_on_integers(node: onnx.NodeProto) -> bool:
    return node.op_type in _ON_INTEGERS or node.op_type.startswith(("QLinear", "QOrdered"))


def _pair_fault(node: onnx.NodeProto, constants: ConstantTensors) -> str | None:
    data, _, zero_point = _operands(node)
    if node.op_type == DEQUANTIZE:
        kind = constants.types.get(zero_point or data)
    else:
        kind = constants.types.get(zero_point) if zero_point else _attribute(node, "output_dtype", TensorProto.UINT8)
    if kind == TensorProto.INT32:
        return "INT32 other than as a constant bias" if _dequantized(node, constants) is None else None
    if (offsets := constants.values(zero_point)) is not None and offsets.any():
        return "asymmetric quantization, with a zero point other than 0"
    if kind in _UNSIGNED:  # the parser may read UINT8 as INT8, and cut off half of the range
        return "asymmetric quantization, to an unsigned type"
    return "quantization to 16 bits" if kind == TensorProto.INT16 else None


def _dequantized(node: onnx.NodeProto, constants: ConstantTensors) -> NDArray[Any] | None:
    """The result of a DequantizeLinear that reads an INT32 constant or a scalar one."""
    names = _operands(node)
    if constants.types.get(names[0]) != TensorProto.INT32 and not constants.is_scalar(names[0]):
        return None
    whole, scale, offset = (constants.values(name) if name else np.zeros((), np.int32) for name in names)
    if whole is None or scale is None or offset is None or _attribute(node, "block_size", 0):
        return None
    # One value for the tensor, or one for each index of an axis. ONNX Runtime leaves a vector's axis at the default.
    shape = [1] * whole.ndim
    if whole.ndim:
        shape[_attribute(node, "axis", 1) % whole.ndim] = -1
    whole, scale, offset = (array.astype(np.float64) for array in (whole, scale.reshape(shape), offset.reshape(shape)))
    kind = _attribute(node, "output_dtype", 0) or constants.types[names[1]]
    return np.asarray((whole - offset) * scale, helper.tensor_dtype_to_np_dtype(kind))


def _drop_unused(model: onnx.ModelProto, candidates: set[str]) -> None:
    unused = candidates - {name for node in all_nodes(model) for name in node.input}
    unused -= {value.name for graph in all_graphs(model.graph) for value in graph.output}
    for graph in all_graphs(model.graph):
        lists: list[Any] = [graph.initializer, graph.value_info, graph.input if graph is model.graph else []]
        for entries in lists:
            for index in reversed(range(len(entries))):
                if entries[index].name in unused:
                    del entries[index]


def _operands(node: onnx.NodeProto) -> list[str]:
    return [*node.input, "", "", ""][:3]


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
