"""The steps of a quantized engine: calibration, NVIDIA's real compiler (TensorRT-RTX), and verification."""

import os
import re
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

from e2e.models import minilm
from e2e.simulation import gpus, host
from enginefleet.api.calibration import Calibration
from enginefleet.api.gpunode import Gpu
from enginefleet.api.spec.build import Validation
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.loss_check import LossCheck
from enginefleet.engine.onnx.interface import stored_decisions
from enginefleet.engine.task import CALIBRATION_FILE, ENGINE_DIRECTORY, MODEL_FILE, SAMPLES_FILE, BuildDecisions
from enginefleet.formats import FORMATS
from tests.onnx_models import parse
from tests.unit.engine.onnx.quantize.graphs import URI, convolutions, noise, perceptron, with_samples
from tests.unit.engine.specs import span, task

ONNX = FORMATS["onnx"]
TARGETS = [("int8", gpus.a100), ("int8", gpus.l4), ("fp8", gpus.l4)]


def run_step(module, order, directory, environment=None):
    done = subprocess.run(
        [sys.executable, "-m", module],
        input=order.model_dump_json(),
        cwd=directory,
        env=os.environ | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def calibrated_and_built(source, directory, targets, **limits) -> Calibration:
    order = task(source.parent, engine={"precision": "auto"}, validation=URI | limits)
    run_step(ONNX.calibrate_step, order, directory)
    calibration = Calibration.model_validate_json((directory / CALIBRATION_FILE).read_bytes())
    assert calibration.key == order.revision.calibration_key
    for index, (precision, gpu) in enumerate(targets):
        (own := directory / str(index)).mkdir()
        build = task(source.parent, engine={"precision": precision}).replace(calibration=calibration)
        run_step(ONNX.build_step, build, own, host.environment(own, gpus.Fixture((gpu(),))))
        assert stored_decisions(build.replace(engine=own / ENGINE_DIRECTORY)).ranges == build.recipe.ranges
    return calibration


@pytest.mark.parametrize("targets", [TARGETS[:1], pytest.param(TARGETS[1:], marks=pytest.mark.long)])
def test_convolutions_build(tmp_path, targets):
    source = with_samples(convolutions(), tmp_path, image=noise(32, 3, 12, 12))
    assert all(calibrated_and_built(source, tmp_path, targets, minCosine=0.9).recipes["int8"].ranges)


def test_fp8_is_only_for_sm_89_and_newer(tmp_path):
    def unfit(sm, **parts):
        gpu = Gpu(uuid="GPU-0", product="Card", sm=sm, gpu_class=f"card-sm{sm}")
        return ONNX.why_not_gpu(task(tmp_path, **parts).revision, gpu)

    fp8, everywhere = {"precision": "fp8"}, {"selector": {}}
    assert str(unfit(86, engine=fp8)) == "DtypeNotOnGPU: the precision fp8 needs SM 89 or newer, and Card has SM 86"
    assert unfit(86, overrides=[everywhere | fp8])
    assert not unfit(89, engine=fp8)
    assert not unfit(86, engine={"precision": "auto"})
    assert not unfit(86, engine=fp8, overrides=[everywhere | {"precision": "int8"}])


@pytest.mark.long
def test_minilm_builds_in_both_precisions_and_passes_in_int8(tmp_path, verify_model):
    sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{40,100}\.", " ".join(" ".join(topics.values()).split()))))
    (source := tmp_path / "source" / MODEL_FILE).parent.mkdir()
    source.symlink_to(minilm.files() / "onnx/model.onnx")
    np.savez(source.with_name(SAMPLES_FILE), **minilm.encode(sentences[:64]))

    recipes = calibrated_and_built(source, tmp_path, TARGETS, minCosine=0.98).recipes

    assert 30 <= sum(map(bool, recipes["int8"].ranges)) < 36
    assert all(recipes["fp8"].ranges)
    # The default profile reaches 512 tokens, where single tokens are far off in a correct engine.
    found = verify_model(source, URI | {"minCosine": 0.98}, precision="int8", recipe=recipes["int8"]).measurements
    assert found.cosine == pytest.approx(recipes["int8"].loss.cosine, abs=0.004)


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_honest_engine_reports_its_loss_on_the_held_out_rows(verify_model, tmp_path, precision):
    source = with_samples(perceptron(), tmp_path)
    found = verify_model(source, URI | {"minCosine": 0.99}, precision=precision).measurements
    assert 0.01 < found.relative_error < 0.1
    assert 0.99 < found.cosine < 0.9999
    assert 0.7 < found.top_class_agreement <= 1
    assert found.compared_with.endswith("for 32 held-out rows of the samples")


def test_an_honest_engine_passes_at_shapes_that_its_ranges_do_not_suit(verify_model, tmp_path):
    """The sum over 64 tokens is far beyond the range that the samples' four give."""
    model = parse(
        """g (float[n, t, 32] x) => (float[n, 32] y) {
            sum = ReduceSum<keepdims = 0>(x, tokens)
            less = Mul(sum, gain)
            bounded = Tanh(less)
            y = MatMul(bounded, w)
        }""",
        gain=np.array(0.02, np.float32),
        tokens=np.array([1]),
        w=noise(32, 32) / 6,
    )
    source = with_samples(model, tmp_path, x=noise(64, 4, 32))
    options = {"precision": "int8", "profiles": [{"x": span([1, 1, 32], [8, 64, 32])}]}
    assert verify_model(source, URI | {"maxRelativeError": 0.04}, **options).measurements.relative_error < 0.04


def leaking(answer, _):
    return {"logits": answer["logits"] + 0.004 * np.roll(answer["logits"], 1, axis=0)}


def last_of_many_rows(answer, _):
    logits = answer["logits"].copy()
    logits[63:] = np.roll(logits[63:], 1, axis=1)
    return {"logits": logits}


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda answer, _: {"logits": answer["logits"] * 1.5}, r"has relative error 0\.[45]"),  # a cosine cannot see it
        (lambda answer, inputs: {"logits": -answer["logits"]} if len(inputs["x"]) == 1 else {}, "at the min shapes"),
        (lambda answer, _: {"logits": answer["logits"] * np.nan}, "NaN or Inf"),
        (last_of_many_rows, "output 'logits' "),
        (leaking, "changes with the other rows of its batch"),
    ],
)
def test_a_broken_engine_fails_however_loose_the_limit(verify_model, tmp_path, fault, words):
    source = with_samples(perceptron(), tmp_path, x=noise(100, 32))
    with pytest.raises(Failure, match=words):
        verify_model(source, URI | {"minCosine": 0.5}, precision="int8", max_batch_size=64, fault=fault)


