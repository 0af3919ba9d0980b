"""Operands whose type or constancy matters to NVIDIA's parser and compiler."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from enginefleet.api.spec.build import EngineOptions
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.task import MODEL_FILE
from tests.onnx_models import normal, save, small
from tests.unit.engine.onnx.test_build import build
from tests.unit.engine.specs import span


def attention(queries="LayerNormalization(x, gain)", mask="Identity(attention_mask)") -> onnx.ModelProto:
    """As PyTorch exports a layer of BERT."""
    text = f"""(float[n, 2, t, 16] x, bool[n, 1, t, t] attention_mask) => (float[n, 2, t, 16] y) {{
        h = {queries} q = MatMul(h, wq) k = MatMul(h, wk) v = MatMul(h, wv) m = {mask}
        a = Attention<scale = 0.29>(q, k, v, m) y = MatMul(a, wq)
    }}"""
    wq, wk, wv = normal(3, 16, 16) / 6
    return small(text, 23, wq=wq, wk=wk, wv=wv, gain=np.ones(16), open=0.0, shut=float(np.finfo(np.float32).min))


def spectrum(window: str = "hann") -> onnx.ModelProto:
    """The window is most of the weights, so storing it in FP16 would pay."""
    text = f"""(float[n, 512, 1] audio) => (float[n, 7, 65, 2] y) {{
        copy = Identity(hann) y = STFT(audio, step, {window}, length)
    }}"""
    return small(text, hann=np.hanning(128), step=64, length=128)


def in_fp16(model: onnx.ModelProto, directory) -> onnx.GraphProto:
    prepare(save(model, directory / "source"), EngineOptions(precision="fp16"), directory)
    return onnx.shape_inference.infer_shapes(onnx.load(directory / MODEL_FILE), strict_mode=True).graph


def operand_types(graph: onnx.GraphProto, operator: str) -> list[str]:
    """A constant's is in brackets."""
    name_of = TensorProto.DataType.Name
    types = {value.name: name_of(value.type.tensor_type.elem_type) for value in (*graph.input, *graph.value_info)}
    types |= {tensor.name: f"[{name_of(tensor.data_type)}]" for tensor in graph.initializer}
    return [types[name] for node in graph.node if node.op_type == operator for name in node.input if name]


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_attention_builds_and_passes_the_accuracy_check(verify_model, tmp_path, precision):
    options = {"precision": precision, "profiles": [{"x": span([1, 2, 1, 16], [2, 2, 24, 16])}]}
    done = build(tmp_path, attention(), **options)
    assert done.returncode == 0, done.stdout
    assert verify_model(attention(), **options).measurements.relative_error < 0.005


@pytest.mark.parametrize(
    ("changes", "types"),
    [
        ({}, ["FLOAT16"] * 3 + ["BOOL"]),
        ({"mask": "Cast<to = 1>(attention_mask)"}, ["FLOAT16"] * 4),
        ({"mask": "Where(attention_mask, open, shut)"}, ["FLOAT"] * 4),
        ({"queries": "Identity(x)"}, ["FLOAT"] * 3 + ["BOOL"]),
    ],
    ids=["boolean-mask", "float-mask", "fill-beyond-fp16", "scores-of-raw-inputs"],
)
def test_attention_gets_one_type_for_all_its_floats(tmp_path, changes, types):
    assert operand_types(in_fp16(attention(**changes), tmp_path), "Attention") == types


def test_an_stft_with_a_window_builds_in_fp16(tmp_path):
    done = build(tmp_path, spectrum(), precision="fp16")
    assert done.returncode == 0, done.stdout


def test_a_window_behind_an_identity_gets_no_cast_either(tmp_path):
    assert "Cast" not in {node.op_type for node in in_fp16(spectrum("copy"), tmp_path).node}


def test_a_constant_that_nodes_of_both_types_need_is_stored_twice(tmp_path):
    text = """(float[n, 16, 4] x) => (float[n, 16, 4] y) {
        a = InstanceNormalization(x, gain, bias) b = Conv(a, kernel, bias) y = Conv(b, kernel, bias)
    }"""
    graph = in_fp16(small(text, gain=np.ones(16), bias=normal(16), kernel=normal(16, 16, 1) / 4), tmp_path)

    assert operand_types(graph, "InstanceNormalization") == ["FLOAT", "[FLOAT]", "[FLOAT]"]
    assert operand_types(graph, "Conv") == ["FLOAT16", "[FLOAT16]", "[FLOAT16]"] * 2
    assert len(graph.initializer) == 4


def test_a_parameter_keeps_its_type_beside_data_in_fp16(tmp_path):
    text = """(float[n, 8, 16] x) => (float[n, 16, 16] y) {
        a = MatMul(x, w) b = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(a, roi, scales)
        y = MatMul(b, w)
    }"""
    graph = in_fp16(small(text, roi=[0.0, 0.0, 0.0, 1.0, 1.0, 1.0], scales=[1.0, 2.0, 1.0]), tmp_path)
    assert operand_types(graph, "Resize") == ["FLOAT16", "[FLOAT]", "[FLOAT]"]
