"""Answers name their release, and a request may name the one that it wants."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from enginefleet.controller.manifests.routing import SEQUENCE_POD, Route, Routing, Sequences
from enginefleet.controller.views.router import RouterCounters
from tests.router.stage import request, stub, until
from tests.router.test_balancing import answers, samples

HEADER = "enginefleet-release"
OLD, NEW = Route("old", {"l4": 10}, limits={"l4": 2}), Route("new", {"l4": 10}, limits={"l4": 2})
DARK = Routing((OLD, Route("new", {"l4": 10}, 0, {"l4": 2})))
WITHDRAWN = Routing((OLD, Route("new", {}, 0, is_withdrawn=True)))


def both(stage, routing, **spec):
    old, new = stage.pod("old", "old", "l4"), stage.pod("new", "new", "l4")
    router = stage.router(routing, **spec)
    until(lambda: router.counters().pods)
    return old, new, router


def asking(router, release, **options):
    response = router.ask({HEADER: release} if release else {}, **options)
    return response.status, response.getheader(HEADER), response.text


@pytest.mark.parametrize("routing", [DARK, Routing((OLD, NEW))], ids=["canary", "rollout"])
def test_a_request_goes_to_the_release_that_it_names_and_each_answer_names_its_own(stage, routing):
    _, new, router = both(stage, routing)
    with router.grpc() as channel:
        for release in ("old", "new") * 3:
            metadata = [(HEADER, release)]
            assert asking(router, release) == (200, release, f"{release} 2")
            assert asking(router, release, path="/v2/models/m/stats", body=None) == (200, release, f"{release} 8000")
            for size in (1, 1 << 20):
                answer, call = stub(channel).ModelInfer.with_call(request(size), metadata=metadata)
                assert (answer.id, dict(call.initial_metadata())[HEADER]) == (f"{release} {size}", release)
            stream = stub(channel).ModelStreamInfer(iter([request()]), metadata=metadata)
            assert [each.infer_response.id for each in stream] == [f"{release} 0"]
            assert dict(stream.initial_metadata())[HEADER] == release
        for _ in range(6):
            _, release, text = asking(router, None)
            assert text == f"{release} 2"
            answer, call = stub(channel).ModelInfer.with_call(request())
            assert answer.id == f"{dict(call.initial_metadata())[HEADER]} 0"

        new.failure = (500, "CUDA error", grpc.StatusCode.INTERNAL)
        assert asking(router, "new") == (500, "new", "CUDA error")
        failed = stub(channel).ModelInfer.future(request(), metadata=[(HEADER, "new")])
        assert dict(failed.trailing_metadata())[HEADER] == "new"
        new.failure = (503, "stopping")  # which is tried again
        assert asking(router, "new") == (503, "new", "stopping")


def test_a_canary_without_a_share_gets_no_other_request_and_a_withdrawn_one_gets_none(stage):
    old, new, router = both(stage, DARK, wake_timeout_seconds=1, queue_timeout_seconds=2)
    assert asking(router, "new")[0] == 200
    assert set(answers(router, 30)) == {"old"}
    old.is_ready = False
    router.await_pods(0)
    assert asking(router, None) == (503, None, '{"error":"no pod of the model is ready"}')
    assert asking(router, "old") == (503, None, '{"error":"no pod of that release is ready"}')
    assert asking(router, "new")[0] == 200

    old.is_ready = True
    new.go.clear()
    with ThreadPoolExecutor() as pool, router.grpc() as channel:
        calls = [pool.submit(asking, router, "new") for _ in range(3)]
        until(lambda: len(new.in_flight) == 2 and samples(router, "queued_requests"))
        stage.reroute(router, WITHDRAWN)
        new.go.set()
        assert sorted(call.result()[:2] for call in calls) == [(200, "new"), (200, "new"), (503, None)]
        refusal = "the model serves no release of that name, only: old"
        for release in ("new", '"%[src]'):
            assert asking(router, release) == (404, None, f'{{"error":"{refusal}"}}')
            call = stub(channel).ModelInfer.future(request(), metadata=[(HEADER, release)])
            assert (call.code(), call.details()) == (grpc.StatusCode.NOT_FOUND, refusal)


def test_only_the_name_of_a_current_release_wakes_a_model(stage):
    router = stage.router(Routing(DARK.routes, may_sleep=True))
    until(lambda: router.counters().routing)
    assert asking(router, "other")[0] == 404
    assert asking(router, "new", path="/v2/health/ready", body=None)[0] == 200
    assert not router.counters().was_used
    with ThreadPoolExecutor() as pool:
        held = pool.submit(asking, router, "new")
        until(lambda: router.counters().held == 1)
        stage.pod("old")
        router.await_pods(1)
        assert not held.done()
        stage.pod("new", "new")
        assert held.result() == (200, "new", "new 2")


def test_more_releases_than_pools_take_turns(stage):
    releases = [f"r{number}" for number in range(6)]
    for release in releases:
        stage.pod(release, release)
    router = stage.router(Routing((Route("r0", {}),)))
    router.await_pods(6)
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda release: asking(router, release), releases * 2)
        assert list(found) == [(200, release, f"{release} 2") for release in releases * 2]


@pytest.mark.parametrize(("routes", "named"), [((OLD,), "old"), ((OLD, NEW), None)])
def test_a_pod_that_only_dns_knows_has_a_release_if_there_is_no_other(stage, routes, named):
    router = stage.router(Routing(routes))
    until(lambda: router.counters().routing)
    stage.operator_is_up = False
    time.sleep(0.1)
    stage.pod("found")
    stage.expire_dns()
    assert asking(router, None) == (200, named, "found 2")


def test_a_sequence_stays_with_its_pod_whatever_release_it_names(stage):
    old, _, router = both(stage, Routing(DARK.routes, sequences=Sequences(60, ("plain",))))
    old.labels |= SEQUENCE_POD
    assert asking(router, "old") == (200, "old", "old 2")
    assert asking(router, "new")[:2] == (409, None)
    assert asking(router, "new", path="/v2/models/plain/infer") == (200, "new", "new 2")
    with router.grpc() as channel:
        call = stub(channel).ModelInfer.future(request(), metadata=[(HEADER, "new")])
        assert call.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_each_release_has_its_latency_since_the_canary_started(stage):
    _, new, router = both(stage, Routing((OLD,)))
    answers(router, 4)
    stage.reroute(router, DARK)
    assert router.counters().of(["old", "new"]).quantile_seconds(0.5) is None
    new.seconds = 0.2
    for release in ("old", "new") * 3:
        asking(router, release)
    counters = RouterCounters.total([router.counters()] * 2).releases
    assert [(counters[name].requests, sum(counters[name].buckets.values())) for name in ("old", "new")] == [(6, 6)] * 2
    assert counters["old"].quantile_seconds(0.5) < 0.2 <= counters["new"].quantile_seconds(0.5) < 1
