"""Optimization profiles that are derived from a graph, wholly or in part."""

import json
import re

import numpy as np
import pytest

from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import analyse, decide
from enginefleet.engine.profiles.from_spec import CORNERS
from tests.onnx_models import dense, encoder, normal, save, small
from tests.unit.engine.specs import span


def positioned(body, rows=77, **weights):
    """`body` makes `places`, the position of each token."""
    return small(
        f"""(int64[n, t] ids) => (float[n, t, 16] y) {{
            e = Gather(words, ids) s = Shape(ids) t = Gather(s, one) ts = Gather(s, second) {body}
            p = Gather(table, places) y = Add(e, p) }}""",
        words=normal(50, 16),
        table=normal(rows, 16),
        **weights,
    )


def counted(rows=77):
    return positioned("places = Range(zero, t, one)", rows)


def decoder(labels=("past", "new", "all")):
    return small(
        """(float[n, 2, {}, 16] cache, float[n, 2, {}, 16] x, int64[n, {}] mask) => (float[n, 2, ?, 16] y) {{
            k = Concat<axis = -2>(cache, x) m = Cast<to = 1>(mask) u = Unsqueeze(m, spread) h = Mul(k, u)
            s = Shape(k) t = Gather(s, two) r = Range(zero, t, one) p = Gather(table, r) y = Add(h, p) }}""".format(
            *labels
        ),
        spread=[1, 3],
        table=normal(200, 16),
    )


def hourglass(levels, signature="float[n, 1, h, w] image"):
    down = " ".join(f"d{i + 1} = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d{i})" for i in range(levels))
    return small(
        f"""({signature}) => (float[?, 2, ?, ?] y) {{
            d0 = Relu(image) {down} up = Resize(d{levels}, "", by) y = Concat<axis = 1>(image, up) }}""",
        by=[1.0, 1, 2**levels, 2**levels],
    )


