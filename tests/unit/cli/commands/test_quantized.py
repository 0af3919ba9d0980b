"""`prepare`, `validate --model` and `compare` with the precisions int8, fp8 and auto."""

import json

import numpy as np
import onnx
import pytest

from enginefleet.engine.task import SAMPLES_FILE
from tests.onnx_models import save, small
from tests.unit.cli.commands.test_prepare import manifest, run
from tests.unit.engine.onnx.quantize.graphs import URI, noise, perceptron, with_samples


@pytest.fixture
def source(tmp_path):
    return with_samples(perceptron(), tmp_path)


def prepare(source, precision, *flags, spec=None, **limits):
    text = manifest(build={"precision": precision}, validation=URI | limits, **spec or {})
    samples = source.with_name(SAMPLES_FILE)
    return run("prepare", source, "-f", "-", "--samples", samples, "--out", source.parent / "out", *flags, text=text)


def stored_types(source) -> set[str]:
    model = onnx.load(source.parent / "out/model.onnx")
    return {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in model.graph.initializer}


def test_prepare_writes_the_quantized_graph_and_says_what_it_loses(source):
    done = prepare(source, "fp8", minCosine=0.99)
    assert done.exit_code == 0
    assert "FP8 passes in 4 of 4 layers. On the held-out rows, it has relative error 0.0" in done.stdout
    assert "FLOAT8E4M3FN" in stored_types(source)
    assert sorted(path.name for path in (source.parent / "out").iterdir()) == ["model.onnx"]


@pytest.mark.parametrize(
    ("limit", "passing", "written"), [(0.03, ["fp16", "int8"], "int8"), (0.005, ["fp16"], "fp16"), (1e-5, [], None)]
)
def test_auto_reports_every_precision_and_writes_one_that_passes(source, limit, passing, written):
    answer = json.loads(prepare(source, "auto", "-ojson", maxRelativeError=limit).stdout)
    assert answer["valid"]
    assert [name for name, recipe in answer["recipes"].items() if "problem" not in recipe] == passing
    assert len({recipe["loss"]["relativeError"] for recipe in answer["recipes"].values()}) == 3
    assert answer["precision"] == written
    assert ("INT8" in stored_types(source), "FLOAT16" in stored_types(source)) == (written == "int8", bool(written))


def test_a_precision_that_an_override_names_must_pass(source):
    overrides = {"classOverrides": [{"selector": {"products": ["L4"]}, "precision": "fp8"}]}
    done = prepare(source, "fp16", spec=overrides)
    assert done.exit_code == 1
    assert done.stdout.startswith("spec.validation: FP8 loses too much")


def test_prepare_asks_for_the_samples_and_for_enough_of_them(source, tmp_path):
    text = manifest(build={"precision": "auto"}, validation=URI)
    assert "give that file with --samples" in run("prepare", source, "-f", "-", "--out", tmp_path, text=text).stderr
    assert "--samples is for a manifest" in prepare(source, "fp16").stderr
    np.savez(source.with_name(SAMPLES_FILE), x=noise(4, 32))
    assert "the samples have 4 different rows" in prepare(source, "auto").stdout


def test_validate_refuses_what_no_calibration_could_do(source, tmp_path):
    def validate(model, precision, validation=URI):
        return run(
            "validate", "-", "--model", model, text=manifest(build={"precision": precision}, validation=validation)
        )

    plain = save(small("(float[n, 16] x) => (float[n, 16] y) { y = Relu(x) }"), tmp_path / "plain")
    assert "nothing to quantize" in validate(plain, "int8").stdout
    assert validate(plain, "auto").exit_code == validate(source, "int8").exit_code == 0
    one = {"samples": [{"x": {"shape": [1, 32], "data": [1] * 32}}]}
    assert "the samples have 1 different row," in validate(source, "auto", one).stdout


@pytest.mark.parametrize(
    ("precision", "limits", "fault"),
    [
        ("int8", {"minCosine": 0.99}, None),
        ("int8", {}, "the default limit is 0.01"),
        (None, {}, None),
        (None, {"minCosine": 0.99999}, "minCosine is 0.99999"),
    ],
)
def test_compare_applies_the_manifests_limits(source, precision, limits, fault):
    prepare(source, "int8", minCosine=0.99)
    files = [source, source.parent / "out/model.onnx", "--samples", source.with_name(SAMPLES_FILE)]
    text = manifest(build={"precision": precision}, validation=URI | limits)
    answer = json.loads(run("compare", *files, "-f", "-", "-ojson", text=text).stdout)
    assert answer["valid"] == answer["outputs"]["logits"]["passed"] == (not fault)
    assert all(fault in problem["message"] for problem in answer["problems"])
    assert ("cosine" in answer) == bool(precision or limits)
