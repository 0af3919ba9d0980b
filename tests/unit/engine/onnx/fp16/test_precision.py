"""The rules that keep nodes in FP32. Results come from ONNX's reference evaluator, which really computes in FP16."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.onnx.prepare import prepare
from tests.onnx_models import normal, overflowing, save, small

ROWS = "(float[n, 16] x) => (float[n, 16] y)"
TIME = "(float[n, t, 16] x) => (float[] y)"
LENGTH = "h = MatMul(x, w) s = Shape(x) t = Gather(s, one) f = Cast<to = 1>(t)"
PIXELS = {"x": np.abs(normal(2, 16)) * 200}
OUTLIERS = {"x": normal(2, 16) * 3000}
LONG = {"x": normal(1, 70001, 16)}
NORM = "q = Mul(h, h) v = ReduceMean<axes = [-1]>(q) e = Add(v, eps) r = Sqrt(e)"
TABLE = normal(3000, 16)
TABLE[1234, 0] = 1e5

HAZARDS = {
    "middle-frame": (
        small(f"{TIME} {{ {LENGTH} m = Mul(f, half) i = Cast<to = 7>(m) y = Gather<axis = 1>(h, i) }}", half=0.5),
        {"x": normal(1, 4103, 16)},
    ),
    "mean-over-a-long-input": (
        small(f"{TIME} {{ {LENGTH} a = Abs(h) all = ReduceSum(a, second) m = Div(all, f) y = MatMul(m, w) }}"),
        LONG,
    ),
    "pooling-as-a-product": (
        small(
            f"""{TIME} {{ h = MatMul(x, w) a = Abs(h) s = Sigmoid(h)
            u = Transpose<perm = [0, 2, 1]>(s) y = MatMul(u, a) }}"""
        ),
        {"x": LONG["x"] * 4},
    ),
    "rotary-positions": (
        small(
            f"""{TIME} {{ {LENGTH} r = Range(zero, t, one) p = Cast<to = 1>(r) u = Unsqueeze(p, last)
            angle = MatMul(u, rates) c = Cos(angle) k = Mul(h, c) y = MatMul(k, w) }}""",
            rates=1 / 1.7 ** np.arange(16.0)[None],
        ),
        {"x": normal(1, 5000, 16)},
    ),
    "sample-counts": (
        small(
            """(float[n, 16] x, int32[n, 1] count) => (float[n, 16] y) {
            h = MatMul(x, w) c = Cast<to = 1>(count) a = Mul(h, c) b = Div(a, rate) y = MatMul(b, w) }""",
            rate=44100.0,
        ),
        {"x": normal(1, 16), "count": np.array([[441000]], np.int32)},
    ),
    "counts-sent-as-floats": (
        small(
            "(float[n, 16] x, float[n, 1] c) => (float[n, 16] y) { h = MatMul(x, w) a = Mul(h, c) y = MatMul(a, w) }"
        ),
        {"x": normal(1, 16), "c": np.array([[441000]], np.float32)},
    ),
    "whole-numbers-into-weights": (
        small("(int64[n, 16] x) => (float[n, 16] y) { f = Cast<to = 1>(x) y = MatMul(f, w) }"),
        {"x": np.arange(32).reshape(2, 16) * 10**5},
    ),
    "norm-between-layers": (
        small(f"{ROWS} {{ h = MatMul(x, w) {NORM} o = Div(h, r) y = MatMul(o, w) }}", eps=1e-12),
        OUTLIERS,
    ),
    "norm-of-silence": (
        small(
            f"{ROWS} {{ h = MatMul(x, w) {NORM} i = Reciprocal(r) o = Mul(h, i) p = Add(o, b) y = MatMul(p, w) }}",
            eps=1e-12,
            b=normal(16),
        ),
        {"x": np.zeros((1, 16), np.float32)},
    ),
    "two-projections-multiplied": (
        small(f"{ROWS} {{ a = MatMul(x, w) b = MatMul(a, w) p = Mul(a, b) y = MatMul(p, w) }}"),
        PIXELS,
    ),
    "gram-matrix": (
        small("(float[n, 16] x) => (float[n, n] y) { h = MatMul(x, w) u = Transpose(h) y = MatMul(h, u) }"),
        PIXELS,
    ),
    "power-spectrum": (
        small(
            f"{ROWS} {{ h = MatMul(x, w) p = Pow(h, square) m = MatMul(p, mel) y = Log(m) }}",
            square=2.0,
            mel=np.abs(normal(16, 16)),
        ),
        PIXELS,
    ),
    "sixteen-bit-sound": (
        small("(float[n, 16] audio) => (float[n, 16] y) { y = MatMul(audio, w) }", w=normal(16, 16)),
        {"audio": np.sign(normal(2, 16)) * 30000},
    ),
    "spectrum-of-unnamed-sound": (
        small(
            f"{ROWS} {{ h = MatMul(x, w) c = Identity(h) p = Mul(c, c) m = MatMul(p, mel) y = Log(m) }}",
            w=normal(16, 16),
            mel=np.abs(normal(16, 16)),
        ),
        {"x": np.sign(normal(2, 16)) * 30000},
    ),
    "exponentials": (
        small(f"{ROWS} {{ h = MatMul(x, w) e = Exp(h) all = ReduceSum(e, last) p = Div(e, all) y = MatMul(p, w) }}"),
        {"x": normal(2, 16) * 8},
    ),
    "large-gain": (
        small(f"{ROWS} {{ h = MatMul(x, w) a = Mul(h, gain) b = Div(a, gain) y = MatMul(b, w) }}", gain=5e4),
        {"x": normal(2, 16)},
    ),
    "tiny-results": (
        small(f"{ROWS} {{ h = MatMul(x, w) l = Sub(h, bias) y = Softplus(l) }}", bias=12.0),
        {"x": normal(2, 16)},
    ),
    "in-a-branch": (
        small(
            f"""{ROWS} {{ h = MatMul(x, w) y = If(yes) <
                then_branch = a () => (float[n, 16] o) {{ {NORM} d = Div(h, r) o = MatMul(d, w) }},
                else_branch = b () => (float[n, 16] o) {{ q = Relu(h) o = MatMul(q, w) }}> }}""",
            yes=True,
            eps=1e-6,
        ),
        OUTLIERS,
    ),
    "in-a-loop": (
        small(
            f"""{ROWS} {{ h = MatMul(x, w) y = Loop(many, yes, h) <
                body = b (int64 i, bool go, float[n, 16] total) => (bool on, float[n, 16] more) {{
                    on = Identity(go) k = MatMul(h, w) more = Add(total, k) }}> }}""",
            many=40,
            yes=True,
        ),
        OUTLIERS,
    ),
    "in-a-function": (
        small(
            f"""{ROWS} {{ a = MatMul(x, w) b = custom.Norm(a) y = MatMul(b, w) }}
            <domain: "custom", opset_import: ["": 17]>
            Norm (h) => (o) {{ eps = Constant<value_float = 1e-6>() {NORM} o = Div(h, r) }}"""
        ),
        OUTLIERS,
    ),
    "old-opset": (
        small(f"{ROWS} {{ h = MatMul(x, w) r = ReduceL2<axes = [1]>(h) o = Div(h, r) y = MatMul(o, w) }}", opset=9),
        OUTLIERS,
    ),
    "masked-scores": (
        small(
            """(float[n, 16] x, int64[n, 16] mask) => (float[n, 16] y) { h = MatMul(x, w) m = Cast<to = 1>(mask)
            off = Mul(m, lowest) a = Add(h, off) p = Softmax(a) y = MatMul(p, w) }""",
            lowest=np.finfo(np.float32).min,
        ),
        {"x": normal(2, 16), "mask": np.arange(32).reshape(2, 16) % 2},
    ),
}


def converted(model, directory, external=None, **options):
    source = save(model, directory / "source", external)
    decisions = prepare(source, EngineOptions(precision="fp16", **options), directory)
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    return source, onnx.load(directory / "model.onnx"), decisions


def error(source, half, inputs):
    (expected,) = onnxruntime.InferenceSession(source).run(None, inputs)
    with np.errstate(all="ignore"):
        (actual,) = ReferenceEvaluator(half).run(None, inputs)
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def share_in_fp16(model):
    sizes = dict.fromkeys((onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16), 0)
    for tensor in model.graph.initializer:
        sizes[tensor.data_type] = sizes.get(tensor.data_type, 0) + math.prod(tensor.dims)
    return sizes[onnx.TensorProto.FLOAT16] / (sizes[onnx.TensorProto.FLOAT16] + sizes[onnx.TensorProto.FLOAT])


def with_stated_rank(model, inputs):
    """ONNX's checker wants the output's."""
    (answer,) = ReferenceEvaluator(model).run(None, inputs)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * answer.ndim)
    )
    return model


@pytest.mark.parametrize("name", HAZARDS)
def test_real_inputs_get_right_answers_with_the_weights_in_fp16(tmp_path, name):
    model, inputs = HAZARDS[name]

    source, half, _ = converted(with_stated_rank(model, inputs), tmp_path)

    assert error(source, half, inputs) < 0.01
    assert share_in_fp16(half) > 0.85


def test_the_layer_after_a_norm_computes_in_fp16_again(tmp_path):
    _, _, decisions = converted(HAZARDS["norm-between-layers"][0], tmp_path)
    assert decisions.fp32_nodes == ["h", "q", "v", "e", "r", "o"]


@pytest.mark.parametrize("external", [None, "data/weights.bin"])
def test_large_weights_are_converted_on_disk_and_the_source_stays_as_it_was(tmp_path, external):
    model = small(
        "(int64[n] ids) => (float[n, 16] y) { e = Gather(table, ids) y = MatMul(e, w) }", table=normal(3000, 16)
    )
    source = save(model, tmp_path / "source", external)
    before = {path: path.read_bytes() for path in source.parent.rglob("*.*")}

    prepare(source, EngineOptions(precision="fp16"), tmp_path)

    (table,) = (t for t in onnx.load(tmp_path / "model.onnx").graph.initializer if t.name == "table")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(table), np.float16(normal(3000, 16)), strict=True)
    assert {path: path.read_bytes() for path in source.parent.rglob("*.*")} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.weights", "source"]


def test_a_weight_beyond_fp16_stays_in_fp32(tmp_path):
    model = small("(int64[n] ids) => (float[n, 16] y) { e = Gather(table, ids) y = MatMul(e, w) }", table=TABLE)
    source, half, _ = converted(model, tmp_path)
    assert error(source, half, {"ids": np.array([1234])}) < 0.01


def test_keep_fp32_fixes_what_only_real_inputs_show(tmp_path):
    inputs = {"x": normal(4, 32) * 300}
    plain, mended = (
        error(*converted(overflowing(), tmp_path, keep_fp32=kept)[:2], inputs) for kept in ([], ["large", "y"])
    )
    assert np.isnan(plain)
    assert mended < 0.01


def layers():
    model = small(
        f"""{ROWS} {{ a = MatMul(x, w) b = Relu(a) c = custom.Block(b, v) y = Gemm(c, u) }}
        <domain: "custom", opset_import: ["": 17]> Block (i, k) => (o) {{ m = MatMul(i, k) o = Tanh(m) }}""",
        v=normal(16, 16) / 3,
        u=normal(16, 16) / 5,
    )
    for node, name in zip(model.graph.node, ("/in/Dense[0]", "/in/Relu", "/block", "/out/Dense"), strict=True):
        node.name = name
    return model


@pytest.mark.parametrize(
    ("patterns", "in_fp32"),
    [
        ([], ""),
        (["Gemm"], "u"),
        (["MatMul"], "vw"),
        (["/in/*"], "w"),
        (["*Dense[?]"], "w"),
        (["/block"], "v"),
        (["Block"], "v"),
    ],
)
def test_keep_fp32_keeps_nodes_and_their_weights(tmp_path, patterns, in_fp32):
    _, half, _ = converted(layers(), tmp_path, keep_fp32=patterns)
    assert "".join(sorted(t.name for t in half.graph.initializer if t.data_type == t.FLOAT)) == in_fp32


@pytest.mark.parametrize(("pattern", "words"), [("Matmul", "did you mean 'MatMul'?"), ("*a" * 100 + "!", "matches no")])
def test_a_pattern_that_matches_nothing_is_refused(tmp_path, pattern, words):
    model = layers()
    model.graph.node[0].name = "a" * 200
    with pytest.raises(FieldFailure) as raised:
        converted(model, tmp_path, keep_fp32=["Gemm", pattern])
    assert raised.value.reason == Reason.INVALID_SPEC
    assert raised.value.field == "spec.build.keepFp32[1]"
    assert words in raised.value.message
