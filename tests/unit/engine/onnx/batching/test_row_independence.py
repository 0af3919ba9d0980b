"""Proving from a graph that the rows of a batch do not affect each other."""

import pytest

from enginefleet.api.interface import BatchingStatus
from enginefleet.api.spec.build import EngineOptions, TritonOptions
from enginefleet.engine.onnx.batching.row_independence import why_rows_mix
from enginefleet.engine.onnx.interface import describe_interface
from enginefleet.engine.onnx.prepare import analyse
from enginefleet.engine.task import BuildDecisions, Network
from tests.onnx_models import normal, save, small
from tests.unit.engine.specs import span, tensor

CONSTANTS = {
    "tall": [-1, 16],
    "heads": [0, 0, 4, 4],
    "far": [10**9],
    "near": [-(10**9)],
    "shift": [1, 0, 0, -1, 0, 0],
    "token": normal(1, 1, 16),
    "gates": normal(1, 64, 16),
}
SIZES = "s = Shape(x) n = Gather(s, zero) ns = Gather(s, first) t = Gather(s, one)"
LOOP = """y = Loop({trips}, "", x) <body = b (int64 i, bool go, float[?, ?, 16] a) => (bool on, float[?, ?, 16] c) {{
    on = Identity(go) {body} }}>"""
BRANCH = """y = If({on}) <then_branch = a () => (float[?, ?, 16] r) {{ r = Neg(x) }},
    else_branch = b () => (float[?, ?, 16] r) {{ {body} }}>"""
SCAN = """y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [{0}], scan_output_axes = [{0}],
    body = b (float[?, 16] a) => (float[?, 16] c) {{ c = Softmax<axis = {1}>(a) }}>"""
BEST = "r = Range(zero, n, one) m = ReduceMax<axes = [2], keepdims = 0>(x) best = ArgMax<axis = 1, keepdims = 0>(m)"
OWN = BEST + " f = Reshape(x, tall) start = Mul(r, {by}) i = Add(best, start)"
COLUMNS = BEST + " u = Unsqueeze(r, last) v = Unsqueeze(best, last)"
LONG = "long = Greater(t, two)"

APART = {
    "attention": "k = Transpose<perm = [0, 2, 1]>(x) a = MatMul(x, k) p = Softmax(a) y = MatMul(p, x)",
    "heads": 'h = Reshape(x, heads) a = Einsum<equation = "bthd,buhd->bhtu">(h, h) y = ReduceMax<axes = [1]>(a)',
    "merged-with-time": "f = Reshape(x, tall) h = Gemm(f, w) y = Reshape(h, s)",
    "merged-behind-time": """u = Transpose<perm = [1, 0, 2]>(x) us = Shape(u) f = Reshape(u, tall) h = Gemm(f, w)
        v = Reshape(h, us) y = Transpose<perm = [1, 0, 2]>(v)""",
    "class-token": "to = Concat<axis = 0>(ns, second, second) c = Expand(token, to) y = Concat<axis = 1>(c, x)",
    "divided-by-length": "f = Cast<to = 1>(t) y = Div(x, f)",
    "sliced-to-the-end": "y = Slice(x, first, far)",
    "recurrent": """u = Transpose<perm = [1, 0, 2]>(x) all, h = LSTM<hidden_size = 16>(u, gates, gates)
        y = Squeeze(h, first)""",
    "own-row-by-flat-index": f"{OWN.format(by='t')} y = Gather(f, i)",
    "own-row-by-coordinates": f"{COLUMNS} c = Concat<axis = 1>(u, v) y = GatherND(x, c)",
    "noise": "z = RandomNormalLike(x) y = Add(x, z)",
    "loop": LOOP.format(trips="t", body="c = MatMul(a, w)"),
    "branch": f"{LONG} " + BRANCH.format(on="long", body="r = Softmax(x)"),
    "scan": SCAN.format(1, 1),
}
MIXED = {
    "maximum": ("m = ReduceMax(x) y = Min(x, m)", "ReduceMax 'm' works across the first axis"),
    "mean-by-negative-axis": ("m = ReduceMean<axes = [-3]>(x) y = Sub(x, m)", "ReduceMean"),
    "softmax": ("y = Softmax<axis = 0>(x)", "Softmax"),
    "after-a-transpose": ("u = Transpose(x) p = Softmax(u) y = Transpose(p)", "Softmax"),
    "after-a-merge": ("f = Reshape(x, tall) c = CumSum(f, zero) y = Reshape(c, s)", "CumSum"),
    "reshaped-for-transposed": ("u = Transpose<perm = [1, 0, 2]>(x) y = Reshape(u, s)", "Reshape"),
    "norm": ("y = MeanVarianceNormalization<axes = [0, 1]>(x)", "MeanVarianceNormalization"),
    "reversed": ("y = Slice(x, last, near, first, last)", "Slice"),
    "shifted": ("y = Pad(x, shift)", "Pad"),
    "sorted": ("y, i = TopK<axis = 0>(x, ns)", "number of rows"),
    "first-row": ("r = Gather(x, zero) y = Add(x, r)", "Gather"),
    "pairs": ('y = Einsum<equation = "btd,ctd->btd">(x, x)', "Einsum"),
    "time-taken-for-batch": ("y = LSTM<hidden_size = 16>(x, gates, gates)", "LSTM"),
    "divided-by-rows": ("f = Cast<to = 1>(n) y = Div(x, f)", "the number of rows enters the answer"),
    "numbered-rows": (
        "r = Range(zero, n, one) f = Cast<to = 1>(r) u = Transpose(x) a = Add(u, f) y = Transpose(a)",
        "place in the batch",
    ),
    "other-row-by-flat-index": (f"{OWN.format(by='one')} y = Gather(f, i)", "place in the batch"),
    "other-row-by-coordinates": (
        f"{COLUMNS} c = Concat<axis = 1>(v, u) y = GatherND(x, c)",
        "place in the batch",
    ),
    "row-numbers": ("r = Range(zero, n, one) y = Cast<to = 1>(r)", "place in the batch"),
    "rows-second": ("y = Transpose<perm = [1, 0, 2]>(x)", "output 'y' does not have one row for each"),
    "plugin": ("y = custom.Frobnicate(x)", "not known whether Frobnicate"),
    "in-a-loop": (LOOP.format(trips="t", body="c = Softmax<axis = 0>(a)"), "Softmax"),
    "loop-over-rows": (LOOP.format(trips="n", body="c = MatMul(a, w)"), "how often Loop"),
    "in-a-branch": (f"{LONG} " + BRANCH.format(on="long", body="r = Softmax<axis = 0>(x)"), "Softmax"),
    "branch-on-rows": ("many = Greater(n, two) " + BRANCH.format(on="many", body="r = Abs(x)"), "number of rows"),
    "in-a-scan": (SCAN.format(1, 0), "Softmax"),
    "scan-over-rows": (SCAN.format(0, 1), "Scan"),
}
NETWORK = Network(inputs=[tensor("x", -1, 4)], outputs=[tensor("y", -1, 4)])
DECISIONS = BuildDecisions(profiles=[{"x": span([1, 4], [8, 4])}], derived_inputs=["x"])


