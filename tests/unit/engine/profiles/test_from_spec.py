"""Resolving a spec's profiles and samples against a model's inputs."""

import json

import pytest

from enginefleet.api.spec.build import EngineOptions, Validation
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.profiles.from_spec import CORNERS, check_batch_limit, profile_advice, profiles_from_spec
from tests.onnx_models import dense, encoder, save, segmenter
from tests.unit.engine.specs import span, tensor

IMAGE = [tensor("image", -1, 3, 224, 224)]
TEXT = [tensor("ids", -1, -1), tensor("mask", -1, -1), tensor("scale", 1)]


def refusal(inputs, **options) -> FieldFailure:
    with pytest.raises(FieldFailure) as raised:
        check_batch_limit(profiles_from_spec(inputs, EngineOptions(**options)), options.get("max_batch_size"))
    return raised.value


def test_a_static_model_needs_nothing():
    assert profiles_from_spec([tensor("x", 2, 3)], EngineOptions()) == [{"x": span([2, 3], [2, 3])}]


def test_a_name_overrides_the_wildcard_which_leaves_static_inputs_alone():
    short, long = span([1, 1], [8, 16]), span([1, 1], [8, 64])
    assert profiles_from_spec(TEXT, EngineOptions(profiles=[{"*": short, "mask": long}, {"*": long}])) == [
        {"ids": short, "mask": long, "scale": span([1], [1])},
        {"ids": long, "mask": long, "scale": span([1], [1])},
    ]


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"imgae": span([1, 3, 224, 224], [1, 3, 224, 224])}, "names 'imgae' (did you mean 'image'?)"),
        ({"image": span([3, 224, 224], [3, 224, 224])}, "gives it 3 dimensions"),
        ({"*": span([1, 3, 224, 224], [8, 3, 224, 512])}, "sets its fixed dimension 3 to 512"),
        ({"*": span([1, 1, 224, 224], [8, 3, 224, 224])}, "sets its fixed dimension 1 to 1"),
    ],
)
def test_a_faulty_profile_is_named_by_its_index(profile, words):
    failure = refusal(IMAGE, profiles=[{"*": span([1, 3, 224, 224], [1, 3, 224, 224])}, profile])
    assert failure.reason == Reason.INVALID_PROFILE
    assert failure.field == "spec.build.profiles[1]"
    assert words in failure.message


def test_max_batch_size_cannot_batch_a_static_model():
    failure = refusal([tensor("x", 1, 3)], max_batch_size=8)
    assert failure.field == "spec.build.maxBatchSize"
    assert "Set maxBatchSize to 1" in failure.message


@pytest.mark.parametrize(
    ("model", "limit"), [(dense, None), (encoder, None), (encoder, 1), (encoder, 32), (segmenter, None)]
)
def test_the_suggested_profile_works_when_pasted_in(tmp_path, model, limit):
    path = save(model(), tmp_path)
    inputs = check_onnx_file(path)
    suggested = json.loads(
        profile_advice(inputs, EngineOptions(max_batch_size=limit)).partition("fits the inputs: ")[2]
    )

    profiles = profiles_from_spec(inputs, EngineOptions(profiles=suggested, max_batch_size=limit))

    sampler = Sampler(read_graph(path), inputs, [])
    corners = [{name: getattr(shapes, corner) for name, shapes in profiles[0].items()} for corner in CORNERS]
    answers = [OnnxRuntimeSession(path).run(sampler.generated_at(shapes)) for shapes in corners]
    assert [len(next(iter(answer.values()))) for answer in (answers[0], answers[-1])] == [1, limit or 8]


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ({"y": {"shape": [1, 1], "data": [1]}}, "gives y, but the model's inputs are x"),
        ({"x": {"shape": [2], "data": [1, 2]}}, "the shape [2], but the model has [-1, 2]"),
        ({"x": {"shape": [1, 2], "data": [1, 2, 3]}}, "3 values for the shape [1, 2]"),
        ({"x": {"shape": [1, 2], "data": [1, 0.5]}}, "the value 0.5, which its type UINT8 cannot hold"),
        ({"x": {"shape": [1, 2], "data": [1, 256]}}, "the value 256"),
    ],
)
def test_a_faulty_sample_is_named_by_its_index(sample, words):
    validation = Validation(samples=[{"x": {"shape": [1, 2], "data": [0, 255]}}, sample])
    with pytest.raises(FieldFailure) as raised:
        check_samples([tensor("x", -1, 2, datatype="UINT8")], validation)
    assert raised.value.reason == Reason.INVALID_SAMPLES
    assert raised.value.field == "spec.validation.samples[1]"
    assert words in raised.value.message
