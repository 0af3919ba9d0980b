"""`classOverrides`: which classes they touch, and that every class takes the model's shapes."""

from pathlib import Path

import pytest

from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.accelerators import ClassSelector, gpu_class_name
from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import FieldFailure
from enginefleet.engine.onnx.dry_run import dry_run
from enginefleet.engine.task import Task
from enginefleet.formats import FORMATS
from tests.onnx_models import normal, parse, save
from tests.unit.engine.specs import span, task

T4, L4 = "t4-sm75", "l4-sm89"
SHORT, LONG = {"x": span([1, 1, 8], [4, 16, 8])}, {"x": span([1, 1, 8], [8, 64, 8])}


def per_token():
    return parse("g (float[n, t, 8] x) => (float[n, t, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))


def revision(*overrides, **parts):
    return task(Path(), overrides=list(overrides), **parts).revision


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ({}, True),
        ({"products": ["RTX 4090"]}, True),
        ({"products": ["NVIDIA GeForce RTX 4090"]}, True),
        ({"products": ["409"]}, False),
        ({"classes": ["rtx-4090-sm89-aarch64"]}, True),
        ({"classes": ["rtx-4090-sm89"]}, False),
        ({"minComputeCapability": "8.9", "maxComputeCapability": "8.9"}, True),
        ({"products": ["4090"], "minComputeCapability": "10.0"}, False),
    ],
)
def test_a_selector_matches_the_gpu_classes_that_it_names(selector, matches):
    assert ClassSelector(**selector).matches(gpu_class_name("NVIDIA GeForce RTX 4090", 89, "aarch64")) is matches


def test_an_override_changes_the_engines_of_its_own_classes_alone():
    plain, old_gpus = revision(engine={"precision": "fp16"}), {"maxComputeCapability": "7.5"}
    changed = revision(
        {"selector": old_gpus, "precision": "fp32"}, {"selector": {}, "instanceCount": 2}, engine=plain.engine
    )
    assert [changed.engine_key("n", name) == plain.engine_key("n", name) for name in (T4, L4, "")] == [
        False,
        True,
        True,
    ]
    assert changed.engine_key("n", T4) == revision(engine={"precision": "fp32"}).engine_key("n", T4)
    assert [changed.for_class(name).triton.instance_count for name in (T4, L4)] == [1, 2]


def test_a_task_knows_the_published_profiles_only_where_its_own_differ():
    changed = revision({"selector": {"classes": [T4]}, "profiles": [LONG]}, engine={"profiles": [SHORT]})
    own, other = (Task.on_class(name, "m", changed, Path()) for name in (T4, L4))
    assert own.revision.engine.profiles == [LONG]
    assert own.published.profiles == [SHORT]
    assert other.published is None


def test_a_class_that_takes_more_publishes_the_models_shapes(verify_model):
    verified = verify_model(per_token(), profiles=[LONG], published=EngineOptions(profiles=[SHORT]))
    assert verified.interface.accepted_shapes == [SHORT]
    assert verified.interface.max_batch_size == 4
    assert "max_batch_size: 8" in "".join(verified.repository.texts.values())


def test_a_class_with_a_larger_batch_is_timed_at_the_published_shape(verify_model):
    published, own = ({"x": span([1, 1, 8], [rows, 16, 8], [rows // 2, 4, 8])} for rows in (4, 32))
    options = {"published": EngineOptions(profiles=[published]), "triton": {"instanceCount": 2}}
    speed = verify_model(per_token(), profiles=[own], **options).measurements.speed
    assert speed.shape == "x 2x4x8"
    assert speed.curve[-1].in_flight == 64


def test_a_class_that_takes_less_than_was_derived_fails_verification(verify_model):
    with pytest.raises(FieldFailure, match=r"it takes \[1, 1, 8\] to \[4, 16, 8\]"):
        verify_model(per_token(), profiles=[SHORT], published=EngineOptions())


@pytest.mark.parametrize("published", [[LONG], []], ids=["written", "derived"])
def test_a_narrow_override_is_refused_without_a_gpu(tmp_path, published):
    overrides = [{"selector": {}, "profiles": [LONG, SHORT]}, {"selector": {}, "profiles": [SHORT]}]
    spec = ModelSpec(
        storage_uri="pvc://a/m.onnx", build={"profiles": published}, class_overrides=overrides[not published :]
    )
    source = save(per_token(), tmp_path / "source")
    with pytest.raises(FieldFailure, match="must accept the model's shapes") as raised:  # noqa: PT012
        FORMATS["onnx"].check_spec(spec, FORMATS["onnx"].describe_local(source, None))
        assert not published, "the operator needs no graph for this"
        dry_run(source, spec, tmp_path)
    assert raised.value.field == f"spec.classOverrides[{len(published)}].profiles"