def test_the_engines_own_noise_does_not_widen_the_limit(verify_model, tmp_path):
    source, validation = with_samples(perceptron(), tmp_path), URI | {"maxRelativeError": 0.03}
    with pytest.raises(Failure, match=r"on 32 held-out rows .* and maxRelativeError is 0.03") as raised:
        verify_model(source, validation, precision="int8", fault=lambda answer, _: {"logits": answer["logits"] * 1.03})
    assert raised.value.reason is Reason.ACCURACY_LOSS


def test_a_limit_is_not_ignored_for_a_repositorys_model_that_none_of_the_samples_fits():
    validation = Validation(**URI, min_cosine=0.9)
    check = LossCheck(perceptron(), validation, [], [], is_quantized=False)
    with pytest.raises(Failure, match="none has this model's inputs"):
        check.run(dict, dict, BuildDecisions(profiles=[]))


def test_cosine_and_agreement_hold_in_fp16_too(verify_model, tmp_path):
    source = with_samples(perceptron(), tmp_path)
    assert verify_model(source, URI).measurements.cosine is None
    found = verify_model(source, URI | {"minTopClassAgreement": 0.9}).measurements
    assert (found.cosine, found.top_class_agreement) == (0.99999, 1)
    with pytest.raises(Failure, match=r"on 64 rows of the samples, output 'logits' has a cosine of 0.99999"):
        verify_model(source, URI | {"minCosine": 1})
    with pytest.raises(Failure, match="no output holds class scores"):
        verify_model(with_samples(perceptron(output="embedding"), tmp_path), URI | {"minTopClassAgreement": 0.9})


SQUARE = noise(32, 32, seed=5) / 6
UNUSUAL = {
    "tied weights": (
        parse(
            """g (int64[n, t] ids) => (float[n, t, 48] logits) {
                words = Gather(table, ids)
                mixed = MatMul(words, w)
                turned = Transpose(table)
                logits = MatMul(mixed, turned)
            }""",
            table=noise(48, 32),
            w=SQUARE,
        ),
        {"ids": np.random.default_rng(0).integers(0, 48, (32, 6))},
    ),
    "one weight in both directions, and a scalar": (
        parse(
            """g (float[n, 32] x, float gain) => (float[n, 32] y, float[n, 32] b) {
                a = Gemm<transB = 1>(x, w)
                b = MatMul(x, w)
                sum = Add(a, b)
                y = Mul(sum, gain)
            }""",
            w=SQUARE,
        ),
        {"x": noise(32, 32), "gain": np.array(2.0)},
    ),
    "opset 9, a fixed batch and a dead channel": (
        parse(
            "g (float[2, 32] x) => (float[2, 32] y) { a = Gemm(x, w, bias) y = Softmax(a) }",
            9,
            w=SQUARE * (np.arange(32) > 0) * np.where(np.arange(32) == 1, np.float32(1e-7), 1),
            bias=noise(32),
        ),
        {"x": noise(64, 32)},
    ),
    "exported in FP16": (
        parse("g (float16[n, 32] x) => (float16[n, 32] y) { y = MatMul(x, w) }", w=SQUARE.astype(np.float16)),
        {"x": noise(32, 32)},
    ),
    "an If": (
        parse(
            """g (float[n, 32] x, bool flag) => (float[n, 32] y) {
                a = MatMul(x, w)
                y = If(flag) <then_branch = t () => (float[n, 32] p) { p = Tanh(a) },
                              else_branch = e () => (float[n, 32] q) { q = Relu(a) }>
            }""",
            w=SQUARE,
        ),
        {"x": noise(32, 32), "flag": np.array(True)},
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_graphs_build_and_pass(tmp_path, verify_model, name):
    model, samples = UNUSUAL[name]
    source = with_samples(model, tmp_path, **samples)
    for precision, recipe in calibrated_and_built(source, tmp_path, TARGETS, minCosine=0.99).recipes.items():
        assert all(recipe.ranges)
        found = verify_model(source, URI | {"minCosine": 0.99}, precision=precision, recipe=recipe).measurements
        assert found.cosine == pytest.approx(recipe.loss.cosine, abs=0.001)
