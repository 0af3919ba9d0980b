"""Calibration: which layers a recipe quantizes, what it reports, and when it refuses."""

import numpy as np
import onnx
import pytest

from enginefleet.api.spec.build import EngineOptions, Validation
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.loading import graph_inputs, read_graph
from enginefleet.engine.onnx.graph.nodes import attribute, constants_of
from enginefleet.engine.onnx.inputs.sample_rows import distinct_rows, divide
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.onnx.qdq import support
from enginefleet.engine.onnx.quantize import recipes
from enginefleet.engine.task import MODEL_FILE, SAMPLES_FILE
from tests.onnx_models import overflowing, parse, small
from tests.unit.engine.onnx.quantize.graphs import URI, convolutions, noise, perceptron, recipe_of, with_samples


def quantized_layers(recipe) -> list[bool]:
    assert recipe.problem is None, recipe.problem
    return [bool(extent) for extent in recipe.ranges]


@pytest.mark.parametrize(
    ("precision", "kind"), [("int8", onnx.TensorProto.INT8), ("fp8", onnx.TensorProto.FLOAT8E4M3FN)]
)
def test_both_inputs_of_each_layer_get_a_symmetric_pair(tmp_path, precision, kind):
    source = with_samples(perceptron(), tmp_path)
    recipe = recipe_of(source, precision, min_cosine=0.99)
    prepare(source, EngineOptions(precision=precision), tmp_path, recipe=recipe)

    model = onnx.load(tmp_path / MODEL_FILE)
    onnx.checker.check_model(model, full_check=True)
    producers, constants = {node.output[0]: node for node in model.graph.node}, constants_of(model)
    layers = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm")]
    assert [attribute(producers[layer.input[1]], "axis") for layer in layers] == [1, 0, 1, 1]
    for layer in layers:
        for name, shape in zip(layer.input, ([], [32]), strict=False):
            scale, zero = (constants[operand] for operand in producers[name].input[1:])
            assert (scale.dims, scale.data_type, zero.data_type) == (shape, onnx.TensorProto.FLOAT16, kind)
            assert not any(zero.raw_data)
    assert sum(node.op_type == "QuantizeLinear" for node in model.graph.node) == 8
    samples = source.with_name(SAMPLES_FILE)
    assert recipes.measure_loss(source, tmp_path / MODEL_FILE, Validation(**URI), samples) == recipe.loss


def test_a_sensitive_layer_stays_in_fp16_only_if_the_limit_needs_that(tmp_path):
    source = with_samples(perceptron(outlier=60), tmp_path)
    assert quantized_layers(strict := recipe_of(source, max_relative_error=0.05)) == [True, True, False, True]
    assert quantized_layers(loose := recipe_of(source, max_relative_error=0.6)) == [True] * 4
    assert strict.loss.relative_error < 0.05 < loose.loss.relative_error


def test_the_default_limit_is_not_widened_and_a_refusal_says_what_would_pass(tmp_path):
    source = with_samples(perceptron(), tmp_path)
    refused = recipe_of(source, "fp8")
    assert refused.problem.reason == Reason.ACCURACY_LOSS
    assert "in only 2 of 4 layers" in refused.problem.message
    assert "the default limit is 0.01" in refused.problem.message
    loss = refused.loss
    assert f"cosine {loss.cosine:g}, top class agreement {loss.top_class_agreement:g}" in refused.problem.message
    with pytest.raises(Failure, match="FP8 loses too much"):
        prepare(source, EngineOptions(precision="fp8"), tmp_path, recipe=refused)

    assert not recipe_of(source, "fp8", max_relative_error=loss.relative_error).problem
    assert not recipe_of(source, "fp8", min_cosine=loss.cosine).problem
    assert not recipe_of(source, "fp8", min_top_class_agreement=loss.top_class_agreement).problem
    assert "maxRelativeError is 0.001" in recipe_of(source, min_cosine=0.5, max_relative_error=0.001).problem.message


def test_held_out_rows_set_no_range(tmp_path):
    """Only those rows have a channel that is a hundred times larger."""
    model, rows = perceptron(), noise(200, 32)
    rows[100:, 0] = 100
    ordered = distinct_rows([{"x": rows}], graph_inputs(model), rows_mix=False)
    chosen = []
    for row in ordered:
        if (row["x"][0, 0] == 100) == len(chosen) % 2:
            chosen.append(row)
    assert all(row["x"][0, 0] == 100 for row in divide(chosen).held_out)

    source = with_samples(model, tmp_path, x=np.concatenate([row["x"] for row in chosen]))
    recipe = recipe_of(source, max_relative_error=10)
    assert 2 < recipe.ranges[0] < 6
    assert recipe.loss.relative_error > 0.5


