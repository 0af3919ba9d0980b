"""FP16 faults that only running the FP32 graph finds. ONNX's reference evaluator computes the FP16 results."""

import numpy as np
import onnx
import pytest

from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.error_origin import first_wrong_tensor
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.fp16.calibration import embeddings
from enginefleet.engine.onnx.fp16.calibration.executor import ChunkedExecutor, UnrunnableError
from enginefleet.engine.onnx.graph.normalize import normalize
from enginefleet.engine.onnx.prepare import analyse, prepare
from tests.onnx_models import OVERFLOWING_SAMPLES, normal, overflowing, save, small
from tests.unit.engine.onnx.fp16.test_precision import HAZARDS, converted, error, share_in_fp16

IDS = "(int64[b, t] ids) => (float[b, t, 16] y)"
LAYERS = "a = MatMul(e, up) r = Relu(a) large = MatMul(r, down) n = LayerNormalization(large, gain) y = MatMul(n, w)"


def drawn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def table_with(row, rows=9000):
    """No value of that row is large enough for a rule to notice."""
    table = drawn(rows, 16) / 8
    table[row] = 60 * np.sign(table[row])
    return table


def encoder(lookup, signature=IDS, **weights):
    layers = {"up": drawn(16, 64) * 12, "down": drawn(64, 16) * 12, "gain": np.ones(16)}
    return small(f"{signature} {{ {lookup} {LAYERS} }}", **layers | weights)


def only_later(row, rows=9000):
    """That row is as small as any other, and alone has a part in the direction that the next layer amplifies."""
    table, up = drawn(rows, 16) / 2, drawn(16, 64) / 4
    table[:, 0], up[0] = 0, 63
    table[row] = np.eye(16)[0] * 1.5
    lookup = "g = Gather(table, ids) e = Mul(g, gains)"
    return encoder(lookup, table=table, gains=np.float32([30] + [1] * 15), up=up, down=np.abs(drawn(64, 16)))


def ids(*values):
    return {"ids": np.array([values])}


