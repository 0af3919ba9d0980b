"""When Triton may treat the first axis as a batch, and use dynamic batching."""

import pytest

from enginefleet.api.spec.build import Validation
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.triton.batching import dynamic_batches_fit, largest_batch
from tests.onnx_models import parse, save
from tests.unit.engine.specs import span, tensor

X, Z = tensor("x", -1, 4), tensor("z", -1, 4)
UP_TO_8 = span([1, 4], [8, 4])


@pytest.mark.parametrize(
    ("tensors", "profiles", "expected"),
    [
        ([X, tensor("y", -1)], [{"x": UP_TO_8}], 8),
        ([X], [{"x": UP_TO_8}, {"x": span([9, 4], [32, 4])}], 32),
        ([X, tensor("y", 4)], [{"x": UP_TO_8}], 0),
        ([X, tensor("z", 1)], [{"x": UP_TO_8, "z": span([1], [1])}], 0),
        ([X, Z], [{"x": UP_TO_8, "z": span([1, 4], [9, 4])}], 0),
        ([X, Z], [{"x": UP_TO_8, "z": span([1, 4], [8, 4], [2, 4])}], 0),
        ([X], [{"x": span([0, 4], [8, 4])}], 0),
    ],
    ids=["plain", "two-profiles", "static-output", "static-input", "other-max", "other-opt", "may-be-empty"],
)
def test_largest_batch_needs_a_shared_dynamic_first_axis(tensors, profiles, expected):
    assert largest_batch(tensors, profiles) == expected


@pytest.mark.parametrize(
    ("ranges", "fit"),
    [
        ([([1, 1], [32, 64])], True),
        ([([1, 1], [8, 64]), ([9, 1], [32, 64])], True),
        ([([1, 1], [32, 64]), ([1, 65], [32, 512])], True),
        ([([1, 1], [4, 16]), ([1, 1], [32, 64])], True),
        ([([1, 1], [32, 64]), ([1, 1], [4, 512])], False),
        ([([1, 1], [1, 64]), ([32, 1], [32, 64])], False),
    ],
    ids=["one", "by-batch", "by-length", "nested", "many-short-or-few-long", "gap"],
)
def test_dynamic_batching_needs_a_profile_for_every_batch_it_could_form(ranges, fit):
    assert dynamic_batches_fit([{"x": span(*limits)} for limits in ranges], 32) is fit


@pytest.mark.parametrize("samples", [[], [{"x": {"shape": [1, 4], "data": [1, 2, 3, 4]}}]], ids=["seeded", "one-row"])
@pytest.mark.parametrize(
    ("body", "apart"),
    [
        ("y = Softmax<axis = 1>(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("mean = ReduceMean<axes = [0]>(x) y = Sub(x, mean)", False),
        ("y = Concat<axis = 0>(x, x)", False),
        ("axis = Constant<value_int = 0>() y = CumSum(x, axis)", False),
        ("axis = Constant<value_int = 0>() y = CumSum<reverse = 1>(x, axis)", False),
        (
            "a = Constant<value_ints = [-1]>() b = Constant<value_ints = [-99]>() c = Constant<value_ints = [0]>()"
            " y = Slice(x, a, b, c, a)",
            False,
        ),
    ],
    ids=["rows", "softmax", "mean", "longer", "forward", "backward", "reversed"],
)
def test_an_axis_whose_rows_mix_is_not_a_batch_axis(tmp_path, body, apart, samples):
    model = parse(f"g (float[n, 4] x) => (float[m, 4] y) {{ {body} }}")
    path = save(model, tmp_path)
    sampler = Sampler(model, check_onnx_file(path), Validation(samples=samples).samples)
    assert OnnxRuntimeSession(path).treats_rows_apart(sampler, {"x": UP_TO_8}) is apart
