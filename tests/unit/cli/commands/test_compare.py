"""`enginefleet compare` on small ONNX files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnxruntime.quantization import quantize_dynamic

from enginefleet.api.spec.build import EngineOptions
from enginefleet.cli.main import main
from enginefleet.engine.onnx.prepare import prepare
from tests.onnx_models import normal, parse, save
from tests.unit.engine.onnx.accuracy.test_quantization_error import deep, quantized
from tests.unit.engine.onnx.test_verify import in_fp16

W = normal(8, 40)


def layer(signature: str = "(float[n, 8] x) => (float[n, 40] y)", body: str = "y = MatMul(x, w)", w=W):
    return parse(f"g {signature} {{ {body} }}", w=w)


@pytest.fixture
def compare(tmp_path):
    def run(original, other, *options, as_json=True):
        files = [m if isinstance(m, Path) else save(m, tmp_path / n) for n, m in (("a", original), ("b", other))]
        done = CliRunner().invoke(
            main, ["compare", *map(str, (*files, *options)), *["-ojson"] * as_json], catch_exceptions=False
        )
        if not as_json:
            return done
        answer = json.loads(done.stdout)
        assert done.exit_code == (not answer["valid"]) == bool(answer["problems"])
        return answer

    return run


def problem(answer) -> str:
    return "\n".join(f"{found['reason']}: {found['message']}" for found in answer["problems"])


def test_a_copy_in_fp16_passes_with_its_figures(compare, tmp_path):
    prepare(original := save(layer(), tmp_path / "a"), EngineOptions(precision="fp16"), tmp_path)
    answer = compare(original, tmp_path / "model.onnx")
    assert answer["valid"] is True
    assert answer["realSamples"] is False
    assert answer["outputs"]["y"]["limit"] == 0.01
    assert 0 < answer["outputs"]["y"]["relativeError"] == answer["relativeError"] < 0.002


def test_each_output_gets_its_figures_though_one_fails(compare):
    signature = "(float[n, 8] x) => (float[n, 40] y, float[n, 8] z)"
    original, retrained = (layer(signature, "y = MatMul(x, w) z = Neg(x)", w) for w in (W, W * np.float32(1.03)))

    done = compare(original, retrained, as_json=False)

    assert done.exit_code == 1
    assert "Output y fails\n    Relative L2 error: at most 0.03 in " in done.stdout
    assert "Output z passes" in done.stdout
    assert "AccuracyLoss: output 'y' has relative error 0.03 " in done.stdout
    assert compare(original, retrained, "--max-relative-error=0.05")["valid"]


def test_an_overflow_that_onnx_runtime_hides_is_found_and_traced(compare):
    body = "large = Mul(x, w) square = Mul(large, large) sum = ReduceSum(square, last) r = Sqrt(sum) y = Div(large, r)"
    original = parse(f"g (float[n, 8] x) => (float[n, 8] y) {{ {body} }}", w=np.float32(1000), last=np.array([1]))
    assert "from the Mul node 'square': it reaches " in problem(compare(original, in_fp16()))


def test_inputs_and_outputs_may_be_fp16(compare):
    answer = compare(layer(), layer("(float16[n, 8] x) => (float16[n, 40] y)", w=W.astype(np.float16)))
    assert answer["valid"]
    assert answer["warnings"] == ["Its input 'x' is FP16, but the original's is FP32, so clients would have to change"]


def test_a_quantized_copy_gets_room_for_its_rounding_unless_that_ruins_it(compare, tmp_path):
    original = deep(tmp_path)
    figures = compare(original, quantized(original))["outputs"]["y"]
    assert figures["passed"]
    assert 0.05 < figures["ownRounding"] < figures["limit"]
    assert "loses too much accuracy in the quantization itself" in problem(
        compare(original, quantized(original, gain=40))
    )


def test_a_form_that_tensorrt_does_not_take_gets_its_figures_and_a_warning(compare, tmp_path):
    quantize_dynamic(original := deep(tmp_path), other := tmp_path / "dynamic.onnx")
    answer = compare(original, other)
    assert answer["relativeError"] > 0
    assert "UnsupportedQuantization" in answer["warnings"][0]


def test_samples_are_sent_as_they_are(compare, tmp_path):
    signature = "(float[n, t, 8] x) => (float[n, t, 8] y)"
    original, other = layer(signature, "y = Identity(x)"), layer(signature, "y = Min(x, w)", np.float32(50))
    (sample := normal(1, 9000, 8))[0, -1] = 99
    np.savez(tmp_path / "real.npz", x=sample)
    assert compare(original, other, "--max-relative-error=0.01")["relativeError"] == 0
    answer = compare(original, other, "--samples", tmp_path / "real.npz")
    assert answer["realSamples"]
    assert "at sample 0" in problem(answer)


def test_weights_may_lie_beside_either_file(compare, tmp_path):
    for name in ("a.onnx", "b.onnx"):
        onnx.save(layer(), tmp_path / name, save_as_external_data=True, location=f"{name}.data")
    assert compare(tmp_path / "a.onnx", tmp_path / "b.onnx")["valid"]
    (tmp_path / "b.onnx.data").unlink()
    assert problem(compare(tmp_path / "a.onnx", tmp_path / "b.onnx")).startswith(f"MissingExternalData: {tmp_path}/b")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (layer("(float[n, 8] u) => (float[n, 40] y)", "y = MatMul(u, w)"), "inputs are ['u'], but the original's are"),
        (layer("(float[n, 8] x) => (float[n, 40] z)", "z = MatMul(x, w)"), "outputs are ['z'], but the original's are"),
        (layer("(float[n, 9] x) => (float[n, 40] y)", w=normal(9, 40)), "input 'x' has the shape [-1, 9]"),
        (layer("(int64[n, 8] x) => (float[n, 8] y)", "y = Cast<to = 1>(x)"), "input 'x' is INT64"),
        (layer("(float[1, 8] x) => (float[1, 40] y)"), "fails on inputs of shapes"),
        (layer("(float[n, 8] x) => (float[n, 41] y)", w=normal(8, 41)), "has the shape [1, 41] in place of [1, 40]"),
        (layer(body="y = MatMul(x, nothing)"), "ONNX Runtime cannot load it"),
    ],
    ids=["input", "output", "input-shape", "input-type", "fixed-batch", "output-shape", "invalid"],
)
def test_a_file_that_cannot_stand_in_for_the_original_is_refused(compare, other, words):
    assert words in problem(compare(layer(), other))


def test_files_that_cannot_be_read_are_named(compare, tmp_path):
    (junk := tmp_path / "junk").write_bytes(b"\xff" * 99)
    assert problem(compare(junk, layer())).startswith(f"CorruptONNX: {junk}: ")
    assert problem(compare(layer(), junk)).startswith(f"CorruptONNX: {junk}: ")
    assert f"InvalidSamples: the file {junk} is damaged" in problem(compare(layer(), layer(), "--samples", junk))
    assert "does not exist" in compare(layer(), tmp_path / "absent.onnx", as_json=False).stderr


def test_without_onnx_runtime_it_says_how_to_install_it(compare, monkeypatch):
    monkeypatch.setattr("enginefleet.cli.onnx_file.find_spec", lambda _: None)
    assert 'pip install ".[builder]"' in compare(layer(), layer(), as_json=False).stderr
