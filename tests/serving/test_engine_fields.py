"""Configurations that `validate` accepts become engines that the real Triton loads, and clients keep their shapes."""

import numpy as np
import pytest
from tritonclient import grpc

from e2e.models.repositories import write
from e2e.simulation import gpus
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.task import Task
from tests.serving.simulated_gpu import SimulatedGpu
from tests.serving.test_tensorrt_backend import serving
from tests.serving.test_unchanged_models import FILES, ORT
from tests.unit.engine.model_repository.repositories import graph, ports, validate
from tests.unit.engine.model_repository.test_fields import fixed, parameter
from tests.unit.engine.specs import task

WARMUP = (
    'model_warmup {{ batch_size: {} inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: {} zero_data: true }} }} }}'
)
CROWDED = f"""{ORT} {ports(dims="-1")} {WARMUP.format(2, 5)} {WARMUP.format(1, 70000)}
{parameter("classes", "cat")} {parameter("intra_op_thread_count", 2)} {parameter("TRITON_BATCH_STRATEGY_PATH", "/a.so")}
runtime: "libours.so" metric_tags {{ key: "team" value: "search" }} response_cache {{ enable: true }}
model_repository_agents {{ agents {{ name: "checksum" parameters {{ key: "MD5:1/model.onnx" value: "0" }} }} }}
dynamic_batching {{ priority_levels: 2 default_priority_level: 1 default_queue_policy {{ max_queue_size: 9 }} }}
optimization {{ graph {{ level: 1 }} priority: PRIORITY_MAX }} cc_model_filenames {{ key: "7.5" value: "t4.onnx" }}
instance_group [{{ kind: KIND_CPU count: 24 }}, {{ gpus: [2, 3] count: 2 host_policy: "a" }}, {{ passive: true }}]"""
ENGINES = {name: content for name, content in FILES.items() if name.startswith(("plan/", "image/"))} | {
    "three/config.pbtxt": f'backend: "tensorrt" max_batch_size: 3 {ports()} {WARMUP.format(3, 4)}',
    "three/1/model.onnx": fixed(3),
    "crowded/config.pbtxt": CROWDED,
    "crowded/1/model.onnx": graph("y = Add(x, x)", "(float[n, t] x) => (float[n, t] y)"),
}
SHAPES = {"plan": (1, 4), "three": (3, 4), "image": (3, 1, 2, 2), "crowded": (4, 7)}


@pytest.mark.long
def test_what_is_accepted_is_built_and_served(tmp_path, monkeypatch):
    source, node = write(tmp_path / "source", ENGINES), SimulatedGpu(tmp_path, gpus.l4())
    assert validate(source)["valid"]
    node.build(
        order := Task.on_class(
            "l4-sm89", "all", task(source, members=read_repository(source).members()).revision, source
        )
    )
    verified = node.verify(order)
    assert verified, node.log

    with serving(node, order, verified, monkeypatch) as client:
        for name, shape in SHAPES.items():
            x = grpc.InferInput("x", shape, "FP32").set_data_from_numpy(np.ones(shape, np.float32))
            assert client.infer(name, [x]).as_numpy("y").tolist() == np.full(shape, 2).tolist(), name
        config = client.get_model_config("crowded").config
    assert [group.count for group in config.instance_group] == [2]
    assert len(config.model_warmup) == 1
    assert list(config.parameters) == ["classes"]
    assert config.dynamic_batching.default_queue_policy.max_queue_size == 9
