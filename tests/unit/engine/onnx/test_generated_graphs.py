"""`prepare` on chains of random blocks, each of which takes and gives [batch, time, 4]."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from enginefleet.api.spec.build import EngineOptions
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.profiles.from_spec import CORNERS
from tests.onnx_models import normal, save, small

CONSTANTS = {
    "square": normal(4, 4) / 2,
    "kernel": normal(4, 4, 3) / 3,
    "table": normal(600, 4),
    "tall": [-1, 4],
    "end": [2**62],
    "start": [-(2**62)],
}
TURN = "Transpose<perm = [0, 2, 1]>"


def block(text, **choices):
    """In `text`, IN and OUT are the block's ends, and names that start with _ are its own."""
    return st.fixed_dictionaries({name: st.sampled_from(among) for name, among in choices.items()}).map(
        lambda chosen: text.format(**chosen)
    )


def along(text, **choices):
    """It works along any one axis of the tensor, in any order of the axes."""
    orders = [([0, 1, 2], [0, 1, 2]), ([1, 0, 2], [1, 0, 2]), ([2, 0, 1], [1, 2, 0])]
    return block(
        f"_i = Transpose<perm = {{order[0]}}>(IN) _a = Constant<value_ints = [{{axis}}]>() {text}"
        " OUT = Transpose<perm = {order[1]}>(_o)",
        order=orders,
        axis=range(-3, 3),
        **choices,
    )


BLOCKS = st.one_of(
    block("_m = MatMul(IN, square) OUT = Tanh(_m)"),
    block(f"_k = {TURN}(IN) _s = MatMul(IN, _k) _p = Softmax(_s) OUT = MatMul(_p, IN)"),
    block(
        f"_t = {TURN}(IN) _c = Conv<strides = [{{by}}], pads = [{{pad}}, {{pad}}]>(_t, kernel) OUT = {TURN}(_c)",
        by=[1, 2, 3],
        pad=[0, 1],
    ),
    block(
        f"""_t = {TURN}(IN) _d = AveragePool<kernel_shape = [{{by}}], strides = [{{by}}]>(_t)
        _b = Constant<value_floats = [1.0, 1.0, {{by}}.0]>() _u = Resize(_d, "", _b) _s = Add(_t, _u)
        OUT = {TURN}(_s)""",
        by=[2, 4],
    ),
    block(
        """_t = Shape<start = 1, end = 2>(IN) _n = Constant<value_ints = [{rows}]>() _r = Slice(table, first, _n)
        _p = Slice(_r, first, _t) OUT = Add(IN, _p)""",
        rows=[50, 600],
    ),
    block("OUT = Concat<axis = 1>(IN, IN)"),
    block("_s = Shape(IN) _f = Reshape(IN, tall) _p = Softmax<axis = {axis}>(_f) OUT = Reshape(_p, _s)", axis=[0, 1]),
    block("_s = Shape(IN) _t = Transpose<perm = {to}>(IN) OUT = Reshape(_t, _s)", to=[[0, 2, 1], [1, 0, 2]]),
    along("_o = {kind}<axis = {axis}>(_i)", kind=["Softmax", "LpNormalization"]),
    along("_m = Reduce{kind}<axes = [{axis}]>(_i) _o = Sub(_i, _m)", kind=["Max", "Mean"]),
    along("_x = Squeeze(_a) _o = CumSum(_i, _x)"),
    along("_o = Slice(_i, last, start, _a, last)"),
    along("_g = Gather<axis = {axis}>(_i, last) _o = Add(_i, _g)"),
    along("_s = Shape(_i) _n = Gather(_s, _a) _f = Cast<to = 1>(_n) _o = Div(_i, _f)"),
)


def chained(blocks, axes):
    body = [
        text.replace("IN", f"x{index}")
        .replace("OUT", f"x{index + 1}")
        .replace("(_", "( _")
        .replace(" _", f" b{index}_")
        for index, text in enumerate(f" {text}" for text in blocks)
    ]
    signature = f"(float[{axes}, 4] x0) => (float[?, ?, 4] x{len(blocks)})"
    return small(f"{signature} {{ {' '.join(body)} }}", **CONSTANTS)


@pytest.mark.parametrize("examples", [25, pytest.param(60, marks=pytest.mark.long)])
def test_every_derived_corner_runs_and_batched_rows_are_independent(examples):
    chains = given(st.lists(BLOCKS, min_size=1, max_size=4), st.sampled_from(["batch, time", "?, ?"]))
    so_many = settings(max_examples=examples, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    so_many(chains(check_chain))()


def check_chain(blocks, axes):
    with tempfile.TemporaryDirectory() as directory:
        source = save(chained(blocks, axes), Path(directory, "source"))
        decisions = prepare(source, EngineOptions(precision="fp16"), Path(directory))
        onnx.checker.check_model(Path(directory, "model.onnx"), full_check=True)
        session = onnxruntime.InferenceSession(source)

    def answer(x):
        return session.run(None, {"x0": x})[0]

    (profile,) = decisions.profiles
    assert profile["x0"].max[0] == 8
    for shape in [getattr(profile["x0"], corner) for corner in CORNERS] + [odd["x0"] for odd in decisions.between]:
        answer(normal(*shape))
    if decisions.why_rows_mix is None:
        rows = normal(3, *profile["x0"].opt[1:]) * np.float32([1, 30, 0.1]).reshape(3, 1, 1)
        alone = np.concatenate([answer(row[np.newaxis]) for row in rows])
        np.testing.assert_allclose(answer(rows), alone, rtol=1e-3, atol=1e-3)
