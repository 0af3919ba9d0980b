"""The tuned MiniLM example on the demo's nodes: one A100, one L4, and one with two kinds of RTX card."""

import json

import numpy as np
import onnxruntime
import pytest
import requests
from tritonclient.utils import InferenceServerException

from e2e.models import minilm
from e2e.simulation import gpus

SM_BY_NODE = {"one": {80}, "two": {89}, "three": {86, 89}}


@pytest.fixture(scope="module")
def served(shared_lab):
    shared_lab.new_namespace()
    shared_lab.hardware(one=[gpus.a100()], two=[gpus.l4()], three=[gpus.rtx_3090(), gpus.rtx_4090()])
    shared_lab.kubectl("apply", "--filename", minilm.MANIFEST)
    shared_lab.kubectl("wait", "imodel/minilm", "--for=condition=Ready", "--timeout=420s")
    yield shared_lab
    shared_lab.clear()


def test_nodes_are_labelled_by_sm(served):
    def sm_labels(node):
        return {key: value for key, value in served.labels(node).items() if key.startswith("enginefleet.dev/sm")}

    assert sm_labels("one") == {"enginefleet.dev/sm": "80", "enginefleet.dev/sm-80": "true"}
    assert sm_labels("three") == {
        "enginefleet.dev/sm": "mixed",
        "enginefleet.dev/sm-86": "true",
        "enginefleet.dev/sm-89": "true",
    }


def test_each_pod_mounts_only_its_own_nodes_plans(served):
    pods = served.pods("minilm")
    assert len(pods) == 4
    for pod in pods:
        plans = served.mounted_plans(pod)
        assert {plan["compiled_sm"] for plan in plans} == SM_BY_NODE[pod["spec"]["nodeName"]]
        assert all(plan["fp16"] for plan in plans)


def test_the_mixed_node_serves_from_both_gpus(served):
    pods = [pod for pod in served.pods("minilm") if pod["spec"]["nodeName"] == "three"]
    assert sorted(map(served.gpu_class_of, pods)) == ["rtx-3090-sm86", "rtx-4090-sm89"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_embeddings_match_onnx_runtime_on_the_original_file(served, protocol):
    inputs = minilm.encode(minilm.SENTENCES)
    (expected,) = onnxruntime.InferenceSession(minilm.files() / "onnx/model.onnx").run(None, inputs)
    actual = served.infer("minilm", inputs, "last_hidden_state", protocol)
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.01
    cat, kitten, rates = minilm.embed(actual, inputs["attention_mask"])
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_pods_have_memory_for_shm_and_cannot_write_their_engines(served):
    mounts = served.kubectl("exec", served.pods("minilm")[0]["metadata"]["name"], "--", "cat", "/proc/mounts")
    found = {line.split()[1]: line.split() for line in mounts.splitlines()}
    assert found["/dev/shm"][2] == "tmpfs"
    assert "size=65536k" not in found["/dev/shm"][3]
    assert found["/engines"][3].startswith("ro,")


def test_status_reads_well_at_a_glance(served):
    assert served.kubectl("get", "imodel").splitlines()[1].split()[:5] == ["minilm", "Ready", "4", "4", "4/4"]
    assert "1x RTX 3090, 1x RTX 4090   86,89" in served.kubectl("get", "gpunodes")
    classes = served.model("minilm").status.gpu_classes
    assert all(0 < entry.relative_error < 0.01 for entry in classes)
    assert all(entry.latency_milliseconds and entry.throughput_per_second for entry in classes)
    table = served.cli("status")
    assert all(entry.name in table for entry in classes)
    assert "three: serving, with 2 pods" in served.cli("explain", "minilm")
    assert not [event for event in served.events("minilm") if event["type"] == "Warning"]


def test_incident_a_batch_beyond_the_profile_is_refused_with_its_limit(served):
    interface = served.model("minilm").status.interface
    assert interface.max_batch_size == 8
    assert interface.accepted_shapes[0]["input_ids"].max == [8, 128]

    def ones(*shape):
        return {tensor.name: np.ones(shape, np.int64) for tensor in interface.inputs}

    assert served.infer("minilm", ones(8, 16), "last_hidden_state").shape == (8, 16, 384)
    for shape, told, code in [((9, 16), "batch-size must be <= 8", "400"), ((1, 129), "between 1 and 128", "500")]:
        with pytest.raises(InferenceServerException, match=told) as refusal:
            served.infer("minilm", ones(*shape), "last_hidden_state", "http")
        assert refusal.value.status() == code
    statuses = [pod["status"]["containerStatuses"][0] for pod in served.pods("minilm")]
    assert all(status["ready"] and status["restartCount"] == 0 for status in statuses)


def test_triton_runs_the_generated_configuration(served):
    with served.address("minilm", "http") as address:
        config = json.loads(requests.get(f"http://{address}/v2/models/minilm/config", timeout=10).content)
        assert requests.post(f"http://{address}/v2/logging", json={"log_error": False}, timeout=10).status_code == 403
    assert config["max_batch_size"] == 8
    assert "dynamic_batching" in config
    assert {(tensor["data_type"], *tensor["dims"]) for tensor in config["input"]} == {("TYPE_INT64", -1)}
    assert config["output"][0]["dims"] == [-1, 384]