DERIVED = {
    "rows": (dense(), {"x": ([1, 32], [8, 32])}),
    "no-limit": (encoder(), dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ([1, 1], [8, 512]))),
    "range": (counted(), {"ids": ([1, 1], [8, 77])}),
    "long-table": (counted(2048), {"ids": ([1, 1], [8, 2048])}),
    "sliced-buffer": (
        positioned("places = Slice(buffer, first, ts, second)", 300, buffer=np.arange(300)[None]),
        {"ids": ([1, 1], [8, 300])},
    ),
    "counted-past-padding": (
        positioned(
            "pad = Equal(ids, one) real = Not(pad) m = Cast<to = 7>(real) c = CumSum(m, one) places = Add(c, one)"
        ),
        {"ids": ([1, 1], [8, 75])},
    ),
    "in-a-function": (
        small(
            """(float[?, ?, 16] x) => (float[?, ?, 16] y) { y = custom.Place(x, table) }
            <domain: "custom", opset_import: ["": 17]> Place (a, rows) => (b) {
                t = Shape<start = 1, end = 2>(a) z = Constant<value_ints = [0]>()
                p = Slice(rows, z, t) b = Add(a, p) }""",
            table=normal(99, 16),
        ),
        {"x": ([1, 1, 16], [8, 99, 16])},
    ),
    "in-a-branch": (
        small(
            """(float[n, t, 16] x, bool[1] flag) => (float[n, t, 16] y) { y = If(flag) <
                then_branch = a () => (float[n, t, 16] r) { r = Neg(x) },
                else_branch = b () => (float[n, t, 16] r) {
                    t = Shape<start = 1, end = 2>(x) p = Slice(table, first, t) r = Add(x, p) }> }""",
            table=normal(40, 16),
        ),
        {"x": ([1, 1, 16], [8, 40, 16]), "flag": ([1], [1])},
    ),
    "past-plus-new": (
        decoder(),
        {"cache": ([1, 2, 0, 16], [8, 2, 100, 16]), "x": ([1, 2, 1, 16], [8, 2, 100, 16]), "mask": ([1, 1], [8, 200])},
    ),
    "unnamed-past": (
        decoder("???"),
        {"cache": ([1, 2, 0, 16], [8, 2, 100, 16]), "x": ([1, 2, 1, 16], [8, 2, 100, 16]), "mask": ([1, 1], [8, 200])},
    ),
    "one-name-for-all": (
        decoder("ttt"),
        {"cache": ([1, 2, 0, 16], [8, 2, 100, 16]), "x": ([1, 2, 1, 16], [8, 2, 100, 16]), "mask": ([1, 1], [8, 200])},
    ),
    "mask-read-by-coordinates": (
        small(
            """(float[n, p] cache, float[n, t] x, float[n, all] mask) => (float[n, ?] y) {
                k = Concat<axis = 1>(cache, x) s = Shape(k) n = Gather(s, zero) both = Gather(s, one)
                rows = Range(zero, n, one) r = Unsqueeze(rows, last) places = Range(zero, both, one)
                a = Expand(r, s) b = Expand(places, s) u = Unsqueeze(a, last) v = Unsqueeze(b, last)
                c = Concat<axis = -1>(u, v) m = GatherND(mask, c) y = Mul(k, m) }"""
        ),
        {"cache": ([1, 0], [8, 512]), "x": ([1, 1], [8, 512]), "mask": ([1, 1], [8, 1024])},
    ),
    "stride-64": (hourglass(6), {"image": ([1, 1, 64, 64], [8, 1, 640, 640])}),
    "stride-256": (hourglass(8, "float[?, 1, ?, ?] image"), {"image": ([1, 1, 256, 256], [8, 1, 768, 768])}),
    "patches-fix-every-axis": (
        small(
            """(float[n, c, h, v] pixels) => (float[n, 16, 196] y) {
                p = Conv<strides = [16, 16]>(pixels, kernel) f = Reshape(p, flat) y = Add(f, places) }""",
            kernel=normal(16, 3, 16, 16),
            flat=[0, 16, -1],
            places=normal(16, 196),
        ),
        {"pixels": ([1, 3, 224, 224], [8, 3, 224, 224])},
    ),
    "sound": (
        small(
            "(float[n, 1, t] audio) => (float[n, 2, u] y) { y = Conv<strides = [160]>(audio, k) }", k=normal(2, 1, 400)
        ),
        {"audio": ([1, 1, 1600], [8, 1, 160000])},
    ),
    "sound-whose-axis-is-called-a-length": (
        small("(float[n, sequence_length] input_values) => (float[n, t] y) { y = Relu(input_values) }"),
        {"input_values": ([1, 1600], [8, 160000])},
    ),
    "time-first": (
        small("(float[time, batch, 16] x) => (float[time, batch, 16] y) { y = MatMul(x, w) }"),
        {"x": ([1, 1, 16], [512, 8, 16])},
    ),
    "batch-of-one-baked-in": (
        small("(float[n, 4, 4] x) => (float[1, 16] y) { f = Reshape(x, flat) y = MatMul(f, w) }", flat=[1, -1]),
        {"x": ([1, 4, 4], [1, 4, 4])},
    ),
    "old-opset": (
        small("(float[n, t] x) => (float[n, 5] y) { y, i = TopK<k = 5>(x) }", opset=9),
        {"x": ([1, 5], [8, 512])},
    ),
    "limit-that-only-running-shows": (
        small(
            """(float[n, t] x) => (float[t] y) {
                s = Shape(x) t = Gather(s, one) r = Range(zero, t, one) y = GatherElements(table, r) }""",
            table=normal(300),
        ),
        {"x": ([1, 1], [8, 300])},
    ),
}


def decided(model, directory, **options):
    path, options = save(model, directory), EngineOptions(**options)
    with analyse(path, options) as analysis:
        return decide(analysis, options)


def refusal(model, directory, **options):
    with pytest.raises(FieldFailure) as raised:
        decided(model, directory, **options)
    return raised.value


@pytest.mark.parametrize("name", DERIVED)
def test_a_profile_is_derived_and_runs_at_its_corners_and_between(tmp_path, name):
    model, expected = DERIVED[name]

    decisions = decided(model, tmp_path)

    (profile,) = decisions.profiles
    assert {name: (shapes.min, shapes.max) for name, shapes in profile.items()} == expected
    path = tmp_path / "model.onnx"
    sampler, reference = Sampler(read_graph(path), check_onnx_file(path), []), OnnxRuntimeSession(path)
    for shapes in [{name: getattr(r, corner) for name, r in profile.items()} for corner in CORNERS] + decisions.between:
        reference.run(sampler.generated_at(shapes))


def test_shapes_between_the_corners_are_odd_where_they_may_be(tmp_path):
    assert decided(counted(), tmp_path).between == [{"ids": [1, 11]}, {"ids": [3, 29]}, {"ids": [7, 59]}]


def test_max_batch_size_sets_the_batch_of_a_derived_profile(tmp_path):
    assert decided(counted(), tmp_path, max_batch_size=32).profiles == [{"ids": span([1, 1], [32, 77])}]


