"""Engines under the real Triton, with a stand-in that is as strict as the TensorRT backend."""

import os
import re
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient import grpc

from e2e.models.repositories import write
from e2e.simulation import gpus, plan
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.task import PLAN_FILE, Task
from enginefleet.engine.triton.server import serve
from tests.onnx_models import dense, normal, parse, save
from tests.serving.simulated_gpu import SimulatedGpu
from tests.unit.engine.specs import span, task

MIB = 1 << 20


@pytest.fixture
def node(tmp_path):
    return SimulatedGpu(tmp_path, gpus.l4())


def repository(directory, config, model, **files) -> Task:
    source = write(directory / "source", {"net/config.pbtxt": config} | {f"net/{n}": t for n, t in files.items()})
    save(model, source / "net/1", external="weights")
    return Task.on_class("l4-sm89", "net", task(source, members=read_repository(source).members()).revision, source)


@contextmanager
def serving(node, order, verified, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | node.environment)
    (directory := node.directory / "pod").mkdir()
    with serve(verified.repository, order.replace(engine=node.engine), directory, copy_source=True) as client:
        yield client


def test_a_configuration_with_labels_that_lists_one_of_three_outputs(node, tmp_path):
    model = parse(
        """g (float[n, 32] x, float[n, 2] hint) => (float[n, 64] features, float[n, 3] kind, double[n, 2] wide) {
            features = MatMul(x, w) kind = MatMul(features, v) wide = Cast<to = 11>(hint)
        }""",
        w=normal(32, 64),
        v=normal(64, 3),
    )
    config = 'backend: "onnxruntime" max_batch_size: 4 output { name: "kind" label_filename: "kinds" }'
    order = repository(tmp_path, config, model, kinds="oak\nash\nelm\n")

    node.build(order)
    verified = node.verify(order)

    assert verified, node.log
    header = plan.read(next(node.engine.rglob(PLAN_FILE))).header
    assert list(header.inputs) == ["x", "hint"]
    assert list(header.outputs) == ["kind"]
    assert list(verified.interface.models[0].comparisons) == ["kind"]


@pytest.mark.long
def test_labels_alone(node, tmp_path):
    config = 'backend: "onnxruntime" max_batch_size: 4 output { name: "y" label_filename: "names" }'
    node.build(order := repository(tmp_path, config, dense(), names="a\nb\n"))
    assert node.verify(order), node.log


@pytest.mark.long
@pytest.mark.parametrize(("batch", "copies"), [("n", 3), ("64", 1)], ids=["dynamic", "static"])
def test_each_instance_takes_its_outputs_and_its_copy_of_a_dynamic_plan(node, tmp_path, batch, copies):
    text = f"g (float[{batch}, 32] x) => (float[{batch}, 131072] y) {{ y = MatMul(x, w) }}"
    source = save(parse(text, w=normal(32, 131072)), tmp_path / "source").parent
    order = task(source, engine={"maxBatchSize": 64} if batch == "n" else {}, triton={"instanceCount": 3})

    estimate = node.build(order).gpu_bytes(3) / MIB
    verified = node.verify(order)

    assert verified, node.log
    built = plan.read(node.engine / PLAN_FILE)
    size, activations = (node.engine / PLAN_FILE).stat().st_size / MIB, built.header.activation_bytes / MIB
    assert estimate == pytest.approx(copies * size + 3 * (32 + activations), abs=2)
    assert verified.measurements.memory_mib - 518 == pytest.approx(estimate, abs=2)

    node.gpu = node.gpu.but(memory_mib=518 + copies * 16 + 3 * 32 - 4)
    assert not node.verify(order)
    assert "unable to allocate memory for output 'y'" in node.log


