"""Whole Triton repositories, from a real registry, in the real Triton."""

import json

import numpy as np
import onnxruntime
import pytest
import requests

from e2e.harness.changes import harmless_env
from e2e.harness.routers import all_pods, await_pods
from e2e.models import minilm, repositories, sequences, tiny
from e2e.models.repositories import call, compilations
from e2e.simulation import gpus
from enginefleet.api.names import REFETCH_ANNOTATION
from tests.unit.engine.model_repository.repositories import MIXING, ensemble, graph, imported_spec, step
from tests.unit.engine.model_repository.test_fields import accelerated
from tests.unit.engine.model_repository.test_onnx_runtime_batching import RAGGED, RAGGED_GRAPH

SENTENCES = [*minilm.SENTENCES, "Crème brûlée, naïvely: 3.50 euros!"]
TEXT = {"text": np.array([[sentence.encode()] for sentence in SENTENCES], object)}
PORTS = 'input { name: "x" data_type: TYPE_FP32 dims: [4] } output { name: "y" data_type: TYPE_FP32 dims: [4] }'
CALLER = """
import triton_python_backend_utils as triton
from offsets import OFFSET


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(triton.get_input_tensor_by_name(request, "x")) for request in requests]

    def answer(self, x):
        reply = triton.InferenceRequest(model_name="first", requested_output_names=["y"], inputs=[x]).exec()
        y = triton.get_output_tensor_by_name(reply, "y").as_numpy()
        return triton.InferenceResponse([triton.Tensor("y", y + OFFSET)])
"""
PACKED = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }'


@pytest.fixture
def shelf(lab):
    with repositories.shelf(lab) as found:
        yield found


def embeddings(files):
    encoded = minilm.encode(SENTENCES)
    (states,) = onnxruntime.InferenceSession(files["minilm/1/model.onnx"]).run(None, encoded)
    return minilm.embed(states, encoded["attention_mask"])


def test_the_example_embeds_text_on_every_class(lab, shelf, tmp_path):
    lab.hardware(one=[gpus.a100()], two=[gpus.l4()])
    files = repositories.example()
    lab.apply("embedder", **repositories.EXAMPLE_SPEC | shelf.spec(files), replicas=2)
    status = lab.wait_ready("embedder", 300)

    expected = embeddings(files)
    pods = {lab.gpu_class_of(pod): pod["status"]["podIP"] for pod in lab.pods("embedder")}
    assert len(pods) == 2
    for address in pods.values():
        np.testing.assert_allclose(call(f"{address}:8001", "embedder", TEXT, "embedding"), expected, atol=0.01)

    assert status.url.endswith("/v2/models/embedder")
    backends = {model.name: model.backend for model in status.interface.models}
    assert backends == {"embedder": "ensemble", "minilm": "tensorrt", "pooling": "python", "tokenizer": "python"}
    assert all("pooling, tokenizer" in entry.not_checked and entry.compared_with for entry in status.gpu_classes)
    assert "calls tokenizer, minilm, pooling" in lab.cli("status", "embedder")
    assert "Model minilm: tensorrt; version 1" in lab.cli("explain", "embedder")
    assert "[1, 384]" in lab.cli("infer", "embedder")
    assert "last_hidden_state" in lab.cli("infer", "embedder", "--model=minilm")
    assert status.source.digest == repositories.digest(repositories.write(tmp_path, files))


@pytest.mark.long
def test_an_edit_of_the_examples_code_compiles_nothing(lab, shelf):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    files = repositories.example()
    lab.apply("embedder", **repositories.EXAMPLE_SPEC | shelf.spec(files))
    status, expected = lab.wait_ready("embedder", 300), embeddings(files)

    lab.edit("embedder", **shelf.spec(repositories.with_edited_code(files)))
    lab.approve_change("embedder", 300)
    edited = lab.wait("embedder", lambda s: s.state == "Ready" and s.serving_revision != status.serving_revision, 300)
    assert compilations(lab, ["one"], edited.serving_revision) == 0
    assert edited.interface_change.losses == ["in embedder, the output embedding is gone"]
    (pod,) = lab.pods("embedder")
    np.testing.assert_allclose(call(f"{pod['status']['podIP']}:8001", "embedder", TEXT, "vector"), -expected, atol=0.01)


