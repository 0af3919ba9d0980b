"""What the router remembers of the load for the autoscaler."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import onnx
import pytest

from e2e.models import tiny
from enginefleet.controller.manifests.routing import LoadWatch, Route, Routing
from enginefleet.controller.reconcile.router_client import has_callers
from tests.router.stage import exchange, request, stub, until

WATCH = LoadWatch(window_seconds=60, span_seconds=30, target_seconds=0.3, work_seconds=0.1, is_for_first_token=False)
SCALED = Routing((Route("old", {"fast": 40}, limits={"fast": 2}),), load=WATCH)


def watching(stage, routing=SCALED):
    pod, router = stage.pod("one", gpu_class="fast"), stage.router(routing)
    router.await_pods(1)
    until(lambda: (load := router.counters().load) and load.arrivals)
    return pod, router


def answers(router, count):
    until(lambda: (seen := router.counters().load.classes.get("fast")) and seen.answered >= count)
    return router.counters().load.classes["fast"]


def test_it_counts_each_inference_request_once_and_times_the_answers(stage):
    pod, router = watching(stage)
    kept_alive = router.http()
    with router.grpc() as channel:
        for _ in range(10):
            exchange(kept_alive)
            stub(channel).ModelInfer(request())
            router.call("/v2/health/ready", None)
    pod.seconds = 0.4
    router.call()
    kept_alive.close()

    seen, load = answers(router, 21), router.counters().load
    assert sum(load.arrivals) == 21
    assert seen.answered == seen.timed == sum(seen.buckets.values()) == 21
    assert seen.late >= 1
    assert 0 < seen.fastest < 0.3 < 0.4 <= seen.quantile_seconds(0.99)
    assert 0.4 < seen.seconds < 21 * seen.quantile_seconds(1)
    assert 1 <= seen.pod_seconds <= len(load.arrivals) + 1


def test_it_reports_a_queue_at_once_and_is_otherwise_silent(stage):
    pod, router = watching(stage)
    assert not asyncio.run(has_callers(router.address, 0.3))
    pod.go.clear()
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(router.call) for _ in range(3)]
        assert asyncio.run(has_callers(router.address, 10))
        assert router.counters().load.queued == 1
        pod.go.set()
        assert {call.result()[0] for call in calls} == {200}


def test_it_reports_a_burst_that_no_request_waits_in(stage):
    _, router = watching(stage)
    for _ in range(20):
        router.call()
    assert asyncio.run(has_callers(router.address, 10))
    time.sleep(1.2)
    router.counters()
    assert not asyncio.run(has_callers(router.address, 0.3))


def test_it_keeps_one_window_and_nothing_once_it_is_not_asked_to(stage):
    _, router = watching(stage, replace(SCALED, load=replace(WATCH, window_seconds=2, span_seconds=1)))
    router.call()
    until(lambda: router.counters().load.arrivals == [0, 1])
    until(lambda: router.counters().load.arrivals == [0, 0])
    stage.reroute(router, replace(SCALED, load=None))
    assert router.counters().load is None
    assert router.call()[0] == 200


@pytest.mark.long
def test_it_learns_the_rows_of_a_request_from_the_real_triton(stage, tmp_path):
    (version := tmp_path / "repository/m/1").mkdir(parents=True)
    onnx.save(tiny.times(2), version / "model.onnx")
    tensor = '{} {{ name: "{}" data_type: TYPE_FP32 dims: 4 }}'
    config = f'backend: "onnxruntime" max_batch_size: 8 {tensor.format("input", "x")} {tensor.format("output", "y")}'
    (version.parent / "config.pbtxt").write_text(config)
    stage.tritons(1, tmp_path / "repository")
    router = stage.router(replace(SCALED, load=replace(WATCH, span_seconds=2)))
    router.await_pods(1)
    for rows in (3, 1):
        body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [rows, 4], "data": [0] * 4 * rows}]})
        until(lambda b=body, r=rows: router.call(body=b)[0] == 200 and router.counters().load.rows_per_request == r, 20)


@pytest.mark.long
def test_a_language_model_is_timed_to_its_first_token_however_long_that_takes(stage):
    pod, router = watching(stage, replace(SCALED, load=replace(WATCH, span_seconds=60, is_for_first_token=True)))
    router.call()
    pod.seconds = 11
    assert router.call("/v2/models/m/generate_stream") == (200, "data: one 2\n\n" * 2)
    seen = answers(router, 2)
    assert seen.timed == 1
    assert 11 <= seen.seconds < 22
    assert seen.in_flight_seconds >= 20