OVERFLOWS = {
    "token": (encoder("e = Gather(table, ids)", table=table_with(4321)), ids(5, 4321, 9)),
    "token-that-overflows-only-later": (only_later(4321), ids(5, 4321, 9)),
    "reshaped-table": (
        encoder("t = Reshape(flat, rows) e = Gather(t, ids)", flat=table_with(4321).ravel(), rows=[-1, 16]),
        ids(4321),
    ),
    "cast-table": (
        encoder("t = Cast<to = 1>(half) e = Gather(t, ids)", half=table_with(4321).astype(np.float16)),
        ids(4321),
    ),
    "shifted-ids": (encoder("i = Add(ids, by) e = Gather(table, i)", table=table_with(4321), by=4000), ids(321)),
    "token-type": (
        encoder(
            "g = Gather(table, ids) k = Gather(kinds, types) e = Add(g, k)",
            "(int64[b, t] ids, int64[b, t] types) => (float[b, t, 16] y)",
            table=drawn(50, 16) / 8,
            kinds=table_with(2777, 3000),
        ),
        ids(1, 2) | {"types": np.array([[0, 2777]])},
    ),
    "last-position": (
        encoder(
            """g = Gather(table, ids) s = Shape(ids) t = Gather(s, one) i = Range(zero, t, one)
            p = Gather(places, i) e = Add(g, p)""",
            table=drawn(50, 16) / 8,
            places=table_with(699, 700),
        ),
        ids(*[3] * 700),
    ),
    "static-shapes": (
        encoder("e = Gather(table, ids)", "(int64[1, 8] ids) => (float[1, 8, 16] y)", table=table_with(321, 900)),
        ids(*[321] * 8),
    ),
    "growth-over-layers": (overflowing(8), {"x": normal(4, 32)}),
    "growth-in-a-branch": (
        small(
            """(float[n, 16] x) => (float[n, 16] y) { h = MatMul(x, up) y = If(yes) <
                then_branch = a () => (float[n, 16] o) { p = MatMul(h, up) q = MatMul(p, up) o = MatMul(q, w) },
                else_branch = b () => (float[n, 16] u) { u = Relu(h) }> }""",
            yes=True,
            up=drawn(16, 16) * 15,
        ),
        {"x": normal(4, 16)},
    ),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_what_would_overflow_stays_in_fp32(tmp_path, name):
    model, inputs = OVERFLOWS[name]

    source, half, _ = converted(model, tmp_path)

    assert error(source, half, inputs) < 0.01
    assert share_in_fp16(half) > 0.85


def among_layers(body, **weights):
    """Between ordinary layers, which have most of the weights and must stay in FP16."""
    text = f"""(float[n, t, 16] x) => (float[n, t, 16] y) {{
        a = MatMul(x, wide) b = Tanh(a) c = MatMul(b, narrow) h = Tanh(c) {body}
        d = MatMul(o, wider) e = Tanh(d) y = MatMul(e, narrower) }}"""
    layers = {"wide": drawn(16, 256) / 4, "narrow": drawn(256, 16) / 16}
    return small(text, **layers, wider=drawn(16, 256, seed=1) / 4, narrower=drawn(256, 16, seed=1) / 16, **weights)


IMPRECISE = {
    "large-attention-scores": among_layers(
        """q = Add(h, offset) k = Transpose<perm = [0, 2, 1]>(q) g = MatMul(h, w) p = Add(g, offset)
        s = MatMul(p, k) u = Softmax(s) o = MatMul(u, h)""",
        offset=np.full(16, 16.0),
    ),
    "cancellation": among_layers(
        "p = MatMul(h, w) q = MatMul(h, nearly) s = Sub(p, q) o = LayerNormalization<epsilon = 1e-12>(s, gain)",
        w=drawn(16, 16),
        nearly=drawn(16, 16) + drawn(16, 16, seed=1) / 200,
        gain=np.ones(16),
    ),
    "underflow": among_layers(
        "p = MatMul(h, tiny) s = MatMul(p, tiny) o = LayerNormalization<epsilon = 1e-30>(s, gain)",
        tiny=drawn(16, 16) / 8000,
        gain=np.ones(16),
    ),
}


@pytest.mark.parametrize("name", IMPRECISE)
def test_the_few_nodes_whose_rounding_harms_the_output_stay_in_fp32(tmp_path, name):
    source, half, decisions = converted(IMPRECISE[name], tmp_path)

    assert error(source, half, {"x": normal(8, 64, 16)}) < 0.005
    assert "s" in decisions.fp32_nodes
    assert {"d", "y"}.isdisjoint(decisions.fp32_nodes)


def test_calibration_keeps_no_node_of_a_well_scaled_graph_in_fp32(tmp_path):
    _, _, decisions = converted(encoder("e = Gather(table, ids)", table=drawn(900, 16) / 8), tmp_path)
    assert decisions.fp32_nodes == ["n"]


@pytest.mark.parametrize("row", [8990, 4321])
def test_a_vocabulary_too_large_for_the_work_budget_still_has_its_suspects_tried(tmp_path, monkeypatch, row):
    monkeypatch.setattr(embeddings, "_TOTAL_WORK", 4e9)
    model = only_later(row) if row == 8990 else encoder("e = Gather(table, ids)", table=table_with(row))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value, value.type.tensor_type.shape.dim[1].dim_value = 1, 16
    runs, run = [], ChunkedExecutor.run
    monkeypatch.setattr(ChunkedExecutor, "run", lambda *arguments: runs.append(1) or run(*arguments))

    _, _, decisions = converted(model, tmp_path)

    assert decisions.loud_rows["ids"][0] == row
    assert "large" in decisions.fp32_nodes
    assert len(runs) < 9000 / 16 / 2


def already_fp16(lookup, table, **weights):
    weights |= {"table": table, "up": drawn(16, 64) * 12, "down": drawn(64, 16) * 12}
    halves = {name: array.astype(np.float16) for name, array in weights.items()}
    layers = "a = MatMul(e, up) r = Relu(a) large = MatMul(r, down) n = Cast<to = 1>(large) y = MatMul(n, w)"
    return small(f"{IDS} {{ {lookup} {layers} }}", **halves)


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize(
    "model",
    [
        already_fp16("e = Gather(table, ids)", table_with(14321, 30000)),
        already_fp16("t = Transpose(table) e = Gather(t, ids)", table_with(14321, 30000).T),
    ],
    ids=["plain", "transposed"],
)
def test_a_file_in_fp16_that_one_token_overflows_is_refused_with_the_node(verify_model, model, precision):
    with pytest.raises(Failure) as raised:
        verify_model(model, precision=precision, max_batch_size=2)
    assert raised.value.reason is Reason.ACCURACY_LOSS
    assert "14321 in 'ids'" in raised.value.message
    assert "MatMul node 'large'" in raised.value.message


def test_the_accuracy_check_sends_the_outlier_token_and_the_converted_graph_passes(verify_model):
    verify_model(OVERFLOWS["token"][0], max_batch_size=2)
    assert any((inputs["ids"] == 4321).all() for inputs in verify_model.requests)


def test_samples_change_nothing_in_the_build_and_an_overflow_on_them_is_refused(verify_model):
    verify_model(overflowing())
    with pytest.raises(Failure, match="MatMul node 'large'"):
        verify_model(overflowing(), OVERFLOWING_SAMPLES)


def test_the_same_file_is_prepared_to_the_same_bytes(tmp_path):
    model = among_layers(
        "z = RandomNormalLike<scale = 8.0>(h) p = MatMul(z, up) o = MatMul(p, up)", up=drawn(16, 16) * 4
    )
    source = save(model, tmp_path / "source")
    prepared = {
        (
            prepare(source, EngineOptions(precision="fp16"), tmp_path).model_dump_json(),
            (tmp_path / "model.onnx").read_bytes(),
        )
        for _ in range(4)
    }
    assert len(prepared) == 1


def test_what_precedes_a_plugin_is_still_measured(tmp_path):
    model = small(
        """(float[n, 16] x) => (float[n, 16] y) {
            a = MatMul(x, up) b = MatMul(a, up) large = MatMul(b, up) y = custom.Frobnicate(large) }""",
        up=drawn(16, 16) * 15,
    )
    decisions = prepare(save(model, tmp_path / "source"), EngineOptions(precision="fp16"), tmp_path)
    assert "large" in decisions.fp32_nodes
    assert "a" not in decisions.fp32_nodes


@pytest.mark.parametrize("name", ["in-a-branch", "in-a-loop", "in-a-function", "old-opset", "masked-scores"])
def test_a_graph_run_in_chunks_gives_the_same_outputs(tmp_path, name):
    model, inputs = HAZARDS[name]
    source = save(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path)
    with analyse(source, EngineOptions()) as analysis:
        found = {
            name: array
            for result in ChunkedExecutor(analysis.model).run(inputs)
            for name, array in result.outputs.items()
        }
    np.testing.assert_allclose(found["y"], OnnxRuntimeSession(source).run(inputs)["y"], rtol=1e-3, atol=1e-4)


def test_an_error_that_hides_in_the_whole_output_is_traced_to_a_node(tmp_path):
    model = small(
        """(float[n, 16] x) => (float[n, 32] y) { h = Cast<to = 10>(x) up = Add(h, offset) lost = Sub(up, offset)
            f = Cast<to = 1>(lost) large = Mul(x, gain) y = Concat<axis = 1>(large, f) }""",
        offset=np.float16(8000),
        gain=1e4,
    )
    original = small(
        """(float[n, 16] x) => (float[n, 32] y) {
            lost = Identity(x) large = Mul(x, gain) y = Concat<axis = 1>(large, lost) }""",
        gain=1e4,
    )
    paths = [save(graph, tmp_path / name) for name, graph in (("original", original), ("half", model))]
    found = first_wrong_tensor(*paths, {"x": normal(8, 16)}, "y", 0.01)
    assert "The tensor that is furthest off is 'lost'" in found


def test_a_huge_shape_from_generated_values_is_not_allocated():
    model = normalize(small("(int64[3] size) => (float[a, b, c] y) { whole = Abs(size) y = ConstantOfShape(whole) }"))
    executor = ChunkedExecutor(model)

    assert [*executor.run({"size": np.array([2, 3, 4])})][-1].outputs["y"].shape == (2, 3, 4)
    with pytest.raises(UnrunnableError, match="too large"):
        [*executor.run({"size": np.array([640, 640, 640])})]