@pytest.mark.long
def test_a_repository_as_teams_save_it_changes_one_network_and_survives_broken_code(lab, shelf):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    files = {
        "README.md": "Ours.",
        ".DS_Store": b"\0",
        "first/config.pbtxt": '\ufeff# by Ann\r\nplatform: "onnxruntime_onnx"\r\nmax_batch_size: 16\r\n'
        'default_model_filename: "net.onnx"\r\nversion_policy { all {} }\r\ninstance_group { count: 2 gpus: [3] }\r\n'
        'output { name: "y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }\r\n',
        "first/labels.txt": "north\neast\nsouth\nwest\n",
        "first/1/net.onnx": tiny.times(2).SerializeToString(),
        "first/2/net.onnx": tiny.times(3).SerializeToString(),
        "first/3/.gitkeep": "",
        "second/1/model.onnx": tiny.times(5).SerializeToString(),
        "kept/config.pbtxt": f'backend: "onnxruntime" max_batch_size: 4 {PORTS}',
        "kept/1/model.onnx": tiny.times(7).SerializeToString(),
        "caller/config.pbtxt": f'backend: "python" max_batch_size: 4 {PORTS} {PACKED}',
        "caller/env.tar.gz": repositories.packed_environment("offsets", "OFFSET = 100"),
        "caller/1/model.py": CALLER,
    }
    lab.apply("team", **shelf.spec(files), models={"kept": {"backend": "onnxruntime"}})
    first = lab.wait_ready("team").serving_revision

    def first_values():
        with lab.address("team", "grpc") as address:
            lab.await_route(address)
            return [call(address, name, tiny.X, "y")[0, 0] for name in ("first", "second", "kept", "caller")]

    assert first_values() == [3, 5, 7, 103]
    with lab.address("team", "http") as address:
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 9, 2, 3]}]}
        request["outputs"] = [{"name": "y", "parameters": {"classification": 1}}]
        answer = requests.post(f"http://{address}/v2/models/first/versions/1/infer", json.dumps(request), timeout=10)
        assert answer.json()["outputs"][0]["data"] == ["18.000000:1:east"]
        config = requests.get(f"http://{address}/v2/models/first/config", timeout=10).json()
    assert config["backend"] == "tensorrt"
    assert config["max_batch_size"] == 16
    assert config["instance_group"][0]["count"] == 2

    files["second/1/model.onnx"] = tiny.times(6).SerializeToString()
    lab.edit("team", **shelf.spec(files))
    lab.wait("team", lambda s: s.state == "Ready" and s.serving_revision != first and s.replicas == 1)
    built = lab.cli("logs", "team").partition("Working on model 'first'")[0]
    assert "first/1 has not changed" in built
    assert "first/2 has not changed" in built
    assert "Working on model 'second'" in built
    assert first_values() == [3, 6, 7, 103]

    lab.edit("team", **shelf.spec(files | {"caller/1/model.py": f"{CALLER}\nthreshold = 1 / 0\n"}))
    failure = lab.wait_failure("team", "PythonModelFailed")
    assert "'caller' failed to load: ZeroDivisionError" in failure.message
    assert "at caller/1/model.py(15): <module>" in failure.evidence
    assert first_values() == [3, 6, 7, 103]


