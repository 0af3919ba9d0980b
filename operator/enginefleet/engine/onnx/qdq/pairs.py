"""Puts a QuantizeLinear and DequantizeLinear pair on both inputs of a layer, in the form that TensorRT fuses.

ONNX Runtime's quantizer works out each layer's pairs. It gets one layer at a time: given the whole graph, it would hold
every weight in memory, and would round a tensor for all of its readers, including those that are to stay in FP16.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from enginefleet.engine.onnx.graph.nodes import attribute
from enginefleet.engine.onnx.graph.quantization import DEQUANTIZE, QUANTIZE
from enginefleet.engine.onnx.qdq.layers import Layer, products

_NAMESPACE = "enginefleet"
_TYPES = {"int8": TensorProto.INT8, "fp8": TensorProto.FLOAT8E4M3FN}
# The quantizer's own FP8 scales assume a normal distribution, and so clip the outliers that transformers depend on.
# FP8 gets INT8's ranges instead, as it does in NVIDIA's Model Optimizer.
_SCALE_FACTORS = {"int8": 1, "fp8": 127 / 448}


@dataclass(frozen=True)
class _Scales:
    """The scales of a layer's pairs in INT8."""

    of_input: NDArray[Any]
    """For an input whose range is 1."""
    of_weight: NDArray[Any]
    weight_axis: int


class PairWriter:
    """Writes the pairs of one model's layers. It reads each weight once, however many graphs it writes."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers, self._scales = layers, dict[int, _Scales]()

    def write(self, model: onnx.ModelProto, precision: str, ranges: Sequence[float], *, in_fp16: bool) -> None:
        """Quantizes each layer whose range is not 0, in place. `in_fp16` says that those were converted to FP16."""
        nodes, factor = products(model.graph), _SCALE_FACTORS[precision]
        added: dict[str, list[onnx.NodeProto]] = {}
        shared: dict[tuple[str, int | None, bytes], str] = {}  # layers that share a pair can be fused into one
        for layer, extent in zip(self._layers, ranges, strict=True):
            if not extent:
                continue
            if layer.position not in self._scales:
                self._scales[layer.position] = _scales_of(layer)
            node, scales = nodes[layer.position], self._scales[layer.position]
            is_half = in_fp16 or layer.stored.data_type == TensorProto.FLOAT16
            operands = ((scales.of_input * extent, None), (scales.of_weight, scales.weight_axis))
            for index, (exact, axis) in enumerate(operands):
                scale = _in_fp16(exact * factor) if is_half else np.asarray(exact * factor, np.float32)
                if (pair := (node.input[index], axis, scale.tobytes())) not in shared or axis is not None:
                    shared[pair] = f"{node.output[0]}/{_NAMESPACE}/input{index}"
                    added.setdefault(node.output[0], []).extend(
                        _pair(model.graph, node.input[index], shared[pair], scale, axis, _TYPES[precision])
                    )
                node.input[index] = shared[pair]
        rewritten = onnx.GraphProto(
            node=[each for node in model.graph.node for each in (*added.get("".join(node.output[:1]), ()), node)]
        )
        model.graph.ClearField("node")
        model.graph.node.extend(rewritten.node)


def _scales_of(layer: Layer) -> _Scales:
    kind = layer.node.op_type
    node = helper.make_node(kind, ["input", "weight"], ["output"], "layer")
    node.attribute.extend(layer.node.attribute)
    given, made = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("input", "output"))
    weight = numpy_helper.from_array(layer.weights(), "weight")
    model = helper.make_model(helper.make_graph([node], "layer", [given], [made], [weight]))
    add_infer_metadata(model)  # or the quantizer would write the model to disk to infer its types
    unit = TensorData(lowest=np.array(-1, np.float32), highest=np.array(1, np.float32))
    quantized = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, {"input": unit}),
        nodes_to_quantize=[node.name],
        nodes_to_exclude=[],
        op_types_to_quantize=[kind],
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "AddQDQPairToWeight": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": [kind],
        },
    ).quantize_model()
    pairs = {each.input[0]: each for each in quantized.graph.node if each.op_type == QUANTIZE}
    stored = {tensor.name: tensor for tensor in quantized.graph.initializer}
    of_input, of_weight = (numpy_helper.to_array(stored[pairs[name].input[1]]) for name in ("input", "weight"))
    return _Scales(of_input, of_weight, attribute(pairs["weight"], "axis"))


def _in_fp16(scale: NDArray[Any]) -> NDArray[Any]:
    """Rounds up, so that no scale becomes 0 and none clips more than it should."""
    rounded = np.asarray(np.minimum(scale, np.finfo(np.float16).max / 2), np.float16)
    return np.where(rounded < scale, np.nextafter(rounded, np.float16(np.inf)), rounded)


def _pair(
    graph: onnx.GraphProto, source: str, target: str, scale: NDArray[Any], axis: int | None, kind: int
) -> list[onnx.NodeProto]:
    """Returns the nodes that round `source` into `target`, and adds their constants to the graph."""
    constants, rounded = [f"{target}/scale", f"{target}/zero"], f"{target}/quantized"
    zero = np.zeros(scale.shape, helper.tensor_dtype_to_np_dtype(kind))
    graph.initializer.extend(map(numpy_helper.from_array, (scale, zero), constants))
    return [
        helper.make_node(QUANTIZE, [source, *constants], [rounded], f"{target}/{QUANTIZE}", axis=axis),
        helper.make_node(DEQUANTIZE, [rounded, *constants], [target], f"{target}/{DEQUANTIZE}", axis=axis),
    ]