@pytest.mark.long
def test_the_accuracy_check_and_the_warm_up_run_each_of_three_profiles_that_overlap(node, tmp_path):
    model = parse("g (float[n, t, 8] x) => (float[n, t, 8] y) { y = MatMul(x, w) }", w=normal(8, 8))
    profiles = [{"x": span([1, 1, 8], [16, 64, 8], [4, 16, 8])}, {"x": span([1, 1, 8], [16, 64, 8], [4, 9, 8])}]
    profiles.append({"x": span([1, 1, 8], [16, 64, 8], [7, 12, 8])})
    order = task(save(model, tmp_path / "source").parent, engine={"profiles": profiles}, triton={"warmup": True})

    node.build(order)

    assert node.verify(order.replace(verbose=True)), node.log
    for part in node.log.split("Started GRPCInferenceService"):
        assert set(re.findall(r"Optimization profile (\d) .* is selected", part)) == {"0", "1", "2"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "triton", "passes"),
    [
        (None, {}, {1: 1, 2: 1.09, 4: 1.27, 8: 1.63, 16: 2.35}),
        ("fp16", {}, {1: 0.65, 2: 0.69, 4: 0.77, 8: 0.93, 16: 1.25}),
        (None, {"instance_count": 2, "dynamic_batching": {"enabled": False}}, {1: 1.09, 2: 1.5}),
        # Triton runs two requests side by side, or as one batch if they fit. These times lie between the two.
        (None, {"instance_count": 2}, {1: 1, 2: 1.21, 4: 1.39, 8: 1.75, 16: 2.47, 32: 4.02}),
    ],
)
def test_the_measured_curve_is_the_gpus(node, tmp_path, precision, triton, passes):
    """The usual request has two rows, and `passes` has the time of each load in passes of one row."""
    node.gpu = node.gpu.but(pass_milliseconds=200)
    engine = {"precision": precision, "profiles": [{"x": span([1, 32], [16, 32], [2, 32])}]}
    node.build(order := task(save(dense(), tmp_path / "source").parent, engine=engine, triton=triton))
    verified = node.verify(order.replace(steady=True))
    assert verified, node.log

    speed = verified.measurements.speed
    assert speed.shape == "x 2x32"
    computed = {point.in_flight: point.in_flight / point.requests_per_second / 0.2 for point in speed.curve}
    assert computed == pytest.approx(passes, rel=0.15 if triton else 0.1)
    assert {point.in_flight: point.latency_ms / 200 for point in speed.curve} == pytest.approx(passes, rel=0.15)


@pytest.mark.long
@pytest.mark.parametrize(("scheduler", "most"), [("", 4), ("sequence_batching {}", 1)])
def test_a_repositorys_curve_has_batches_only_if_its_config_forms_them(node, tmp_path, scheduler, most):
    order = repository(tmp_path, f'backend: "onnxruntime" max_batch_size: 4 {scheduler}', dense())
    engine = order.revision.engine.replace(profiles=[{"x": span([1, 32], [4, 32], [1, 32])}])
    node.build(order := order.replace(revision=order.revision.replace(engine=engine)))
    verified = node.verify(order)
    assert verified, node.log
    speed = verified.measurements.speed
    assert (speed.shape, speed.curve[-1].in_flight) == ("net: x 1x32", most)


@pytest.mark.long
def test_cuda_graphs_are_timed_with_other_shapes_and_must_not_repeat_an_answer(node, tmp_path):
    config = 'backend: "onnxruntime" max_batch_size: 4 optimization { cuda { graphs: true } }'
    config += " dynamic_batching { preferred_batch_size: 3 }"
    node.gpu = node.gpu.but(pass_milliseconds=120)
    node.build(order := repository(tmp_path, config, dense()))
    verified = node.verify(order)
    assert verified, node.log
    # The graph of four rows takes 71 ms, and two rows without one take 131.
    assert 1000 / 131 < verified.measurements.speed.requests_per_second < 1000 / 100
    assert re.findall(r"in turn at the shapes {'x': \[(\d)", node.log) == ["1", "3", "4"]

    node.gpu = node.gpu.but(stale_cuda_graphs=True)
    assert not node.verify(order)
    assert re.search("AccuracyLoss: .* earlier request", node.log), node.log


@pytest.mark.long
def test_an_index_out_of_range_reads_zeros(node, tmp_path, monkeypatch):
    table = normal(50, 8)
    model = parse("g (int64[n, 4] ids) => (float[n, 4, 8] y) { y = Gather(table, ids) }", table=table)
    node.build(order := task(save(model, tmp_path / "source").parent))
    ids = grpc.InferInput("ids", [1, 4], "INT64").set_data_from_numpy(np.array([[49, 50, -50, -51]]))

    with serving(node, order, node.verify(order), monkeypatch) as client:
        answer = client.infer("model", [ids]).as_numpy("y")

    np.testing.assert_array_equal(answer[0], [table[49], np.zeros(8), table[0], np.zeros(8)])


@pytest.mark.long
def test_a_triton_without_the_limit_on_json_starts_for_a_model_that_would_need_it_raised(node, tmp_path):
    model = parse("g (float[n, 1048576] x) => (float[n, 1] y) { y = ReduceMax<axes = [1]>(x) }")
    node.build(order := task(save(model, tmp_path / "source").parent, engine={"maxBatchSize": 3}))
    verified = node.verify(order)
    assert verified, node.log
    assert verified.repository.launch.largest_request_bytes > 64 * MIB
