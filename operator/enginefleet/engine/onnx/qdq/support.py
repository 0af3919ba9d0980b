"""Refuses the graphs that no recipe can quantize. It runs nothing, so `enginefleet validate` can use it."""

import onnx

from enginefleet.api.calibration import MAX_LAYERS
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.output_traits import traits_of
from enginefleet.engine.onnx.graph.nodes import all_nodes
from enginefleet.engine.onnx.graph.quantization import DEQUANTIZE
from enginefleet.engine.onnx.qdq.layers import find_layers


def check_quantizable(model: onnx.ModelProto) -> None:
    """Takes a normalized model."""
    if why := _why_not(model):
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, why)


def _why_not(model: onnx.ModelProto) -> str | None:
    if any(node.op_type == DEQUANTIZE for node in all_nodes(model)):
        return "the graph is quantized already: leave build.precision out to build it as it is, or use its float export"
    if random := [name for name, traits in traits_of(model.graph).outputs.items() if traits.random is not None]:
        return f"output {random[0]!r} is random, so the loss from quantizing cannot be measured"
    if not (layers := find_layers(model)):
        return "the graph has nothing to quantize: no Conv, Gemm or MatMul has FP32 or FP16 weights as its second input"
    if len(layers) > MAX_LAYERS:
        return f"the graph has {len(layers)} layers with weights, and at most {MAX_LAYERS} can be calibrated"
    return None
