"""The overall error of an output, the faults that fail it at any tolerance, and the default tolerance."""

import numpy as np
import pytest
from numpy import inf, nan

from enginefleet.api.spec.build import EngineOptions
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.accuracy.metrics.tolerance import default_tolerance, malformation
from tests.onnx_models import dense, parse

LOWEST = float(np.finfo(np.float32).min)


def measured(actual, expected, dtype=np.float32, **criteria):
    return Criteria(0.01, **criteria).measure(np.array(actual, dtype), np.array(expected, dtype))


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
    found = measured(actual, expected)
    assert found.fault() is None
    assert found.error == pytest.approx(error, abs=1e-6)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ([3, 4.1], [3, 4], "has relative error 0.02 at the test; the limit is 0.01"),
        ([3, 9, LOWEST], [3, 4, LOWEST], "relative error 1 "),
        ([3, nan], [3, 4], "NaN or Inf in 1 of 2 values"),
        ([3, inf], [3, 1e35], "NaN or Inf in 1 of 2 values"),
        ([3, inf], [3, -inf], "NaN or Inf in 1 of 2 values"),
        ([3, 0], [3, -inf], "the original is infinite or masked"),
        ([[3, 4]], [3, 4], "has the shape [1, 2] in place of [2] at the test"),
    ],
    ids=["error", "beside-a-mask", "nan", "overflow", "other-sign", "mask-lost", "shape"],
)
def test_what_fails_and_why(actual, expected, words):
    assert words in measured(actual, expected).fault("the test")


def test_one_wrong_integer_fails_unless_a_near_tie_may_explain_it():
    one_off = ([999] + [1000] * 199, [1000] * 200, np.int64)
    assert "has 999 in place of 1000 at [0]" in measured(*one_off).fault()
    assert measured(*one_off, exempt_share=0.01).fault() is None
    assert "relative error 0.5 " in measured([999, 1000], [1000, 1000], np.int64, exempt_share=0.01).fault()


def test_no_near_tie_explains_a_whole_row_of_wrong_integers():
    expected = np.arange(2000).reshape(200, 10)
    assert "row 7" in measured(expected * (np.arange(200) != 7)[:, None], expected, np.int64, exempt_share=0.01).fault()


def test_the_default_tolerance_follows_the_coarsest_arithmetic():
    quantized = parse("g (int8[1] x) => (float[1] y) { y = DequantizeLinear(x, s) }", s=np.array(1, np.float32))
    half = parse("g (float16[1] x) => (float16[1] y) { y = Add(x, w) }", w=np.ones(1, np.float16))
    cases = [(dense(), "fp32"), (dense(), None), (dense(), "fp16"), (half, "fp32"), (quantized, "fp32")]
    tolerances = [default_tolerance(model, EngineOptions(precision=precision)) for model, precision in cases]
    assert tolerances == [0.001, 0.01, 0.01, 0.01, 0.05]


def test_without_a_reference_only_nan_and_inf_fail():
    assert malformation(np.array([1.0, 2]), None) is None
    assert malformation(np.array([1.0, inf]), None) == "has NaN or Inf in 1 of 2 values"


def test_with_only_rows_a_wrong_row_fails_and_one_token_that_is_far_off_does_not():
    random = np.random.default_rng(0)
    expected, *deviations = random.standard_normal((5, 64, 64, 48), dtype=np.float32)
    deviations = [deviation / 5 for deviation in deviations]
    one_token, one_row = expected + deviations[0], expected + deviations[0]
    one_token[:, 9] += 3 * deviations[2][:, 9]
    one_row[63] = expected[0]
    criteria = Criteria(0.05, deviations=deviations[1:], only_rows=True)
    assert Criteria(0.05, deviations=deviations[1:]).measure(one_token, expected).slice.share > 1
    assert not criteria.measure(one_token, expected).fault()
    assert criteria.measure(one_row, expected).slice.description == "is off throughout [63, :, :]"
    assert criteria.measure(one_row, expected).slice.share > 1
