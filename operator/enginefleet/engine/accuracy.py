"""Judge an engine's outputs against the original graph's."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.build import EngineOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.samples import Arrays

# TF32, which TensorRT uses unless told not to, rounds as coarsely as FP16 does.
_STRICT_FP32, _TEN_BIT_MANTISSA, _COARSER = 1e-3, 1e-2, 5e-2
# A masked logit is "minus infinity", spelled with the lowest number of whichever type computed it.
_MASKED, MASKED_IN_FP16 = np.float64(-1e30), np.float64(-6e4)
_SMALLEST_FP16, _SMALLEST_NORMAL_FP16 = 2.0**-24, 2.0**-14
_REFERENCE_SIGMOID_ERROR = 2.0**-22  # ONNX Runtime approximates it, with an absolute error


def default_tolerance(model: onnx.ModelProto, options: EngineOptions) -> float:
    weight_types = {tensor.data_type for tensor in model.graph.initializer}
    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
    if quantized or onnx.TensorProto.BFLOAT16 in weight_types:
        return _COARSER
    if options.precision == "fp32" and onnx.TensorProto.FLOAT16 not in weight_types:
        return _STRICT_FP32
    return _TEN_BIT_MANTISSA


def computes_in_fp16(model: onnx.ModelProto, options: EngineOptions) -> bool:
    return options.precision == "fp16" or any(t.data_type == onnx.TensorProto.FLOAT16 for t in model.graph.initializer)


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Relative L2 error; for integers and booleans, which have no "nearly", the share that differs."""
    if expected.dtype.kind in "biu":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    # One masked logit in the norm would drown every other error.
    finite = np.isfinite(expected) & (expected > _MASKED)
    reference = expected[finite].astype(np.float64)
    difference = np.linalg.norm(actual[finite].astype(np.float64) - reference)
    return float(difference / (np.linalg.norm(reference) or 1.0))


def is_tiny(expected: NDArray[Any]) -> bool:
    return expected.dtype.kind == "f" and bool(np.abs(expected).max(initial=0) < _SMALLEST_NORMAL_FP16)


def nearest_resolvable(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: float, *, is_probability: bool, in_fp16: bool
) -> NDArray[Any]:
    """`expected`, moved towards `actual` by what no arithmetic of this precision could have told apart."""
    slack = np.zeros(expected.shape)
    if in_fp16:  # only for values that did pass through it; a GPU may flush the smallest probabilities to zero
        with np.errstate(over="ignore"):
            slack += _SMALLEST_FP16 * (actual.astype(np.float16) == actual)
        slack += _SMALLEST_NORMAL_FP16 * ((actual == 0) & is_probability)
    if is_probability:  # the reference's own error, and what a small error in the logit does
        slack += _REFERENCE_SIGMOID_ERROR
        slack += expected * np.abs(np.log(expected, where=expected > 0, out=np.zeros_like(expected))) * tolerance / 2
    return np.asarray(np.clip(actual, expected - slack, expected + slack))


def judge(actual: Arrays, expected: Arrays | None, tolerance: float, where: str) -> float | None:
    """The largest error among the outputs, or None without a reference. Raises unless all of them pass."""
    if expected is None:
        for name, values in actual.items():
            _refuse_non_finite(name, ~np.isfinite(values), where)
        return None
    return max(judge_output(name, actual[name], expected[name], tolerance, where) for name in actual)


def judge_output(name: str, actual: NDArray[Any], expected: NDArray[Any], tolerance: float, where: str) -> float:
    if np.isnan(expected).any():
        raise Failure(Reason.INVALID_SAMPLES, f"the original graph itself gives NaN in {name!r} at {where}")
    if actual.shape != expected.shape:
        message = f"output {name!r} has shape {list(actual.shape)} at {where}, not {list(expected.shape)}"
        raise Failure(Reason.ACCURACY_LOSS, message)
    masked = expected <= _MASKED
    alike = (actual == expected) | (masked & (actual <= MASKED_IN_FP16))
    _refuse_non_finite(name, ~np.isfinite(actual) & ~alike, where)
    if lost := np.sum((masked | np.isinf(expected)) & ~alike):
        message = f"output {name!r} has {lost} ordinary values at {where} where the original is infinite or masked"
        raise Failure(Reason.ACCURACY_LOSS, message)
    error = relative_error(actual, expected)
    if error > tolerance:
        message = f"output {name!r} has relative error {error:.3g} at {where}; the limit is {tolerance:g}"
        raise Failure(Reason.ACCURACY_LOSS, message)
    return error


def _refuse_non_finite(name: str, wrong: NDArray[np.bool_], where: str) -> None:
    if wrong.any():
        message = f"output {name!r} has NaN or Inf in {wrong.sum()} of {wrong.size} values at {where}"
        raise Failure(Reason.ACCURACY_LOSS, message)