@pytest.mark.long
def test_an_imported_repository_serves_and_is_mended_at_the_same_address(lab, shelf, tmp_path):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    on_cpu = f'backend: "onnxruntime" max_batch_size: 4 {PORTS} instance_group {{ kind: KIND_CPU count: 3 }}'
    files = {
        "half/config.pbtxt": accelerated(precision_mode="FP16")
        + ' parameters { key: "a" value { string_value: "b" } }',
        "half/1/model.onnx": tiny.times(3).SerializeToString(),
        "single/config.pbtxt": f'platform: "tensorrt_plan" max_batch_size: 1 {PORTS}',
        "single/1/model.plan": b"plan",
        "single/1/model.onnx": graph("y = Add(x, x)", "(float[1, 4] x) => (float[1, 4] y)"),
        "ragged/config.pbtxt": RAGGED,
        "ragged/1/model.onnx": RAGGED_GRAPH,
        "first/config.pbtxt": on_cpu,
        "first/1/model.onnx": tiny.times(5).SerializeToString(),
        "moved/config.pbtxt": on_cpu,
        "moved/1/model.onnx": tiny.times(7).SerializeToString(),
        "caller/config.pbtxt": f'backend: "python" max_batch_size: 4 {PORTS}',
        "caller/offsets.py": "OFFSET = 100",
        "caller/1/model.py": CALLER,
    }
    options = imported_spec(repositories.write(tmp_path, files))[0]["models"]
    del options["moved"]
    faults = {"PythonModelFailed": "(model.py, line 15)", "MissingPythonModule": "No module named 'ofsets'"}
    codes = iter([CALLER.replace("from offsets", "from ofsets"), CALLER])
    lab.apply("team", **shelf.spec(files | {"caller/1/model.py": f"{CALLER}\ndef f(:\n"}, "latest"), models=options)
    for reason, words in faults.items():
        failure = lab.wait_failure("team", reason)
        assert words in failure.message, failure
        assert REFETCH_ANNOTATION in failure.remedy, failure
        shelf.spec(files | {"caller/1/model.py": next(codes)}, "latest")
        lab.kubectl("annotate", "imodel/team", f"{REFETCH_ANNOTATION}={reason}", "--overwrite")
    lab.wait_ready("team", 300)

    expected = {"half": 3, "single": 2, "ragged": 16, "first": 5, "moved": 7, "caller": 105}
    with lab.address("team", "grpc") as address:
        lab.await_route(address)
        ones = {"x": np.ones((1, 4), np.float32)}
        assert {name: call(address, name, ones, "y")[0, 0] for name in expected} == expected
    with lab.address("team", "http") as address:
        served = {
            name: requests.get(f"http://{address}/v2/models/{name}/config", timeout=10).json() for name in expected
        }
    instances = {
        name: (served[name]["backend"], served[name]["instance_group"][0]["count"]) for name in ("first", "moved")
    }
    assert instances == {"first": ("onnxruntime", 3), "moved": ("tensorrt", 1)}
    assert served["single"]["max_batch_size"] == 1
    assert served["half"]["parameters"]["a"] == {"string_value": "b"}


@pytest.mark.long
def test_what_is_wrong_with_a_repository_is_laid_to_its_model(lab, shelf):
    lab.hardware(one=[gpus.l4()])
    good = {"good/1/model.onnx": tiny.times(2).SerializeToString()}
    faults = {
        "PrebuiltEngine": {"bad/1/model.plan": b"plan"},
        "BackendMissing": {"bad/1/model.savedmodel/saved_model.pb": b"graph"},
        "UnsupportedOperator": {"bad/1/model.onnx": tiny.unknown_operator().SerializeToString()},
    }
    for reason, files in faults.items():
        lab.apply("team", **shelf.spec(good | files))
        assert lab.wait_failure("team", reason).message.startswith("model 'bad': ")


@pytest.mark.long
def test_a_stateful_model_gives_no_wrong_sum_through_a_rollout_and_the_loss_of_a_router(lab, shelf):
    lab.hardware(one=[gpus.l4(), gpus.l4()], two=[gpus.l4(), gpus.l4()])
    files = sequences.repository(20) | {
        "mixing/config.pbtxt": f'backend: "onnxruntime" max_batch_size: 4 {PORTS} sequence_batching {{}}',
        "mixing/1/model.onnx": MIXING,
        "to-mixing/config.pbtxt": ensemble(step("mixing", "x", "y"), batch=4),
        "kept/1/model.onnx": MIXING,
    }
    lab.apply("team", **shelf.spec(files), models={"kept": {"backend": "onnxruntime"}}, replicas=3)
    told = {model.name: model for model in lab.wait_ready("team", 300).interface.models}
    for name, batch in {"mixing": 1, "kept": 0}.items():
        assert told[name].max_batch_size == batch
        assert "first axis" in told[name].joining.reason

    with lab.address("team", "grpc") as address:
        routers, host = await_pods(lab, "router", 2), address.rpartition(":")[0]
        assert call(address, "kept", tiny.X, "y")[0, 0] == 2
        sequences.check_every_client([host])
        assert sequences.pods_reached(sequences.STREAMS["stream"], host) == 3
        with sequences.never_a_wrong_sum([host], streams=2, pause=0.3):
            lab.kubectl("delete", "pod", routers[0]["metadata"]["name"])
            old = all_pods(lab, "server")
            lab.edit("team", env=harmless_env())
            lab.wait_ready("team", 300)
            await_pods(lab, "server", 3, but=old)
        assert [sequences.CLIENTS["json"](host, "sum", "last", 1, start=not at).sum for at in range(2)] == [1, 2]
