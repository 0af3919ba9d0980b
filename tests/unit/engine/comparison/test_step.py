"""The difference between two revisions, with their graphs on the CPU. tests/serving has it with engines."""

import json
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from click.testing import CliRunner

from e2e.models import tiny
from enginefleet.api.difference import Difference
from enginefleet.cli.main import main
from enginefleet.engine.comparison.step import compare
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.onnx.quantize.calibrate import calibration_for
from enginefleet.engine.task import DIFFERENCE_FILE, SAMPLES_FILE, Task
from tests.onnx_models import dense, encoder, normal, save, small
from tests.unit.engine.model_repository.repositories import DOUBLE, PIPELINE, ensemble, saved, step
from tests.unit.engine.specs import span, task

TRIPLE = tiny.times(3).SerializeToString()


def revision(model, directory, **parts):
    if not isinstance(model, dict):
        return task(save(model, directory).parent, **parts)
    source = saved(directory, model)
    return Task.on_class("l4", "all", task(source, members=read_repository(source).members(), **parts).revision, source)


@pytest.fixture
def difference(tmp_path):
    """Takes the serving model and the canary's, each a graph or changes to a repository, and the canary's options."""

    def run(old, new, *, serving=None, samples=None, **parts):
        run.directory = directory = Path(mkdtemp(dir=tmp_path))
        canary = revision(new, directory / "new", **parts)
        if samples:
            np.savez(canary.source / SAMPLES_FILE, **samples)
        if canary.revision.quantized_precisions:
            canary = canary.replace(calibration=calibration_for(canary, directory))
        compare(canary.replace(baseline=revision(old, directory / "old", **serving or {})), directory)
        return Difference.model_validate_json((directory / DIFFERENCE_FILE).read_bytes())

    return run


def rows(body, output="float[n, 16] y", **weights):
    return small(f"(float[n, 16] x) => ({output}) {{ {body} }}", **weights)


def retrained(model, by):
    copy = type(model).FromString(model.SerializeToString())
    weights = np.frombuffer(copy.graph.initializer[0].raw_data, np.float32)
    copy.graph.initializer[0].raw_data = (weights + by * normal(weights.size)).tobytes()
    return copy


def test_a_quantized_side_runs_with_the_pairs_of_its_recipe(difference):
    parts = {"engine": {"precision": "int8"}, "validation": {"samplesUri": "s3://b/s.npz", "minCosine": 0.99}}
    found = difference(dense(), dense(), samples={"x": normal(32, 32)}, **parts)
    assert 0.005 < found.relative_error < 0.1
    assert (found.mismatch, found.not_compared) == (None, None)


def test_a_wild_answer_is_shown_beside_the_serving_one(difference):
    sample = {"x": {"shape": [1, 4], "data": [0, 0, -0.35, 0]}}
    found = difference(tiny.times(1), tiny.times(6324 / 0.35), validation={"samples": [sample]})
    assert found.summary == (
        "relative error 18100 in output 'y', on the spec's samples (-6324 in place of -0.35 at [0, 2])"
    )


@pytest.mark.parametrize("model", [dense(), dense(4), encoder()], ids=["dense", "static", "encoder"])
def test_it_is_the_figure_that_compare_prints(difference, model):
    found = difference(model, retrained(model, 0.02))
    files = [str(difference.directory / name / "model.onnx") for name in ("old", "new")]
    printed = json.loads(CliRunner().invoke(main, ["compare", *files, "-o", "json"]).stdout)
    assert found.relative_error == printed["relativeError"] == printed["outputs"][found.output]["relativeError"] > 0.01
    assert (found.real_samples, found.local_error) == (False, None)


def test_wrong_scores_beside_large_boxes_need_the_limit_that_compare_needs(difference):
    def detector(bias):
        body = "s = Sigmoid(x) boxes = Mul(s, pixels) l = Add(x, bias) p = Sigmoid(l) y = Concat<axis = 1>(boxes, p)"
        return rows(body, "float[n, 32] y", pixels=640.0, bias=bias)

    found = difference(detector(0.0), detector(-50.0))
    assert found.relative_error < 0.01
    assert found.is_past(0.1)
    assert "which needs a limit of" in found.summary
    files = [str(difference.directory / name / "model.onnx") for name in ("old", "new")]
    for factor, exit_code in ((0.9, 1), (1.01, 0)):
        limit = f"--max-relative-error={factor * found.local_error}"
        assert CliRunner().invoke(main, ["compare", *files, limit]).exit_code == exit_code


def test_the_same_weights_differ_only_by_their_precision(difference):
    assert difference(dense(), dense()).summary == "relative error 0, on generated inputs"
    assert 1e-4 < difference(dense(), dense(), engine={"precision": "fp16"}).relative_error < 1e-2


def test_a_file_of_samples_replaces_the_generated_inputs(difference):
    old, new = rows("y = Identity(x)"), rows("y = Relu(x)")
    assert difference(old, new).relative_error > 0.5
    found = difference(old, new, validation={"samples_uri": "s3://b/s.npz"}, samples={"x": np.ones((20, 16))})
    assert (found.relative_error, found.real_samples) == (0, True)


