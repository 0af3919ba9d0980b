"""How the router spreads requests over pods and canaries, and what it counts."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e.cluster.shell import REPOSITORY
from enginefleet.controller.manifests.routing import Route, Routing
from tests.router.stage import exchange, request, stub, until

OLD = Route("old", {"slow": 10, "fast": 40})
PLAIN = Routing((OLD,))


def canary(percent):
    return Routing((OLD, Route("new", {"fast": 40}, percent)))


def answers(router, count):
    connection = router.http()
    return Counter(exchange(connection)[1].split()[0] for _ in range(count))


def samples(router, name):
    families = text_string_to_metric_families(router.admin("/metrics")[1])
    found = (sample for family in families for sample in family.samples if sample.name == f"enginefleet_router_{name}")
    return {tuple(sample.labels.values())[1:]: sample.value for sample in found if sample.value}


def test_requests_in_flight_follow_speed_and_one_channel_uses_every_pod(stage):
    slow, fast = stage.pod("slow", gpu_class="slow"), stage.pod("fast", gpu_class="fast")
    router = stage.router(PLAIN)
    router.await_pods(2)
    with router.grpc() as channel, ThreadPoolExecutor(25) as pool:
        for send in (lambda: stub(channel).ModelInfer.future(request()), lambda: pool.submit(router.call)):
            slow.go.clear(), fast.go.clear()
            calls = [send() for _ in range(25)]
            until(lambda: len(slow.in_flight + fast.in_flight) == 25)
            assert len(slow.in_flight) in (4, 5, 6)
            counters = router.counters()
            assert counters.releases["old"].in_flight == 25
            assert counters.idle_seconds == 0
            slow.go.set(), fast.go.set()
            assert all(call.result() for call in calls)
    assert sum(samples(router, "request_seconds_count").values()) == router.counters().releases["old"].requests == 50
    assert set(samples(router, "requests_total")) == {("old", "slow", "ok"), ("old", "fast", "ok")}


def test_the_docs_list_every_metric_with_its_labels(stage):
    rows = re.findall(r"^\| `(enginefleet_router_\w+)` \|(.*?)\|", (REPOSITORY / "docs/alerts.md").read_text(), re.M)
    families = text_string_to_metric_families(stage.router(PLAIN, tokens={"shop": "token"}).admin("/metrics")[1])
    exported = {
        family.name + "_total" * (family.type == "counter"): [*family.samples[-1].labels] for family in families
    }
    assert {name: re.findall(r"\w+", labels) for name, labels in rows} == exported


def test_streams_large_bodies_and_tritons_metrics_pass(stage):
    stage.pod("a", gpu_class="fast")
    router = stage.router(PLAIN)
    router.await_pods(1)
    assert router.call(body=bytes(40 << 20)) == (200, f"a {40 << 20}")
    until(lambda: router.call("/metrics", None, 8002) == (200, "a 8002"))
    with router.grpc() as channel:
        assert stub(channel).ModelInfer(request(40 << 20)).id == f"a {40 << 20}"
        questions = SimpleQueue()
        stream = stub(channel).ModelStreamInfer(iter(questions.get, None))
        for size in (1, 1 << 20, 3):
            questions.put(request(size))
            assert next(stream).infer_response.id == f"a {size}"
        assert router.counters().idle_seconds == 0
        questions.put(None)
        assert list(stream) == []
    until(lambda: router.counters().idle_seconds > 0)


def test_pods_of_no_known_class_get_requests_and_dns_may_fail(stage):
    stage.dns_is_up = False
    known = stage.pod("known", gpu_class="fast")
    unlabelled = stage.pod("unlabelled")
    stage.pod("later", "new", "fast")
    router = stage.router(PLAIN)
    router.await_pods(3)
    assert set(answers(router, 30)) == {"known", "unlabelled", "later"}
    assert samples(router, "pods") == {("old", "fast"): 1, ("old", "unknown"): 1, ("new", "fast"): 1}

    unlabelled.labels = known.labels
    until(lambda: samples(router, "pods") == {("old", "fast"): 2, ("new", "fast"): 1})

    stage.operator_is_up = False
    known.stop()
    assert set(answers(router, 30)) == {"unlabelled", "later"}
    router.await_pods(2)
    assert set(answers(router, 30)) == {"unlabelled", "later"}


def test_a_canary_gets_its_share_and_keeps_its_counts_until_that_changes(stage):
    old, _ = stage.pod("old", "old", "slow"), stage.pod("new", "new")
    router = stage.router(canary(20))
    router.await_pods(2)

    def counts():
        return {name: one.requests for name, one in router.counters().releases.items() if one.requests}

    assert 15 < (share := answers(router, 200))["new"] < 70
    assert counts() == share

    stage.pod("another", "old", "fast")
    stage.reroute(router, Routing((Route("old", {"slow": 20, "fast": 30}), Route("new", {"fast": 40}, 20))))
    assert counts() == share
    stage.pods.pop()

    old.is_ready = False
    router.await_pods(1)
    assert set(answers(router, 20)) == {"new"}
    old.is_ready = True
    router.await_pods(2)

    stage.reroute(router, canary(0))
    assert counts() == {}
    assert set(answers(router, 30)) == {"old"}
    assert sum(samples(router, "requests_total").values()) == 250


def test_only_the_servers_errors_count(stage):
    pod = stage.pod("a", gpu_class="fast")
    router = stage.router(PLAIN)
    router.await_pods(1)
    code = grpc.StatusCode
    mistakes = [
        (400, "unexpected shape", code.INVALID_ARGUMENT),
        (404, "unknown model", code.NOT_FOUND),
        (501, "not for a decoupled model", code.UNIMPLEMENTED),
        (429, "too many", code.RESOURCE_EXHAUSTED),
        (500, "failed to parse the request JSON buffer: Invalid value. at 0", code.INTERNAL),
        (500, "[request id: 1] request specifies invalid shape for input 'x', é", code.INTERNAL),
    ]
    faults = [(500, "CUDA error", code.INTERNAL), (503, "exiting", code.UNAVAILABLE), (500, "", code.UNKNOWN)]
    with router.grpc() as channel:
        for failures, counted in ((mistakes, 0), (faults, 6)):
            for pod.failure in failures:
                assert router.call() == pod.failure[:2]
                with pytest.raises(grpc.RpcError) as raised:
                    stub(channel).ModelInfer(request())
                assert raised.value.code() == pod.failure[2]
            counters = router.counters().releases["old"]
            assert counters.requests == counted
            assert counters.errors == counted

        pod.failure = None
        pod.go.clear()
        impatient, connection = stub(channel).ModelInfer.future(request()), router.http()
        connection.request("POST", "/v2/models/m/infer", b"{}")
        until(lambda: len(pod.in_flight) == 2)
        impatient.cancel(), connection.close()
        until(lambda: router.counters().releases["old"].in_flight == 0)
        assert router.counters().releases["old"].errors == 6

    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(router.call)
        until(lambda: len(pod.in_flight) == 3)
        pod.stop()
        assert doomed.result()[0] == 502
    assert router.counters().releases["old"].errors == 7


def test_ipv6_on_either_side(stage):
    pod = stage.pod("six", gpu_class="fast", address="::1")
    router = stage.router(PLAIN)
    router.await_pods(1)
    assert router.call() == (200, "six 2")
    assert samples(router, "pods") == {("old", "fast"): 1}
    pod.stop()
    stage.pod("four")
    router = stage.router(PLAIN, address="::1")
    router.await_pods(1)
    assert router.call() == (200, "four 2")