def saved(body, directory, opset=17):
    return save(small(f"(float[?, ?, 16] x) => (float[] y) {{ {SIZES} {body} }}", opset, **CONSTANTS), directory)


def reason(path):
    with analyse(path, EngineOptions()) as analysis:
        return why_rows_mix(analysis.model, analysis.axes)


@pytest.mark.parametrize("name", APART)
def test_independent_rows_are_recognized(tmp_path, name):
    assert reason(saved(APART[name], tmp_path)) is None


@pytest.mark.parametrize("name", MIXED)
def test_the_node_that_mixes_rows_is_named(tmp_path, name):
    body, words = MIXED[name]
    assert words in reason(saved(body, tmp_path))


def test_an_old_softmax_works_across_every_later_axis(tmp_path):
    body = "u = Transpose<perm = [1, 2, 0]>(x) p = Softmax<axis = 1>(u) y = Transpose<perm = [2, 0, 1]>(p)"
    assert [bool(reason(saved(body, tmp_path, opset))) for opset in (11, 13)] == [True, False]


def test_inputs_whose_first_axes_have_different_names_are_still_batched(tmp_path):
    model = small("(float[a, 16] x, float[b, 16] z) => (float[a, 16] y, float[b, 16] v) { y = Neg(x) v = Abs(z) }")
    assert reason(save(model, tmp_path)) is None


@pytest.mark.parametrize(
    ("mixing", "agree", "enabled", "batch", "words"),
    [
        (None, True, True, 8, None),
        ("Softmax 'p' works across the first axis", True, True, 0, "Softmax 'p' works across the first axis"),
        (None, False, True, 0, "on samples, a row's answer depends on the other rows"),
        (None, True, False, 8, "triton.dynamicBatching.enabled is false"),
    ],
)
def test_graph_samples_and_spec_must_all_allow_dynamic_batching(mixing, agree, enabled, batch, words):
    options = TritonOptions(dynamic_batching={"enabled": enabled})
    interface = describe_interface(NETWORK, DECISIONS.replace(why_rows_mix=mixing), options, lambda: agree)
    assert interface.max_batch_size == batch
    assert interface.joining == BatchingStatus(enabled=not words, reason=words)
    assert interface.derived_inputs == ["x"]
