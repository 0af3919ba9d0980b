"""Stateful models in real Tritons, behind two real routers."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient import grpc

from e2e.models import sequences
from e2e.models.repositories import write
from e2e.models.sequences import CLIENTS, MODELS, STREAMS
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Route, Routing, Sequences
from tests.router.stage import request, stub, until
from tests.unit.engine.model_repository.repositories import MIXING, ensemble, ports, step, verified


def routing(idle_seconds=60, stateless=()):
    return Routing((Route("old", {}),), sequences=Sequences(idle_seconds, stateless))


def routers(stage, pods, *arguments, **spec):
    both = [stage.router(routing(*arguments), **spec) for _ in range(2)]
    for router in both:
        router.await_pods(pods)
    return both


def appoint(pod, both):
    pod.labels = pod.labels | SEQUENCE_POD
    until(lambda: all(router.counters().sequence_pods == 1 for router in both))


def test_every_client_gets_the_right_sum_and_streams_spread(stage, tmp_path):
    pods = stage.tritons(2, write(tmp_path / "repository", sequences.repository(60)))
    both = routers(stage, 2)
    appoint(pods[0], both)
    sequences.check_every_client([router.address for router in both])
    assert [sequences.pods_reached(STREAMS[name], both[0].address) for name in ("stream", "large stream")] == [2, 2]
    assert both[1].counters().releases["old"].requests == len(CLIENTS) * len(MODELS) * 4


def test_only_stateless_models_are_balanced_and_steps_wait_for_one_sequence_pod(stage):
    first, second = stage.pod("first"), stage.pod("second")
    router = stage.router(routing(stateless=("m",)), wake_timeout_seconds=2)
    router.await_pods(2)
    stateful = request()
    stateful.model_name = "other"
    with router.grpc() as channel, ThreadPoolExecutor() as pool:
        assert {router.call()[1] for _ in range(4)} == {"first 2", "second 2"}
        assert {stub(channel).ModelInfer(request()).id for _ in range(4)} == {"first 0", "second 0"}

        held = [pool.submit(router.call, "/v2/models/other/infer"), stub(channel).ModelInfer.future(stateful)]
        until(lambda: router.counters().held == 2)
        assert router.counters().sequence_pods == 0
        second.labels = second.labels | SEQUENCE_POD
        assert held[0].result() == (200, "second 2")
        assert held[1].result().id == "second 0"

        second.failure = (503, "stopping", None)
        assert router.call("/v2/models/other/versions/1/infer") == (503, "stopping")

        first.labels = first.labels | SEQUENCE_POD
        until(lambda: router.counters().sequence_pods == 0)
        refused = stub(channel).ModelInfer.future(stateful)
        assert router.call("/v2/models/other/infer")[0] == 503
        assert "state of this sequence" in refused.exception().details()


@pytest.mark.long
def test_a_stream_waits_after_its_id_has_moved_and_longer_after_it_has_moved_back(stage):
    idle, pods = 6, {name: stage.pod(name) for name in "ab"}
    router = stage.router(routing(idle))
    router.await_pods(2)

    def timed(*, start):
        step, began = request(), time.monotonic()
        step.parameters["sequence_id"].int64_param, step.parameters["sequence_start"].bool_param = 7, start
        (answer,) = stub(channel).ModelStreamInfer(iter([step]))
        return answer.infer_response.id[0], time.monotonic() - began

    with router.grpc() as channel:
        own, _ = timed(start=True)
        pods[own].is_ready, left = False, time.monotonic()
        stage.reroute(router, router.routing)
        other, seconds = timed(start=True)
        assert other != own
        assert seconds > 2
        pods[own].is_ready = True
        stage.reroute(router, router.routing)
        assert timed(start=True)[0] == timed(start=False)[0] == own
        assert time.monotonic() - left > idle + 3


@pytest.mark.long
def test_no_sum_is_wrong_while_pods_come_and_go_and_a_router_restarts(stage, tmp_path):
    pods = stage.tritons(3, write(tmp_path / "repository", sequences.repository(12)))
    pods[2].is_ready = False
    both = routers(stage, 2, 12)
    appoint(pods[0], both)
    hosts = [router.address for router in both]
    with sequences.never_a_wrong_sum(hosts, streams=10, pause=0.1):
        for pod, seconds in ((2, 5), (2, 5), (1, 4), (1, 4), (2, 16)):
            time.sleep(1)
            pods[pod].is_ready = not pods[pod].is_ready
            time.sleep(seconds)
        (new := stage.router(routing(12))).await_pods(3)
        hosts[0] = new.address
        both[0].terminate()


@pytest.mark.long
def test_no_request_changes_anothers_answer_and_no_stream_is_cut(stage, tmp_path, monkeypatch):
    batched, waiting = f'backend: "onnxruntime" max_batch_size: 4 {ports()}', "max_queue_delay_microseconds: 300000"
    idle = "max_sequence_idle_microseconds: 60000000"
    configs = {
        "dynamic": f"{batched} dynamic_batching {{ {waiting} }}",
        "direct": f"{batched} sequence_batching {{ {idle} direct {{ {waiting} minimum_slot_utilization: 1 }} }}",
        "oldest": f"{batched} sequence_batching {{ {idle} oldest {{ {waiting} max_candidate_sequences: 4 }} }}",
    }
    files = {f"{name}/config.pbtxt": config for name, config in configs.items()}
    files |= {f"{name}/1/model.onnx": MIXING for name in configs}
    for name in configs:
        files |= {f"to-{name}/config.pbtxt": ensemble(step(name, "x", "y"), batch=4), f"to-{name}/1/.keep": ""}
    found = verified(tmp_path, monkeypatch, files).repository
    found.write(tmp_path / "guarded", tmp_path, tmp_path / "source", Path.symlink_to)
    ageing = ["--grpc-max-connection-age=300"]
    (guarded,) = stage.tritons(1, tmp_path / "guarded", [*ageing, *found.launch.arguments])
    (as_saved,) = stage.tritons(1, tmp_path / "source")

    def answers(triton, model):
        def ask(value):
            x = grpc.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.full((1, 4), value, np.float32))
            return client.infer(model, [x], sequence_id=value, sequence_start=True).as_numpy("y").tolist()

        with grpc.InferenceServerClient(f"{triton.address}:8001") as client, ThreadPoolExecutor(4) as pool:
            return list(pool.map(ask, [1, 2, 3, 4]))

    alone = [[[2 * value] * 4] for value in (1, 2, 3, 4)]
    for model in (*configs, *(f"to-{name}" for name in configs)):
        assert answers(guarded, model) == alone != answers(as_saved, model), model

    def slowly():
        for _ in range(3):
            yield request()
            time.sleep(1)

    with grpc.InferenceServerClient(f"{guarded.address}:8001") as client:
        assert len(list(client._client_stub.ModelStreamInfer(slowly()))) == 3
