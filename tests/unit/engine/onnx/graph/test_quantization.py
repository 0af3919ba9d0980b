"""Graphs as ONNX Runtime's own quantizer writes them."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from e2e.simulation import gpus, host
from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from enginefleet.engine.onnx.graph.quantized_biases import with_float_biases
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.engine.task import MODEL_FILE
from tests.onnx_models import normal, parse, save, small
from tests.unit.engine.specs import task

IMAGES = {"image": normal(4, 16, 8, 8)}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}}


def float_export(directory: Path) -> Path:
    model = parse(
        """g (float[n, 16, 8, 8] image) => (float[n, 32] y) {
            [stem] wide = Conv<pads = [1, 1, 1, 1]>(image, kernel, offset)
            active = Relu(wide)
            flat = Flatten(active)
            [head] y = Gemm(flat, classes, bias)
        }""",
        kernel=normal(16, 16, 3, 3) / 12,
        offset=normal(16),
        classes=normal(1024, 32) / 32,
        bias=normal(32),
    )
    model.opset_import.pop()
    model.opset_import[0].version = 13
    return save(model, directory / "float")


def quantized(directory: Path, **options) -> Path:
    batches = iter([IMAGES])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(float_export(directory), path := directory / "model.onnx", reader, **options)
    return path


def refusal(path: Path) -> str:
    with pytest.raises(Failure) as raised:
        check_onnx_file(path)
    assert raised.value.reason is Reason.UNSUPPORTED_QUANTIZATION
    assert "float export" in raised.value.message
    return raised.value.message


@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"use_external_data_format": True}], ids=str)
def test_an_int32_bias_becomes_floats_and_the_answer_stays(tmp_path, options):
    original = quantized(tmp_path, **SYMMETRIC, **options)
    model = read_graph(original)
    assert check_onnx_file(original)

    adapted = with_float_biases(model, tmp_path)

    assert adapted is not model
    assert with_float_biases(adapted, tmp_path) is adapted
    assert onnx.TensorProto.INT32 not in {tensor.data_type for tensor in adapted.graph.initializer}
    onnx.save(adapted, saved := tmp_path / "adapted.onnx")
    onnx.checker.check_model(saved, full_check=True)
    before, after = (OnnxRuntimeSession(path).run(IMAGES)["y"] for path in (original, saved))
    assert np.linalg.norm(after - before) < 0.002 * np.linalg.norm(before)


def build(source: Path, **revision) -> subprocess.CompletedProcess[str]:
    (directory := source.parent / "job").mkdir()
    return subprocess.run(
        [sys.executable, "-m", "enginefleet.engine.onnx.build"],
        input=task(source.parent, **revision).model_dump_json(),
        cwd=directory,
        env=os.environ | host.environment(directory, gpus.Fixture((gpus.l4(),))),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("options", "precision"),
    [({}, None), ({"per_channel": True}, "fp16"), ({"op_types_to_quantize": ["Conv"]}, "fp16")],
    ids=["per-tensor", "per-channel-with-fp16", "in-part-with-fp16"],
)
def test_a_quantized_graph_builds_and_passes_the_accuracy_check(verify_model, tmp_path, options, precision):
    source = quantized(tmp_path, **SYMMETRIC, **options)
    done = build(source, engine={"precision": precision})
    assert done.returncode == 0, done.stdout + done.stderr
    assert verify_model(source, precision=precision).interface.joining.enabled


def with_a_shared_scalar(directory: Path) -> Path:
    """PyTorch stores a constant once, however many layers use it."""
    model = small(
        """(float[n, 16] x) => (float[n, 16] y) {
            a = MatMul(x, w) b = Mul(a, half) c = MatMul(b, w) d = Mul(c, half) e = Add(d, half) y = MatMul(e, w)
        }""",
        half=0.5,
    )
    model.opset_import.pop()
    batches = iter([{"x": normal(256, 16) * 1.5}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"op_types_to_quantize": ["Add", "MatMul", "Mul"], **SYMMETRIC}
    quantize_static(save(model, directory / "float"), path := directory / "model.onnx", reader, **options)
    return path


def test_a_scalar_that_several_nodes_read_builds_and_passes_the_accuracy_check(verify_model, tmp_path):
    source = with_a_shared_scalar(tmp_path)
    done = build(source)
    assert done.returncode == 0, done.stdout + done.stderr
    assert verify_model(source, precision=None).interface.joining.enabled


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("k = DequantizeLinear(q, s, z) l = DequantizeLinear(q, s) a = Mul(x, k) y = Add(a, l)", ""),
        ("c = Constant<value = int8 {-50}>() k = DequantizeLinear(c, s) a = Mul(x, k) y = Add(a, k)", ", float k"),
        ("k = DequantizeLinear<output_dtype = 1>(q, h) a = Mul(x, k) y = Add(a, k)", ""),
    ],
    ids=["two-nodes", "an-output-too", "another-type"],
)
def test_a_quantized_scalar_becomes_its_value(tmp_path, body, outputs):
    constants = {"q": np.int8(-50), "z": np.int8(0), "s": 0.25, "h": np.float16(0.25)}
    model = small(f"(float[2] x) => (float[2] y{outputs}) {{ {body} }}", 23, **constants)

    prepare(save(model, tmp_path / "source"), EngineOptions(), tmp_path)

    assert "DequantizeLinear" not in {node.op_type for node in read_graph(tmp_path / MODEL_FILE).graph.node}
    assert OnnxRuntimeSession(tmp_path / MODEL_FILE).run({"x": np.array([1, 3], np.float32)})["y"].tolist() == [
        -25,
        -50,
    ]


def test_only_a_graph_with_integer_kernels_gets_the_option_that_can_fail_on_shared_constants(tmp_path, monkeypatch):
    """It acts only on processors without VNNI, so whether the graph loads here shows nothing."""
    shared, entries = with_a_shared_scalar(tmp_path / "shared"), []
    on_integers = quantized(tmp_path, quant_format=QuantFormat.QOperator, **SYMMETRIC)
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_session_config_entry", lambda _, key, __: entries.append(key))

    OnnxRuntimeSession(shared)
    assert "session.x64quantprecision" not in entries
    OnnxRuntimeSession(on_integers)
    assert "session.x64quantprecision" in entries


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "asymmetric quantization, with a zero point other than 0 (QuantizeLinear at "),
        ({"activation_type": QuantType.QUInt8, **SYMMETRIC}, "asymmetric quantization"),
        ({"quant_format": QuantFormat.QOperator, **SYMMETRIC}, "compute on integers (QLinearConv at 'stem_quant'"),
        ({"activation_type": QuantType.QInt16, **SYMMETRIC}, "quantization to 16 bits"),
    ],
    ids=["asymmetric", "unsigned", "operators", "int16"],
)
def test_other_static_forms_are_refused(tmp_path, options, words):
    assert words in refusal(quantized(tmp_path, **options))


def test_dynamic_quantization_is_refused(tmp_path):
    quantize_dynamic(float_export(tmp_path), path := tmp_path / "model.onnx")
    assert "dynamic quantization (DynamicQuantizeLinear at " in refusal(path)


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
        "c = Constant<value = int32 {3}>() z = Cast<to = 3>(c) q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s)",
        "i = Cast<to = 6>(x) y = DequantizeLinear(i, s)",
        "t = Constant<value = int8[2] {1, 2}>() i = Cast<to = 7>(x) q = Gather(t, i) y = DequantizeLinear(q, s)",
    ],
    ids=["uint8-by-default", "zero-point-behind-a-cast", "computed-int32", "int8-table"],
)
def test_forms_from_other_tools_are_refused_too(tmp_path, body):
    assert refusal(save(parse(f"g (float[4] x) => (float[4] y) {{ {body} }}", s=np.array(0.1, np.float32)), tmp_path))
