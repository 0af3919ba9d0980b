"""The real Triton loads the configurations that models without an engine get, and clients keep their shapes."""

import os
import shutil

import numpy as np
import pytest
from tritonclient import grpc

from e2e.cluster.shell import wait_until
from tests.router.tritons import Triton
from tests.unit.engine.model_repository.repositories import DOUBLE, graph, ports, verified
from tests.unit.engine.model_repository.test_onnx_runtime_batching import RAGGED, RAGGED_GRAPH

ORT = 'backend: "onnxruntime" max_batch_size: 4'
IMAGE = ports(dims="[1, 2, 2]").replace("dims", "format: FORMAT_NCHW dims", 1)
WITHOUT_EFFECT = """response_cache { enable: true } version_policy { specific { versions: [1, 2] } }
instance_group { kind: KIND_CPU count: 1 host_policy: "numa0" rate_limiter { priority: 1 } }"""
FILES = {
    "plan/config.pbtxt": f'platform: "tensorrt_plan" max_batch_size: 1 {ports()} instance_group {{ profile: "0" }}',
    "plan/1/model.plan": b"plan",
    "plan/1/exported.onnx": graph("y = Add(x, x)", "(float[1, 4] x) => (float[1, 4] y)"),
    "image/config.pbtxt": f"{ORT} {IMAGE} dynamic_batching {{}}",
    "image/1/model.onnx": graph(
        "mean = ReduceMean<axes = [0]>(x) y = Add(x, mean)", "(float[n, 1, 2, 2] x) => (float[n, 1, 2, 2] y)"
    ),
    "ragged/config.pbtxt": f"{RAGGED} dynamic_batching {{}}",
    "ragged/1/model.onnx": RAGGED_GRAPH,
    "idle/config.pbtxt": f"{ORT} {ports()} {WITHOUT_EFFECT}".encode("utf-16"),
    "idle/1/model.onnx": DOUBLE,
}
EXPECTED = {
    "plan": ((1, 4), np.full((1, 4), 2)),
    "image": ((3, 1, 2, 2), np.full((3, 1, 2, 2), 2)),
    "ragged": ((1, 5), [[25]]),
    "idle": ((2, 4), np.full((2, 4), 2)),
}


@pytest.mark.long
def test_what_is_accepted_without_an_engine_is_served(tmp_path, monkeypatch):
    repository = verified(tmp_path, monkeypatch, FILES).repository
    repository.write(tmp_path / "pod", tmp_path, tmp_path / "source", lambda to, origin: shutil.copy(origin, to))
    server = Triton(tmp_path / "pod", f"127.79.{os.getpid() % 250}.1", {}, [])
    try:
        wait_until("Triton to load", server.has_loaded)
        with grpc.InferenceServerClient(f"{server.address}:8001") as client:
            for name, (shape, expected) in EXPECTED.items():
                x = grpc.InferInput("x", shape, "FP32").set_data_from_numpy(np.ones(shape, np.float32))
                assert client.infer(name, [x]).as_numpy("y").tolist() == np.array(expected).tolist(), name
    finally:
        server.stop()
