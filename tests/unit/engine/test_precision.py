import numpy as np
import onnx
import pytest

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.accuracy import relative_error
from enginefleet.engine.graph import check_model
from enginefleet.engine.precision import convert_to_fp16
from enginefleet.engine.reference import Reference
from tests.onnx_models import dense, normal, parse, save

SIGNATURE = "g (float[n, 32] x) => (float[n, 32] y)"
BRANCHES = """{SIGNATURE} {{
    always = Constant<value = bool {{1}}>()
    a = Relu(x) b = Tanh(a)
    y = If(always) <then_branch = t () => (float[n, 32] r) {{ {body} }},
                    else_branch = e () => (float[n, 32] s) {{ s = Neg(x) }}>
}}"""
GRAPHS = {
    "dense": dense(),
    "branch-reads-outer-values": parse(BRANCHES.format(SIGNATURE=SIGNATURE, body="r = Add(b, x)")),
    "fp32-operator-in-a-branch": parse(BRANCHES.format(SIGNATURE=SIGNATURE, body="q = Neg(x) r = Max(b, q)")),
    "fp32-operator": parse(f"{SIGNATURE} {{ a = Neg(x) b = Max(a, x) y = Tanh(b) }}"),
    "plain-constant": parse(f"{SIGNATURE} {{ c = Constant<value_float = 0.3>() y = Mul(x, c) }}"),
    "function": parse(
        f"""{SIGNATURE} {{ y = custom.Third(x) }}
        <domain: "custom", opset_import: ["": 17]>
        Third (a) => (b) {{ c = Constant<value = float {{0.3}}>() b = Mul(a, c) }}"""
    ),
}


def converted(model, directory, external=None):
    source = save(model, directory / "source", external)
    return source, convert_to_fp16(source, directory)


@pytest.mark.parametrize("name", GRAPHS)
def test_the_copy_is_valid_takes_the_same_inputs_and_answers_nearly_alike(tmp_path, name):
    source, half = converted(GRAPHS[name], tmp_path)

    onnx.checker.check_model(half, full_check=True)
    assert check_model(half) == check_model(source)
    expected, actual = (Reference(path).run({"x": normal(4, 32)})["y"] for path in (source, half))
    assert actual.dtype == np.float32
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("external", [None, "data/weights.bin"])
def test_weights_become_fp16_and_the_source_stays_as_it_was(tmp_path, external):
    source = save(dense(), tmp_path / "source", external)
    before = {path: path.read_bytes() for path in source.parent.rglob("*.*")}

    (weight,) = onnx.load(convert_to_fp16(source, tmp_path)).graph.initializer

    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), np.float16(normal(32, 16) / 8), strict=True)
    assert {path: path.read_bytes() for path in source.parent.rglob("*.*")} == before


@pytest.mark.parametrize("value", [1e5, -1e5, 1e20])
def test_a_weight_beyond_fp16_is_refused_though_no_sample_might_touch_it(tmp_path, value):
    table = normal(30000, 4)
    table[12345, 0] = value
    model = parse("g (int64[n] ids) => (float[n, 4] y) { y = Gather(table, ids) }", table=table)
    with pytest.raises(Failure) as raised:
        converted(model, tmp_path)
    assert raised.value.reason is Reason.ACCURACY_LOSS
    assert f"tensor 'table' holds {value:g}, and FP16 ends at 65504" in raised.value.message


def test_a_constant_node_counts_as_a_weight(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { c = Constant<value = float[2] {1, 70000}>() y = Mul(x, c) }")
    with pytest.raises(Failure, match="tensor 'c' holds 70000"):
        converted(model, tmp_path)


@pytest.mark.parametrize("fill", [np.float32(-1e9), np.array([0, np.finfo(np.float32).min] * 16, np.float32)])
def test_a_masks_fill_is_clamped_and_logged(tmp_path, fill, capsys):
    _, half = converted(parse(f"{SIGNATURE} {{ a = Add(x, fill) y = Softmax(a) }}", fill=np.array(fill)), tmp_path)
    assert onnx.numpy_helper.to_array(onnx.load(half).graph.initializer[0]).min() == -65504
    assert "Clamped: tensor 'fill'" in capsys.readouterr().out


def test_a_large_weight_that_stays_in_fp32_is_no_fault(tmp_path):
    _, half = converted(parse(f"{SIGNATURE} {{ y = Min(x, top) }}", top=np.full(32, 1e6, np.float32)), tmp_path)
    assert onnx.numpy_helper.to_array(onnx.load(half).graph.initializer[0]).max() == 1e6
