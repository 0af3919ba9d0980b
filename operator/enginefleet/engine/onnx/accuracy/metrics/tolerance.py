"""The default tolerance, the relative L2 error, and the faults that fail an output at any tolerance.

The tolerance is the largest relative L2 error that passes. Its default follows the coarsest arithmetic in the engine.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.spec.build import QUANTIZED, EngineOptions
from enginefleet.engine.onnx.graph.upcast import has_type

# TF32, which TensorRT uses unless told not to, rounds as coarsely as FP16 does.
_STRICT_FP32, ORDINARY_TOLERANCE, _BF16_OR_QUANTIZED = 1e-3, 1e-2, 5e-2
# A masked logit stands for minus infinity, but holds the lowest number of the type that computed it.
_MASKED, MASKED_IN_FP16 = np.float64(-1e30), np.float64(-6e4)
_SMALLEST_FP16, SMALLEST_NORMAL_FP16 = 2.0**-24, 2.0**-14
_REFERENCE_SIGMOID_ERROR = 2.0**-22  # ONNX Runtime approximates it, with an absolute error


def default_tolerance(model: onnx.ModelProto, options: EngineOptions) -> float:
    weight_types = {tensor.data_type for tensor in model.graph.initializer}
    quantized = any(node.op_type in ("DequantizeLinear", "DynamicQuantizeLinear") for node in model.graph.node)
    if quantized or options.precision in QUANTIZED or has_type(model, onnx.TensorProto.BFLOAT16):
        return _BF16_OR_QUANTIZED
    if options.precision == "fp32" and onnx.TensorProto.FLOAT16 not in weight_types:
        return _STRICT_FP32
    return ORDINARY_TOLERANCE


def computes_in_fp16(model: onnx.ModelProto, options: EngineOptions) -> bool:
    return options.converts_to_fp16 or any(t.data_type == onnx.TensorProto.FLOAT16 for t in model.graph.initializer)


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Returns the relative L2 error, or for integers and booleans the share of values that differ."""
    if expected.dtype.kind in "biu":
        return float(np.mean(actual != expected)) if expected.size else 0.0
    # One masked logit in the norm would drown every other error.
    finite = np.isfinite(expected) & (expected > _MASKED)
    reference = expected[finite].astype(np.float64)
    difference = np.linalg.norm(actual[finite].astype(np.float64) - reference)
    return float(difference / (np.linalg.norm(reference) or 1.0))


def is_tiny(expected: NDArray[Any]) -> bool:
    """Whether every value is below FP16's normal range, where a GPU may flush it to zero."""
    return expected.dtype.kind == "f" and bool(np.abs(expected).max(initial=0) < SMALLEST_NORMAL_FP16)


def nearest_resolvable(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: float, *, is_probability: bool, in_fp16: bool
) -> NDArray[Any]:
    """Returns `expected`, moved towards `actual` by as much as arithmetic of this precision cannot resolve."""
    slack = np.zeros(expected.shape)
    if in_fp16:  # only values that FP16 holds exactly; a GPU may flush the smallest probabilities to zero
        with np.errstate(over="ignore"):
            slack += _SMALLEST_FP16 * (actual.astype(np.float16) == actual)
        slack += SMALLEST_NORMAL_FP16 * ((actual == 0) & is_probability)
    if is_probability:  # the reference's own error, and what a small error in the logit does
        slack += _REFERENCE_SIGMOID_ERROR
        slack += expected * np.abs(np.log(expected, where=expected > 0, out=np.zeros_like(expected))) * tolerance / 2
    return np.asarray(np.clip(actual, expected - slack, expected + slack))


def masked_as_nan(expected: NDArray[Any]) -> NDArray[Any]:
    """Returns `expected` with NaN in place of masked logits and infinities."""
    return np.where(np.isfinite(expected) & (expected > _MASKED), expected, np.float32(np.nan))


def malformation(actual: NDArray[Any], expected: NDArray[Any] | None) -> str | None:
    """Returns what is wrong at any tolerance, worded to follow "output 'y'": the shape, NaN, Inf or a lost mask."""
    if expected is None:
        return _non_finite(~np.isfinite(actual))
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)} in place of {list(expected.shape)}"
    masked = expected <= _MASKED
    alike = (actual == expected) | (masked & (actual <= MASKED_IN_FP16))
    if fault := _non_finite(~np.isfinite(actual) & ~alike):
        return fault
    lost = np.sum((masked | np.isinf(expected)) & ~alike)
    return f"has {lost} ordinary values where the original is infinite or masked" if lost else None


def _non_finite(wrong: NDArray[np.bool_]) -> str | None:
    return f"has NaN or Inf in {wrong.sum()} of {wrong.size} values" if wrong.any() else None