def test_padding_sets_no_range_and_is_no_error(tmp_path):
    table = noise(50, 32)
    table[0] *= 500
    model = parse(
        """g (int64[n, t] ids, int64[n, t] attention_mask) => (float[n, t, 32] hidden, int64[n, t] kept) {
            words = Gather(table, ids)
            hidden = MatMul(words, w)
            kept = Identity(attention_mask)
        }""",
        table=table,
        w=noise(32, 32, seed=1) / 60,
    )
    mask = np.arange(12) < np.arange(40)[:, np.newaxis] % 9 + 3
    ids = np.random.default_rng(0).integers(1, 50, mask.shape) * mask
    recipe = recipe_of(with_samples(model, tmp_path, ids=ids, attention_mask=mask), min_cosine=0.999)
    assert quantized_layers(recipe) == [True]
    assert recipe.ranges[0] < 5
    assert recipe.loss.relative_error < 0.02


def test_what_stays_in_fp32_is_not_quantized(tmp_path):
    source = with_samples(perceptron(), tmp_path)
    assert quantized_layers(recipe_of(source, options={"keep_fp32": ["first"]}, min_cosine=0.9)) == [0, 1, 1, 1]
    problem = recipe_of(source, options={"keep_fp32": ["MatMul"]}, min_cosine=0.9).problem
    assert problem.reason == Reason.UNSUPPORTED_QUANTIZATION
    assert "only 1 of 4 layers (25% of the work with weights) can be in INT8" in problem.message


def test_fp8_leaves_out_the_convolutions_that_have_no_kernel(tmp_path):
    source = with_samples(convolutions(), tmp_path, image=noise(32, 3, 12, 12))
    assert quantized_layers(recipe_of(source, "fp8", min_cosine=0.9)) == [False, False, True, True]


def test_a_graph_that_was_exported_in_fp16_is_quantized(tmp_path):
    text = "(float16[n, 32] x) => (float16[n, 32] y) { y = MatMul(x, half) }"
    source = with_samples(small(text, half=(noise(32, 32) / 6).astype(np.float16)), tmp_path)
    assert 0.005 < recipe_of(source, min_cosine=0.99).loss.relative_error < 0.03


def test_an_overflow_that_the_cpu_would_hide_is_refused(tmp_path):
    recipe = recipe_of(with_samples(overflowing(), tmp_path, x=noise(32, 32) * 300), max_relative_error=0.05)
    assert recipe.problem.reason == Reason.ACCURACY_LOSS
    assert "MatMul 'large' exceeds the range of FP16" in recipe.problem.message


ROWS = "(float[n, 16] x) => (float[n, 16] y)"
PAIR = "q = QuantizeLinear(x, scale, none) d = DequantizeLinear(q, scale, none) y = MatMul(d, w)"


@pytest.mark.parametrize(
    ("model", "rows", "reason", "words"),
    [
        (small(f"{ROWS} {{ y = Relu(x) }}"), 32, Reason.UNSUPPORTED_QUANTIZATION, "nothing to quantize"),
        (small(f"{ROWS} {{ y = MatMul(x, w) }}"), 15, Reason.INVALID_SAMPLES, "15 different rows"),
        (small(f"{ROWS} {{ a = MatMul(x, w) y = Log(a) }}"), 32, Reason.INVALID_SAMPLES, "itself gives NaN"),
        (
            small(f"{ROWS} {{ a = RandomNormalLike(x) y = MatMul(a, w) }}"),
            32,
            Reason.UNSUPPORTED_QUANTIZATION,
            "is random",
        ),
        (
            small(f"{ROWS} {{ {PAIR} }}", scale=0.1, none=np.int8(0)),
            32,
            Reason.UNSUPPORTED_QUANTIZATION,
            "quantized already",
        ),
    ],
)
def test_what_cannot_be_calibrated_is_the_recipes_problem(tmp_path, model, rows, reason, words):
    problem = recipe_of(with_samples(model, tmp_path, x=np.tile(noise(rows, 16), (3, 1)))).problem
    assert problem.reason == reason
    assert words in problem.message


def test_too_many_layers_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "MAX_LAYERS", 3)
    assert "has 4 layers with weights" in recipe_of(with_samples(perceptron(), tmp_path)).problem.message


def test_agreement_needs_an_output_of_class_scores(tmp_path):
    source = with_samples(perceptron(output="embedding"), tmp_path)
    assert "no output holds class scores" in recipe_of(source, min_top_class_agreement=0.5).problem.message


def test_a_recipe_gives_the_same_graph_every_time_and_is_required(tmp_path):
    source, options = with_samples(perceptron(), tmp_path), EngineOptions(precision="int8")
    recipe, graphs = recipe_of(source, min_cosine=0.99), []
    for _ in range(2):
        assert prepare(source, options, tmp_path, recipe=recipe).ranges == recipe.ranges
        graphs.append(read_graph(tmp_path / MODEL_FILE))
    assert graphs[0] == graphs[1]
    with pytest.raises(Failure, match="has not been calibrated for int8"):
        prepare(source, options, tmp_path)
