"""More requests than the pods can answer."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from enginefleet.controller.manifests.routing import Route, Routing
from tests.router.stage import request, stub, until
from tests.router.test_balancing import samples

OLD = Route("old", {"l4": 10}, limits={"l4": 4})
TOO_LATE = "no pod could take the request in time"


def started(stage, routing=None, **spec):
    pod = stage.pod("a", gpu_class="l4")
    router = stage.router(routing or Routing((OLD,)), **spec)
    router.await_pods(len(stage.pods))
    return pod, router


def test_a_request_that_has_waited_too_long_is_refused_and_counted_and_one_at_work_is_not(stage):
    pod, router = started(stage, queue_timeout_seconds=1)
    pod.go.clear()
    pod.answer_bytes = 8 << 20
    with router.grpc() as channel, ThreadPoolExecutor(6) as pool:
        over_http = [pool.submit(router.call) for _ in range(6)]
        over_grpc = [stub(channel).ModelInfer.future(request()) for _ in range(6)]
        until(lambda: samples(router, "queued_requests") == {(): 4})
        until(lambda: samples(router, "shed_requests_total") == {(): 4})
        assert len(pod.in_flight) == 8
        pod.go.set()
        assert Counter(call.result() for call in over_http) == {(200, "a 2"): 4, (503, f'{{"error":"{TOO_LATE}"}}'): 2}
        outcomes = Counter((call.code(), call.details()) for call in over_grpc)
        assert outcomes == {(grpc.StatusCode.OK, ""): 4, (grpc.StatusCode.UNAVAILABLE, TOO_LATE): 2}
    assert router.counters().releases["old"].errors == 0


def test_streams_and_large_calls_take_no_place_in_the_queue_and_block_nothing(stage):
    pod, router = started(stage)
    pod.go.clear()
    with router.grpc() as channel:
        streams = [stub(channel).ModelStreamInfer(iter([request()])) for _ in range(6)]
        calls = [stub(channel).ModelInfer.future(request(size)) for size in [600_000, 10_000] * 20]
        until(lambda: len(pod.in_flight) == 6 + 20 + 4)
        pod.go.set()
        assert [call.result(20).id for call in calls] == ["a 600000", "a 10000"] * 20
        assert [len(list(stream)) for stream in streams] == [1] * 6


def test_large_calls_are_refused_at_once_when_they_would_wait_too_long(stage):
    pod, router = started(stage, queue_timeout_seconds=1)
    pod.seconds, calls = 0.1, []
    with router.grpc() as channel:
        while not samples(router, "shed_requests_total"):
            assert len(calls) < 99
            calls += [stub(channel).ModelInfer.future(request(20_000)) for _ in range(3)]
            time.sleep(0.1)
        until(lambda: all(call.done() for call in calls), 20)
        assert {call.details() for call in calls} == {"", TOO_LATE}
        until(lambda: not stub(channel).ModelInfer.future(request(20_000)).exception())


def test_requests_that_wait_for_a_withdrawn_canary_are_answered_by_the_other_pods(stage):
    canary = stage.pod("canary", "new", "l4")
    _, router = started(stage, Routing((OLD, Route("new", {"l4": 10}, 99, {"l4": 2}))))
    canary.go.clear()
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(router.call) for _ in range(10)]
        until(lambda: len(canary.in_flight) == 2 and samples(router, "queued_requests"))
        stage.reroute(router, Routing((OLD, Route("new", {}, 0, is_withdrawn=True))))
        until(lambda: sum(call.done() for call in calls) == 8)
        canary.go.set()
        assert Counter(call.result() for call in calls) == {(200, "a 2"): 8, (200, "canary 2"): 2}


@pytest.mark.long
def test_a_pod_that_answers_many_at_once_is_given_more(stage, monkeypatch):
    pod, router = started(stage)
    most = []
    monkeypatch.setattr(pod, "_work", lambda size: (most.append(1), time.sleep(0.2), most.pop(), "")[-1])
    with ThreadPoolExecutor(50) as pool:
        calls = [pool.submit(router.call) for _ in range(600)]
        until(lambda: len(most) > 20)
        assert {call.result()[0] for call in calls} == {200}
