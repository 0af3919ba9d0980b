"""Dynamic batching of ONNX models that are served unchanged is turned off where their rows may mix."""

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from enginefleet.diagnosis import Failure
from tests.unit.engine.model_repository.repositories import (
    DOUBLE,
    MIXING,
    ensemble,
    graph,
    ports,
    saved,
    step,
    validate,
    verified,
)

ORT = 'backend: "onnxruntime"'
BATCHED = f"{ORT} max_batch_size: 8 {ports()}"
JOINED = f"{BATCHED} dynamic_batching {{}}"
ALONE = f"{ORT} {ports(dims='[-1, 4]')}"
ACROSS = "works across the first axis"
RAGGED = (
    f'{ORT} max_batch_size: 8 input {{ name: "x" data_type: TYPE_FP32 dims: -1 allow_ragged_batch: true }}'
    ' batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_FP32 source_input: "x" }'
    ' output { name: "y" data_type: TYPE_FP32 dims: 1 reshape {} }'
)
RAGGED_GRAPH = graph("total = ReduceSum(x) y = Mul(ends, total)", "(float[t] x, float[n] ends) => (float[n] y)")
FLAT = "data_type: TYPE_FP32 dims: [-1, 1] reshape { shape: -1 }"


def served(directory, monkeypatch, config, *versions):
    files = {f"net/{number}/model.onnx": version for number, version in enumerate(versions, start=1)}
    found = verified(directory, monkeypatch, files | ({"net/config.pbtxt": config} if config else {}))
    text = found.repository.texts.get("net/config.pbtxt")
    assert not (text and "net/config.pbtxt" in found.repository.source_files)
    return text and text_format.Parse(text, ModelConfig()), found.interface.models[0].joining


@pytest.mark.parametrize(
    ("config", "versions", "expected", "reason"),
    [
        (JOINED, [MIXING], ALONE, ACROSS),
        (None, [MIXING], ALONE, ACROSS),
        (f'{ORT} input {{ name: "x" data_type: TYPE_FP32 dims: 4 }}', [MIXING], ALONE, ACROSS),
        (None, [graph("y = Softmax<axis = 0>(x)", "(float[n, 4] x) => (float[] y)")], ALONE, ACROSS),
        (
            None,
            [graph("y = Softmax<axis = 0>(x)", "(float[n] x) => (float[n] y)")],
            f'{ORT} input {{ name: "x" {FLAT} }} output {{ name: "y" {FLAT} }}',
            ACROSS,
        ),
        (
            f"{JOINED} version_policy {{ all {{}} }}",
            [MIXING, DOUBLE],
            f"{ALONE} version_policy {{ all {{}} }}",
            "version 1",
        ),
        (JOINED, [graph("y = ours.Secret(x)")], ALONE, "not known whether"),
        (JOINED, [graph("y = Identity(x)", "(float[] x) => (float[] y)")], ALONE, "cannot be analysed"),
        (
            JOINED,
            [graph("q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)")],
            ALONE,
            "DynamicQuantizeLinear",
        ),
        (f"{RAGGED} dynamic_batching {{}}", [RAGGED_GRAPH], RAGGED, "ragged"),
        (
            f"{BATCHED} sequence_batching {{}}",
            [MIXING],
            f"{ORT} max_batch_size: 1 {ports()} sequence_batching {{ oldest {{ max_candidate_sequences: 8 }} }}",
            ACROSS,
        ),
        (
            JOINED.replace(ORT, openvino := 'backend: "openvino" default_model_filename: "model.onnx"'),
            [MIXING],
            ALONE.replace(ORT, openvino),
            ACROSS,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_rows_that_may_mix_are_not_batched(tmp_path, monkeypatch, config, versions, expected, reason):
    found, joining = served(tmp_path, monkeypatch, config, *versions)
    assert found == text_format.Parse(expected, ModelConfig())
    assert not joining.enabled, joining
    assert reason in joining.reason, joining


@pytest.mark.parametrize(
    ("config", "versions", "reason"),
    [
        (JOINED, [DOUBLE], None),
        (None, [DOUBLE], None),
        (JOINED, [MIXING, DOUBLE], None),
        (JOINED.replace("FP32", "STRING"), [graph("y = Identity(x)", "(string[n, 4] x) => (string[n, 4] y)")], None),
        (BATCHED, [DOUBLE], "its config.pbtxt has no dynamic_batching"),
        (ALONE, [MIXING], "its config.pbtxt has no batch axis"),
    ],
    ids=lambda value: "",
)
def test_a_safe_configuration_stays_as_it_was_saved(tmp_path, monkeypatch, config, versions, reason):
    found, joining = served(tmp_path, monkeypatch, config, *versions)
    assert found is None
    assert joining.enabled == (not reason)
    assert joining.reason == reason


def test_a_graph_whose_batching_cannot_be_foreseen_needs_a_whole_configuration(tmp_path, monkeypatch):
    with pytest.raises(Failure, match="state its inputs and outputs"):
        served(tmp_path, monkeypatch, None, graph("y = ours.Secret(x)", "(float[n, 4] x) => (float[] y)"))


def test_ragged_batches_are_for_onnx_runtime_only(tmp_path):
    files = {"net/config.pbtxt": RAGGED, "net/1/model.onnx": RAGGED_GRAPH, "all/config.pbtxt": None}
    assert "With `backend: onnxruntime` here" in str(validate(saved(tmp_path, files)))
    assert validate(tmp_path, models={"net": {"backend": "onnxruntime"}})["digest"]


def test_a_stateful_model_is_reported_and_its_streams_are_not_cut(tmp_path, monkeypatch):
    files = {
        "net/config.pbtxt": f"{BATCHED} sequence_batching {{ max_sequence_idle_microseconds: 2500000 }}",
        "net/1/model.onnx": MIXING,
        "inner/config.pbtxt": ensemble(step("net", "x", "y")),
        "all/config.pbtxt": ensemble(step("inner", "x", "y")),
    }
    found = verified(tmp_path, monkeypatch, files)
    told = {model.name: (model.max_batch_size, model.sequence_idle_seconds) for model in found.interface.models}
    assert told == {"all": (1, None), "inner": (1, None), "net": (1, 2.5)}
    assert found.repository.launch.arguments == ["--grpc-max-connection-age=0"]
    assert found.measurements.not_checked == "the answers of the models that have no engine: net"