def test_lengths_shrink_if_a_tensor_would_exceed_tensorrts_limit(tmp_path):
    model = small(
        """(float[n, t, 1] x) => (float[n, t, 1] y) {
            u = Transpose<perm = [0, 2, 1]>(x) a = Mul(x, u) y = GlobalMaxPool(a) }"""
    )
    assert decided(model, tmp_path, max_batch_size=65536).profiles[0]["x"].max == [65536, 128, 1]


def test_a_partial_profile_is_completed_from_what_it_gives(tmp_path):
    written = {"cache": span([2, 2, 3, 16], [5, 2, 150, 16]), "x": span([2, 2, 1, 16], [5, 2, 4, 16])}

    decisions = decided(decoder(), tmp_path, profiles=[written])

    assert decisions.profiles == [written | {"mask": span([2, 4], [5, 154])}]
    assert decisions.derived_inputs == ["mask"]


def test_axes_are_derived_from_a_given_axis_that_is_their_sum(tmp_path):
    written = {"mask": span([1, 8], [2, 51]), "x": span([1, 2, 1, 16], [2, 2, 1, 16])}
    assert decided(decoder(), tmp_path, profiles=[written]).profiles[0]["cache"] == span([1, 2, 7, 16], [2, 2, 50, 16])


@pytest.mark.parametrize(
    ("model", "profile"),
    [
        (counted(), {"*": span([1, 1], [2, 78], [1, 8])}),
        (DERIVED["counted-past-padding"][0], {"*": span([1, 1], [2, 100], [1, 8])}),
        (DERIVED["limit-that-only-running-shows"][0], {"*": span([1, 1], [2, 301], [1, 8])}),
        (hourglass(5), {"*": span([1, 1, 32, 32], [1, 1, 100, 100], [1, 1, 64, 64])}),
        (decoder(), {"cache": span([1, 2, 1, 16], [1, 2, 200, 16])}),
        (encoder(), {"*": span([1, 4], [1, 8]), "attention_mask": span([1, 4], [1, 9])}),
    ],
)
def test_a_profile_that_the_graph_cannot_run_is_refused_with_one_that_can_be_pasted(tmp_path, model, profile):
    failure = refusal(model, tmp_path, profiles=[profile])

    assert failure.reason == Reason.INVALID_PROFILE
    assert failure.field == "spec.build.profiles[0]"
    pasted = json.loads(failure.message.partition("that the graph runs: ")[2])
    assert decided(model, tmp_path, profiles=pasted).derived_inputs == []


def test_a_long_error_of_onnx_runtime_is_cut_between_words(tmp_path):
    model = small("(float[n, t] x) => (float[1] y) { y = GatherElements(table, far) }", table=normal(3), far=[7])
    model.graph.node[0].name = " ".join(["abcdefghijklmnopqrstuvwxyz"] * 20)

    assert re.search(r" with: \.\.\. (abcdefghijklmnopqrstuvwxyz|Status Message)", refusal(model, tmp_path).message)


def test_an_axis_that_broadcasts_may_be_written_as_one(tmp_path):
    model = small("(float[n, t] x, float[n, u] gain) => (float[n, t] y) { y = Mul(x, gain) }")
    written = {"x": span([1, 1], [4, 90]), "gain": span([1, 1], [4, 1])}
    assert decided(model, tmp_path, profiles=[written]).profiles == [written]


def test_where_no_shapes_run_the_message_has_a_profile_to_start_from(tmp_path):
    model = small("(float[n, t] x) => (float[1] y) { y = GatherElements(table, far) }", table=normal(3), far=[7])

    failure = refusal(model, tmp_path)

    assert failure.reason is Reason.MISSING_OPTIMIZATION_PROFILE
    pasted = json.loads(failure.message.partition("to start from: ")[2])
    assert decided(model, tmp_path, profiles=pasted).profiles[0]["x"].max == [8, 512]


def test_a_graph_with_a_plugin_gets_its_profile_from_the_analysis_alone(tmp_path):
    model = counted()
    model.graph.node.add(op_type="Frobnicate", domain="custom", input=["y"], output=["z"])
    model.graph.output[0].name = "z"

    decisions = decided(model, tmp_path)

    assert decisions.profiles[0]["ids"].max == [8, 77]
    assert "Frobnicate" in decisions.why_rows_mix
    assert refusal(model, tmp_path, profiles=[{"*": span([1, 1], [1, 78])}]).reason is Reason.INVALID_PROFILE
