"""Graphs that ONNX Runtime does not load as they are written."""

import numpy as np
import onnx
import onnxruntime
import pytest

from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.graph.opsets import NEWEST_IR, NEWEST_OPSET
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.task import MODEL_FILE
from tests.onnx_models import normal, save, small, unknown_operator
from tests.unit.engine.specs import span

BF16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
WEIGHTS = normal(64, 64) / 8


def layer(opset: int, body: str = "a = Gemm(x, v) y = Tanh(a)", ir_version: int = 10) -> onnx.ModelProto:
    model = small(f"(float[n, 64] x) => (float[n, 64] y) {{ {body} }}", opset, v=WEIGHTS)
    model.ir_version = ir_version
    return model


def in_bf16() -> onnx.ModelProto:
    text = """(bfloat16[n, 64] x) => (bfloat16[n, 64] y) {
        a = MatMul(x, v) wide = Cast<to = 1>(a) active = Tanh(wide) y = Cast<to = 16>(active)
    }"""
    return small(text, v=WEIGHTS.astype(BF16))


def test_the_limits_are_those_of_the_pinned_onnx_runtime():
    onnxruntime.InferenceSession(layer(NEWEST_OPSET, ir_version=NEWEST_IR).SerializeToString())
    for model in (layer(NEWEST_OPSET + 1), layer(NEWEST_OPSET, ir_version=NEWEST_IR + 1)):
        with pytest.raises(Exception, match=f"till opset {NEWEST_OPSET}|IR version: {NEWEST_IR}"):
            onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("external", [None, "weights"])
@pytest.mark.parametrize(("opset", "ir_version"), [(29, 14), (17, 15)])
def test_a_newer_opset_is_measured_and_compared(verify_model, tmp_path, external, opset, ir_version):
    source, x = save(layer(opset, ir_version=ir_version), tmp_path / "source", external), normal(3, 64)

    assert 0 < verify_model(source).measurements.relative_error < 0.005
    np.testing.assert_allclose(OnnxRuntimeSession(source).run({"x": x})["y"], np.tanh(x @ WEIGHTS), atol=1e-5)


def test_a_newer_operator_is_replaced_by_its_definition(tmp_path):
    body = "window = HammingWindow<alpha = 0.75, beta = 0.25>(size) y = Mul(x, window)"
    source = save(small(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}", 29, size=4), tmp_path / "source")

    prepare(source, EngineOptions(), tmp_path)

    for path in (source, tmp_path / MODEL_FILE):
        answer = OnnxRuntimeSession(path).run({"x": np.ones((1, 4), np.float32)})["y"]
        np.testing.assert_allclose(answer, [[0.5, 0.75, 1, 0.75]], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "words"),
    [(layer(29, "[last] y = Log1p(x)"), "Opset 28 has no Log1p at 'last'"), (layer(40), "Only opsets up to 29")],
    ids=["new-operator", "unknown-opset"],
)
def test_what_cannot_be_converted_is_refused_before_the_build(tmp_path, model, words):
    with pytest.raises(Failure) as raised:
        prepare(save(model, tmp_path / "source"), EngineOptions(), tmp_path)
    assert raised.value.reason is Reason.UNSUPPORTED_OPERATOR
    assert words in raised.value.message
    assert raised.value.message.endswith("export it with opset 28 or lower")


def test_a_graph_with_a_plugin_keeps_its_opset(tmp_path):
    prepare(save(layer(29, "y = Frobnicate(x)"), tmp_path / "source"), EngineOptions(), tmp_path)
    assert read_graph(tmp_path / MODEL_FILE).opset_import[0].version == 29


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_bf16_input_with_a_dynamic_axis_gets_a_profile_and_stays_bf16(tmp_path, precision):
    decisions = prepare(save(in_bf16(), tmp_path / "source"), EngineOptions(precision=precision), tmp_path)

    assert decisions.profiles == [{"x": span([1, 64], [8, 64], [4, 64])}]
    graph = read_graph(tmp_path / MODEL_FILE).graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {onnx.TensorProto.BFLOAT16}


@pytest.mark.parametrize("external", [None, "weights"])
def test_bf16_is_computed_in_fp32(tmp_path, external):
    x = normal(3, 64).astype(BF16)
    answer = OnnxRuntimeSession(save(in_bf16(), tmp_path, external)).run({"x": x})["y"]
    np.testing.assert_allclose(answer, np.tanh(x.astype(float) @ WEIGHTS.astype(BF16).astype(float)), atol=1e-5)


def test_bf16_in_a_branch_and_in_attributes(tmp_path):
    text = """(bfloat16[n] x, bool[1] flag) => (bfloat16[n] y) {
        size = Shape(x) ones = ConstantOfShape<value = bfloat16[1] {16256}>(size)
        y = If(flag) <then_branch = a () => (bfloat16[n] p) <bfloat16 three = {16448}> { p = Mul(x, three) },
                      else_branch = b () => (bfloat16[n] q) { q = Add(x, ones) }>
    }"""
    reference, x = OnnxRuntimeSession(save(small(text, 21), tmp_path)), np.array([2, 5], BF16)
    assert [reference.run({"x": x, "flag": np.array([f])})["y"].tolist() for f in (True, False)] == [[6, 15], [3, 6]]


@pytest.mark.parametrize(
    ("model", "reason", "words"),
    [
        (layer(17, "y = Add(x, one)"), Reason.INVALID_GRAPH, "bound to different types"),
        (layer(17, "i = Cast<to = 11>(x) j = Tan(i) y = Cast<to = 1>(j)"), Reason.UNSUPPORTED_OPERATOR, "Tan"),
        (unknown_operator(), Reason.UNSUPPORTED_OPERATOR, "If a TensorRT plugin supplies it"),
    ],
    ids=["invalid", "no-kernel", "plugin"],
)
def test_only_a_plugin_is_a_reason_to_compare_nothing(tmp_path, model, reason, words):
    with pytest.raises(Failure) as raised:
        OnnxRuntimeSession(save(model, tmp_path))
    assert raised.value.reason == reason, raised.value.message
    assert words in raised.value.message, raised.value.message
    assert ("compareOutputs" in raised.value.message) == ("plugin" in words)
