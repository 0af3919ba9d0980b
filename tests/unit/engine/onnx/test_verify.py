"""The verification step as a whole. FP16 arithmetic on the CPU stands in for Triton."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.task import SAMPLES_FILE
from tests.onnx_models import dense, normal, parse, resnet18, save, unknown_operator
from tests.unit.engine.half import HalfPrecision
from tests.unit.engine.specs import span


def in_fp16(name: str = "x", gain: float = 1000):
    """Exported in FP16, so no conversion can save it: the square of a large value overflows, and 1 / Inf is 0."""
    return parse(
        f"""g (float[n, 8] {name}) => (float[n, 8] y) {{
            half = Cast<to = 10>({name})
            large = Mul(half, gain)
            [squarer] square = Mul(large, large)
            sum = ReduceSum(square, last)
            root = Sqrt(sum)
            unit = Div(large, root)
            y = Cast<to = 1>(unit)
        }}""",
        gain=np.array(gain, np.float16),
        last=np.array([1]),
    )


def per_token():
    return parse("g (float[n, t, 8] x) => (float[n, t, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))


def refusal(verify_model, *arguments, **options) -> str:
    with pytest.raises(Failure) as raised:
        verify_model(*arguments, **options)
    assert raised.value.reason is Reason.ACCURACY_LOSS
    return raised.value.message


def test_resnet18_passes_in_fp16(verify_model):
    verified = verify_model(
        resnet18(Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))), max_batch_size=4
    )
    assert 1e-4 < verified.measurements.relative_error < 0.005
    assert verified.interface.max_batch_size == 4


def test_minilm_passes_in_fp16(verify_model):
    source = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    verified = verify_model(source, profiles=[{"*": span([1, 1], [8, 128], [4, 32])}])
    assert 1e-4 < verified.measurements.relative_error < 0.005
    assert verified.interface.max_batch_size == 8
    assert "dynamic_batching" in "".join(verified.repository.texts.values())
    assert verified.measurements.latency_milliseconds > 0


def test_an_overflow_is_traced_to_its_tensor(verify_model):
    message = refusal(verify_model, in_fp16(), precision=None)
    assert message.startswith("output 'y' has relative error 1 at the min shapes of profile 0")
    assert "went wrong is 'square', from the Mul node 'squarer': it reaches " in message


def test_a_length_that_rounds_is_found_between_the_corners_and_traced(verify_model):
    model = parse(
        """g (float[1, t] x) => (float[1] y) {
            size = Shape<start = 1>(x)
            rough = Cast<to = 10>(size)
            less = Sub(rough, few)
            late = Cast<to = 7>(less)
            picked = Gather<axis = 1>(x, late)
            y = Reshape(picked, flat)
        }""",
        few=np.array(8, np.float16),
        flat=np.array([1]),
    )
    options = {"precision": None, "profiles": [{"x": span([1, 8], [1, 4096], [1, 512])}]}
    assert "went wrong is 'rough', from the Cast node 'rough': it holds " in refusal(verify_model, model, **options)


def test_pixels_are_tried_up_to_255_unless_there_are_samples(verify_model):
    assert "values up to 2" in refusal(verify_model, in_fp16("image", 4), precision=None)
    verify_model(in_fp16("image", 4), {"samples": [{"image": {"shape": [1, 2], "data": [0.1, 0.9]}}]}, precision=None)


@pytest.mark.parametrize("validation", [{}, {"compareOutputs": False}, {"maxRelativeError": 100}])
def test_infinity_fails_whatever_the_settings(verify_model, validation):
    message = refusal(verify_model, dense(), validation, fault=lambda answer, _: {"y": answer["y"] + np.inf})
    assert "output 'y' has NaN or Inf" in message
    assert "look to TensorRT or this GPU" in message


def test_the_users_tolerance_replaces_the_default(verify_model):
    assert "the limit is 1e-06" in refusal(verify_model, dense(), {"maxRelativeError": 1e-6})


def test_a_preferred_batch_above_the_largest_is_refused(verify_model):
    with pytest.raises(Failure, match="preferredBatchSizes has 64, above the largest batch of 32"):
        verify_model(dense(), triton={"dynamicBatching": {"preferredBatchSizes": [8, 64]}}, max_batch_size=32)


def test_a_file_of_samples_replaces_the_noise(verify_model, tmp_path):
    source, real = save(in_fp16(), tmp_path / "source"), normal(11, 8) / 100
    np.savez(source.with_name(SAMPLES_FILE), x=real)
    verify_model(source, {"samplesUri": "hf://a/b/c.npz"}, precision=None, max_batch_size=4)
    np.testing.assert_array_equal(np.concatenate([request["x"] for request in verify_model.requests[:3]]), real)

    real[-1] *= 1000
    np.savez(source.with_name(SAMPLES_FILE), x=real)
    message = refusal(verify_model, source, {"samplesUri": "hf://a/b/c.npz"}, precision=None, max_batch_size=4)
    assert "at sample 0, from row 8" in message


def test_the_status_says_what_was_compared_and_what_was_not(verify_model):
    def reported(*arguments, **options):
        found = verify_model(*arguments, **options).measurements
        return found.compared_with, found.real_samples, found.not_checked

    assert reported(dense()) == ("The original graph, on ONNX Runtime", False, None)
    assert reported(dense(), {"compareOutputs": False})[::2] == (
        "Nothing",
        "Whether the answers are right, since validation.compareOutputs is false",
    )
    long = {"samples": [{"x": {"shape": [1, 9, 8], "data": normal(72).tolist()}}]}
    found = reported(per_token(), long, profiles=[{"x": span([1, 1, 8], [2, 4, 8])}])
    assert found[1:] == (True, "Sample 0 as it is: it fits no profile")
    variance = "m = ReduceMean<axes = [1]>(x) d = Sub(x, m) s = ReduceL2<axes = [1]>(d) y = Div(d, s)"
    standardized = parse(f"g (float[1, t] x) => (float[1, t] y) {{ {variance} }}")
    found = reported(standardized, profiles=[{"x": span([1, 1], [1, 64])}])
    assert found[2] == "The min shapes of profile 0: the original graph has no answer"


def test_an_engine_whose_scores_alone_change_with_their_neighbours_fails(verify_model):
    text = "g (float[n, 8] x) => (float[n, 64] y) { e = MatMul(x, w) y = Add(e, large) }"
    model = parse(text, w=normal(8, 64), large=np.float32(9000) * (np.arange(64) < 4))

    def leak(answer, inputs):
        return {"y": answer["y"] + np.float32(np.abs(inputs["x"]).max() > 50) * (np.arange(64) == 9)}

    assert "changes with the other rows of its batch" in refusal(verify_model, model, fault=leak)


def test_a_graph_that_needs_positive_values_gets_them(verify_model):
    model = parse("g (float[n, 8] x) => (float[n, 8] y) { l = Log(x) y = MatMul(l, w) }", w=normal(8, 8))
    assert verify_model(model).interface.joining.enabled


def test_a_graph_with_no_answer_at_all_blames_the_inputs(verify_model):
    with pytest.raises(Failure, match="InvalidSamples: the original graph itself gives NaN in 'y'"):
        verify_model(parse("g (float[2, 8] x) => (float[2, 8] y) { z = Sub(x, x) y = Div(z, z) }"))


def test_an_axis_of_time_is_served_without_batching(verify_model):
    verified = verify_model(
        parse("g (float[time, 4] x) => (float[time, 4] y) { y = Softmax<axis = 0>(x) }"), max_batch_size=8
    )
    assert verified.interface.max_batch_size == 0
    assert "dynamic_batching" not in "".join(verified.repository.texts.values())


def test_an_engine_whose_rows_mix_only_beside_large_values_fails(verify_model):
    def leak(answer, inputs):
        return {"y": answer["y"] + np.float32(np.abs(inputs["x"]).max() > 50)}

    assert "changes with the other rows of its batch" in refusal(verify_model, dense(), fault=leak)


def test_the_reference_answers_a_few_rows_of_a_large_batch_and_all_are_checked(verify_model, monkeypatch):
    def corrupt_one_row(answer, _):
        answer["y"][40:41] = 0
        return answer

    batches, run = [], OnnxRuntimeSession.run
    options = {"profiles": [{"x": span([1, 64, 8], [64, 128, 8], [32, 64, 8])}]}

    def counted(self, inputs, **more):
        batches.append(len(inputs["x"]))
        return run(self, inputs, **more)

    monkeypatch.setattr(
        "enginefleet.engine.onnx.accuracy.quantization_error.OnnxRuntimeSession",
        type("Counted", (OnnxRuntimeSession,), {"run": counted}),
    )
    verify_model(per_token(), **options)
    assert max(batches) == 3
    assert max(len(request["x"]) for request in verify_model.requests) == 64
    assert "relative error" in refusal(verify_model, per_token(), fault=corrupt_one_row, **options)


def test_an_operator_that_the_reference_lacks_is_named(tmp_path):
    with pytest.raises(Failure, match="UnsupportedOperator: ONNX has no Frobnicate at 'y'"):
        OnnxRuntimeSession(save(unknown_operator(), tmp_path))


def test_the_stand_in_rounds_between_operators(tmp_path):
    text = "g (float16[8] x) => (float16[8] y) { a = Add(x, c) y = Sub(a, c) }"
    source = save(parse(text, c=np.array(4096, np.float16)), tmp_path)
    inputs = {"x": normal(8).astype(np.float16) / 8}
    assert OnnxRuntimeSession(source).run(inputs)["y"].any()
    assert not HalfPrecision(source).infer(inputs)["y"].any()
