import numpy as np
import pytest
from numpy import inf, nan

from enginefleet.api.build import EngineOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.accuracy import default_tolerance, judge
from tests.onnx_models import dense, parse

LOWEST = float(np.finfo(np.float32).min)


def judged(actual, expected, dtype=np.float32):
    reference = None if expected is None else {"y": np.array(expected, dtype)}
    return judge({"y": np.array(actual, dtype)}, reference, 0.01, "the test")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.04], [3, 4], 0.008),
        ([3e-6, 4.04e-6], [3e-6, 4e-6], 0.008),
        ([0, 0.001], [0, 0], 0.001),
        ([], [], 0),
        ([3, 4.04, -inf, inf], [3, 4, -inf, inf], 0.008),
        ([3, 4.04, -65504, -inf], [3, 4, LOWEST, LOWEST], 0.008),
    ],
    ids=["plain", "small", "zeros", "empty", "same-infinity", "masked-in-fp16"],
)
def test_what_passes_and_with_which_error(actual, expected, error):
    assert judged(actual, expected) == pytest.approx(error, abs=1e-6)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ([3, 4.1], [3, 4], "output 'y' has relative error 0.02 at the test; the limit is 0.01"),
        ([3, 9, LOWEST], [3, 4, LOWEST], "relative error 1 "),
        ([3, nan], [3, 4], "NaN or Inf in 1 of 2 values"),
        ([3, inf], [3, 1e35], "NaN or Inf in 1 of 2 values"),
        ([3, inf], [3, -inf], "NaN or Inf in 1 of 2 values"),
        ([3, inf], None, "NaN or Inf in 1 of 2 values"),
        ([3, 0], [3, -inf], "the original is infinite or masked"),
        ([[3, 4]], [3, 4], "has shape [1, 2] at the test, not [2]"),
    ],
    ids=["error", "beside-a-mask", "nan", "overflow", "other-sign", "no-reference", "mask-lost", "shape"],
)
def test_what_fails_and_why(actual, expected, words):
    with pytest.raises(Failure) as raised:
        judged(actual, expected)
    assert raised.value.reason is Reason.ACCURACY_LOSS
    assert words in raised.value.message


def test_whole_numbers_are_right_or_wrong():
    assert judged([999] + [1000] * 199, [1000] * 200, np.int64) == 0.005
    with pytest.raises(Failure, match=r"relative error 0\.5 "):
        judged([999, 1000], [1000, 1000], np.int64)


def test_nan_from_the_original_blames_the_inputs():
    with pytest.raises(Failure) as raised:
        judged([nan], [nan])
    assert raised.value.reason is Reason.INVALID_SAMPLES


def test_a_small_output_is_not_hidden_by_a_large_one():
    expected = {"boxes": np.array([1000.0]), "score": np.array([0.5])}
    with pytest.raises(Failure, match="output 'score'"):
        judge(expected | {"score": np.array([0.4])}, expected, 0.01, "the test")


def test_the_default_tolerance_follows_the_coarsest_arithmetic():
    quantized = parse("g (int8[1] x) => (float[1] y) { y = DequantizeLinear(x, s) }", s=np.array(1, np.float32))
    half = parse("g (float16[1] x) => (float16[1] y) { y = Add(x, w) }", w=np.ones(1, np.float16))
    cases = [(dense(), "fp32"), (dense(), None), (dense(), "fp16"), (half, "fp32"), (quantized, "fp32")]
    tolerances = [default_tolerance(model, EngineOptions(precision=precision)) for model, precision in cases]
    assert tolerances == [0.001, 0.01, 0.01, 0.01, 0.05]


def test_without_a_reference_finite_outputs_pass_unmeasured():
    assert judged([1, 2], None) is None
