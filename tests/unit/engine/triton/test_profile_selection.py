"""The accuracy check reaches every profile, instance and CUDA graph, by the rules of Triton's TensorRT backend."""

from collections import deque

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from e2e.simulation.inside.model_config import select_profile
from enginefleet.api.interface import BatchingStatus, Interface
from enginefleet.api.spec.build import TritonOptions
from enginefleet.diagnosis import Failure
from enginefleet.engine.arrays import shapes_of
from enginefleet.engine.triton.profile_selection import cuda_graph_shapes, timed_shapes
from tests.onnx_models import dense, normal, parse
from tests.unit.engine.specs import span, tensor

GRAPHS = {"cudaGraphs": True}
OVERLAPPING = [{"x": span([1, 2, 8], [16, 64, 8], usual)} for usual in ([4, 16, 8], [4, 10, 8], [7, 12, 8])]


def in_pairs():
    """It takes only even lengths."""
    body = "pairs = Reshape(x, shape) y = MatMul(pairs, w)"
    return parse(
        f"g (float[n, t, 8] x) => (float[n, h, 8] y) {{ {body} }}", shape=np.array([0, -1, 16]), w=normal(16, 8)
    )


def selected(shapes, profiles=OVERLAPPING):
    ranges = [{name: [r.min, r.opt, r.max] for name, r in profile.items()} for profile in profiles]
    return select_profile("model_0", ranges, shapes, batching=True)


def config_of(verified):
    return text_format.Parse(verified.repository.texts["model/config.pbtxt"], model_config_pb2.ModelConfig())


@pytest.mark.parametrize("wrong", range(3))
def test_an_engine_that_is_wrong_in_one_of_its_overlapping_profiles_fails(verify_model, wrong):
    def fault(answer, inputs):
        return {"y": -answer["y"]} if selected(shapes_of(inputs)) == wrong else {}

    with pytest.raises(Failure, match="AccuracyLoss"):
        verify_model(in_pairs(), fault=fault, profiles=OVERLAPPING)


def test_the_warm_up_reaches_each_profile_of_each_instance(verify_model):
    verified = verify_model(in_pairs(), profiles=OVERLAPPING, triton={"warmup": True, "instanceCount": 3})
    warmed, loaded, turn = set(), 0, 0
    while (loaded := loaded + 1) <= 3:  # each instance warms up as it loads, but the runs go round all so far
        for warmup in config_of(verified).model_warmup:
            for _ in range(max(warmup.count, 1)):
                warmed.add((turn, selected({"x": [warmup.batch_size, *warmup.inputs["x"].dims]})))
                turn = (turn + 1) % loaded
    assert len(warmed) == 3 * 3
    assert verified.measurements.not_checked is None


def test_a_profile_that_triton_never_selects_is_named(verify_model):
    verified = verify_model(in_pairs(), profiles=[OVERLAPPING[0], OVERLAPPING[0]])
    assert verified.measurements.not_checked.startswith("Profile 1: Triton selects another one")


def lagging(batch, requests):
    """At one batch size, it gives the answer of so many requests before."""
    answers = deque(maxlen=requests + 1)

    def fault(answer, inputs):
        if len(inputs["x"]) != batch:
            return {}
        answers.append(answer)
        return answers[0]

    return fault


@pytest.mark.parametrize("validation", [{}, {"compareOutputs": False}])
@pytest.mark.parametrize(("batch", "requests", "instances"), [(1, 1, 1), (8, 2, 1), (6, 6, 3)])
def test_a_cuda_graph_that_gives_an_earlier_answer_fails(verify_model, validation, batch, requests, instances):
    triton = GRAPHS | {"instanceCount": instances, "dynamicBatching": {"preferredBatchSizes": [6]}}
    with pytest.raises(Failure, match=r"AccuracyLoss: output 'y' depends on an earlier request .* CUDA graphs off"):
        verify_model(dense(), validation, fault=lagging(batch, requests), triton=triton)


@pytest.mark.parametrize("validation", [{}, {"samples": [{"x": {"shape": [1, 32], "data": normal(32).tolist()}}]}])
def test_a_cuda_graph_that_keeps_its_first_answer_fails(verify_model, validation):
    with pytest.raises(Failure, match="output 'y' is the same for two different requests"):
        verify_model(dense(batch=2), validation, fault=lagging(2, 10_000), triton=GRAPHS)


def test_random_and_constant_outputs_are_not_taken_for_earlier_answers(verify_model):
    text = "g (float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { r = RandomNormalLike(x) y = Add(x, r) z = Sub(x, x) }"
    assert verify_model(parse(text), triton=GRAPHS).measurements.not_checked is None


def test_a_plugins_noise_is_not_taken_for_an_earlier_answer(verify_model):
    random = np.random.default_rng(0)

    def noisy(answer, _):
        return {"y": answer["y"] + random.standard_normal(answer["y"].shape, np.float32)}

    assert verify_model(dense(), {"compareOutputs": False}, fault=noisy, triton=GRAPHS).interface.joining.enabled


@pytest.mark.parametrize(
    ("usual", "batch", "options", "timed"),
    [
        ([8, 32], 8, {}, [[8, 32]]),
        ([8, 32], 8, GRAPHS, [[8, 32], [7, 32]]),
        ([6, 32], 8, GRAPHS, [[6, 32], [8, 32]]),
        ([8, 32], 0, GRAPHS, [[8, 32], [8, 31]]),
    ],
)
def test_with_cuda_graphs_one_timed_shape_has_a_graph_and_one_has_none(usual, batch, options, timed):
    interface = Interface(
        inputs=[tensor("x", -1, -1)],
        outputs=[],
        max_batch_size=batch,
        accepted_shapes=[{"x": span([1, 1], [8, 64], usual)}],
        joining=BatchingStatus(enabled=bool(batch)),
    )
    between = [] if batch else [{"x": [8, 31]}]
    shapes = timed_shapes(interface, between, TritonOptions(**options))
    assert [each["x"] for each in shapes] == timed
    assert sum(each in cuda_graph_shapes(interface, TritonOptions(**options)) for each in shapes) == len(timed) - 1