def test_only_shapes_that_both_accept_are_sent(difference):
    def up_to(least, most):
        return {"engine": {"profiles": [{"x": span([1, least], [4, most])}]}}

    old, new = (
        small(f"(float[n, t] x) => (float[n, t] y) {{ {body} }}", most=[6])
        for body in ("y = Identity(x)", "y = Slice(x, first, most, second)")
    )
    assert difference(old, new, serving=up_to(1, 12), **up_to(2, 6)).relative_error == 0
    assert "has the shape" in difference(old, new, serving=up_to(1, 12), **up_to(2, 8)).mismatch
    assert "no request fits" in difference(old, new, serving=up_to(1, 3), **up_to(4, 6)).not_compared


@pytest.mark.parametrize(
    ("new", "words"),
    [
        (rows("y = Log(x)"), "output 'y' has NaN or Inf"),
        (rows("nothing = Sub(x, x) y = Reciprocal(nothing)"), "output 'y' has NaN or Inf"),
        (rows("y = Concat<axis = 1>(x, x)", "float[n, 32] y"), "has the shape [1, 32] in place of [1, 16]"),
        (rows("z = Identity(x)", "float[n, 16] z"), "the canary has no output 'y'"),
        (
            rows("large = Mul(x, gain) i = Cast<to = 7>(large) y = Gather(table, i)", gain=1e6, table=[1.0, 2.0]),
            "the canary fails on inputs of shapes",
        ),
    ],
    ids=["NaN", "Inf", "shape", "name", "fails"],
)
def test_what_no_number_can_say_is_past_any_limit(difference, new, words):
    found = difference(rows("y = Identity(x)"), new)
    assert words in found.mismatch
    assert found.relative_error is None
    assert found.is_past(1e300)


def test_the_serving_releases_own_nan_is_not_the_canarys_fault(difference):
    found = difference(rows("minus = Abs(x) less = Neg(minus) y = Log(less)"), rows("y = Identity(x)"))
    assert "the serving release itself gives NaN" in found.not_compared
    assert not found.is_past(0)


def test_a_new_output_and_another_width_are_no_difference_and_another_input_is_not_compared(difference):
    old = rows("y = Identity(x)")
    assert difference(old, rows("y = Identity(x) z = Neg(x)", "float[n, 16] y, float[n, 16] z")).relative_error == 0
    ids = [small(f"({kind}[n] ids) => (float[n, 16] y) {{ y = Gather(w, ids) }}") for kind in ("int64", "int32")]
    assert difference(*ids).relative_error == 0
    found = difference(tiny.times(2), tiny.times(2, input_name="other"))
    assert found.summary == "not compared: no request fits the inputs and shapes of both releases"


def test_of_classes_the_share_that_differs_counts_and_near_ties_do_not(difference):
    def classifier(weights):
        return rows("s = MatMul(x, v) y = ArgMax<axis = 1, keepdims = 0>(s)", "int64[n] y", v=weights)

    weights = np.repeat(normal(16, 20), 2, axis=1) * (1 + 1e-4 * normal(16, 40))
    assert difference(classifier(weights), classifier(weights), engine={"precision": "fp16"}).relative_error == 0
    found = difference(classifier(weights), classifier(np.roll(weights, 2, axis=1)))
    assert found.relative_error == 1
    assert "." not in found.example


def test_a_random_output_is_compared_by_its_distribution(difference):
    def noisy(mean):
        return rows(f"noise = RandomNormalLike<mean = {mean}>(x) y = Add(x, noise)")

    assert difference(noisy(0.0), noisy(0.0)).relative_error == 0
    assert "is random, but" in difference(noisy(0.0), noisy(5.0)).mismatch


def test_a_graph_that_the_cpu_cannot_run_is_not_compared(difference):
    found = difference(tiny.times(2), tiny.unknown_operator())
    assert "Frobnicate" in found.not_compared
    assert found.relative_error is None


def test_long_and_odd_names_stay_one_short_line():
    found = Difference(mismatch="a\n\x1b[31m" + "b" * 5000)
    assert found.mismatch.startswith("a [31mbb")
    assert len(found.mismatch) == 400


@pytest.mark.parametrize("models", [None, {"net": {"backend": "onnxruntime"}}], ids=["engine", "no engine"])
def test_a_repository_names_the_model_that_differs(difference, models):
    found = difference({}, {"net/1/model.onnx": TRIPLE}, models=models)
    assert (found.relative_error, found.output, found.not_compared) == (0.5, "net/y", None)


def test_a_new_highest_version_is_compared_with_the_one_that_it_replaces(difference):
    assert difference({}, {"net/2/model.onnx": TRIPLE}).relative_error == 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"before/1/model.py": "changed = True"},
        {"before/1/vocabulary.txt": "new"},
        {"all/config.pbtxt": ensemble(step("net", "x", "y"))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_that_agents_cannot_run_never_reads_as_no_difference(difference, change):
    alone, beside = difference({}, change), difference({}, change | {"net/1/model.onnx": TRIPLE})
    assert alone.summary == f"not compared: {next(iter(change))} changed, and agents run only the ONNX models"
    assert (beside.relative_error, beside.not_compared) == (0.5, alone.not_compared)


def test_what_shapes_no_answer_is_no_change_of_a_repository(difference):
    config = f"{PIPELINE['before/config.pbtxt']}\r\n# two\r\ninstance_group {{ count: 2 kind: KIND_CPU }}"
    found = difference({}, {"before/config.pbtxt": config, "README.md": "Hello", "other/1/model.onnx": DOUBLE})
    assert found.summary == "relative error 0"
