"""`enginefleet build` in the simulated builder image: NVIDIA's compiler and the real Triton, with no cluster."""

import numpy as np
import pytest
from click.testing import CliRunner

from e2e.harness.builder_cli import build
from e2e.models import tiny
from e2e.simulation import gpus, plan
from enginefleet.cli.main import main
from tests.onnx_models import dense, normal, parse, save, unknown_operator
from tests.unit.engine.onnx.accuracy.test_quantization_error import deep, quantized


def test_a_model_alone_becomes_a_triton_repository(tmp_path):
    model = save(dense(), tmp_path / "it's mine", external="data/weights")
    for path in model.parent.rglob("*"):
        path.chmod(0o700)

    done = build(tmp_path / "job", model)

    assert done.status == 0, done.stdout + done.stderr
    assert "(derived)" in done.stdout
    assert "Output y: Relative L2 error" in done.stdout
    assert "dynamic_batching" in (done.out / "model/config.pbtxt").read_text()
    assert plan.read(done.out / "model/1/model.plan").header.sm == 89
    assert "Answered at the max shapes" in (done.out / "build.log").read_text()


def test_a_manifest_with_samples_and_a_scalar_input(tmp_path):
    text = "g (float[n, 8] x, float speed) => (float[n, 8] y) { h = MatMul(x, w) y = Mul(h, speed) }"
    (job := tmp_path / "job").mkdir()
    np.savez(job / "real.npz", x=normal(5, 8), speed=1.25)
    spec = {"build": {"precision": "fp16", "maxBatchSize": 4}, "validation": {"samplesUri": "hf://a/b/real.npz"}}

    done = build(job, save(parse(text, w=normal(8, 8)), tmp_path / "m"), "-ojson", "--samples=/job/real.npz", spec=spec)

    assert done.status == 0
    assert done.json["problems"] == []
    assert done.json["dynamicBatching"] is False
    assert done.json["profiles"][0]["speed"]["max"] == [1]
    assert 0 < done.json["measurements"]["relativeError"] < 0.01
    assert plan.read(done.out / "mine/1/model.plan").header.fp16
    assert "Answered at sample 0, from row 4" in (done.out / "build.log").read_text()


def test_an_engine_that_answers_wrongly_is_not_written(tmp_path):
    faulty = gpus.l4().but(inference_error=0.05)

    done = build(tmp_path / "job", save(dense(), tmp_path / "m"), "--output=json", cards=[faulty])

    (problem,) = done.json["problems"]
    assert done.status == 1
    assert problem["reason"] == "AccuracyLoss"
    assert "look to TensorRT or this GPU" in problem["message"]
    assert [path.name for path in done.out.iterdir()] == ["build.log"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "cards", "words"), [(unknown_operator(), None, "Frobnicate"), (dense(), [], "CUDA")], ids=["op", "no-gpu"]
)
def test_other_failures_have_a_reason_and_a_remedy(tmp_path, model, cards, words):
    done = build(tmp_path / "job", save(model, tmp_path / "m"), cards=cards)
    assert done.status == 1
    assert words in done.stdout
    assert "(Unknown)" not in done.stdout
    assert "Remedy: " in done.stderr


def test_outside_the_image_it_says_where_to_run(tmp_path):
    result = CliRunner().invoke(main, ["build", str(save(dense(), tmp_path)), "--out", str(tmp_path / "out")])
    assert result.exit_code == 1
    assert "run it in the builder image" in result.output


@pytest.mark.long
def test_a_quantized_engine_is_judged_against_the_float_graph(tmp_path):
    done = build(tmp_path / "job", quantized(deep(tmp_path)), "--output=json")

    assert done.status == 0
    assert done.json["problems"] == []
    assert done.json["measurements"]["comparedWith"].startswith("The float graph")
    assert 0.05 < done.json["measurements"]["relativeError"] < 0.4


def classifier(tmp_path, *arguments, cards=None, **spec):
    (job := tmp_path / "job").mkdir()
    tiny.save_classifier_samples(job / "real.npz")
    spec["validation"] = {"samplesUri": "hf://a/b/real.npz", **tiny.CLASSIFIER_VALIDATION}
    model = save(tiny.classifier(), tmp_path / "m")
    return build(job, model, "--samples=/job/real.npz", *arguments, spec=spec, cards=cards)


@pytest.mark.long
def test_auto_and_tuning_write_the_winners_repository(tmp_path):
    slow = gpus.l4().but(pass_milliseconds=30)  # so that the GPU, and not Triton's Python backend, sets the pace
    tuning = {"maxLatencyMs": 2000, "timeoutSeconds": 120}

    done = classifier(tmp_path, "-ojson", cards=[slow], build={"precision": "auto"}, tuning=tuning)

    assert done.status == 0, done.stdout + done.stderr
    winner, trials = done.json["tuning"]["winner"], done.json["tuning"]["trials"]
    (won,) = (trial for trial in trials if trial["verdict"].startswith("won"))
    assert won["requestsPerSecond"] > 1.2 * trials[0]["requestsPerSecond"]
    assert won["p99Ms"] <= tuning["maxLatencyMs"]
    assert plan.read(done.out / "mine/1/model.plan").header.precision == winner["precision"]
    assert f"max_batch_size: {winner['maxBatchSize']}" in (done.out / "mine/config.pbtxt").read_text()
    assert winner["maxBatchSize"] > done.json["profiles"][0]["x"]["max"][0] == 8


@pytest.mark.long
def test_a_search_that_runs_out_of_time_leaves_a_repository(tmp_path):
    done = classifier(tmp_path, build={"precision": "int8"}, tuning={"timeoutSeconds": 10})

    assert done.status == 0, done.stdout + done.stderr
    assert "The search " in done.stdout
    assert plan.read(done.out / "mine/1/model.plan").header.precision == "int8"


@pytest.mark.long
def test_fp8_is_refused_at_once_on_an_older_gpu(tmp_path):
    done = classifier(tmp_path, cards=[gpus.a100()], build={"precision": "fp8"})

    assert done.status == 1
    assert "fp8 needs SM 89 or newer" in done.stdout
