"""One JSON line for each request."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc

from enginefleet.controller.manifests.routing import Route, Routing
from tests.router.stage import INFER, request, stub, until
from tests.router.test_tokens import bearer

ROUTING = Routing((Route("old", {"l4": 1}, limits={"l4": 1}),))
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACED = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}


def lines(router, count):
    until(lambda: len(router.log()) >= count)
    found = [json.loads(line) for line in router.log()]
    assert len(found) == count
    return found


def test_a_line_says_who_asked_and_who_answered_and_holds_no_payload(stage):
    pod, router = stage.pod("m-1", gpu_class="l4"), stage.router(ROUTING, tokens={"shop": "hidden"}, access_log=True)
    router.await_pods(1)
    headers = bearer("hidden") | TRACED
    answer = router.ask(headers | {"x-request-id": "order-7"}, f"{INFER}?q=hidden", b"hidden")
    assert answer.getheader("x-request-id") == "order-7"
    refused = router.ask({})
    with router.grpc() as channel:
        _, call = stub(channel).ModelInfer.with_call(request(), metadata=[*headers.items()])
        lines(router, 3)
        pod.failure = (400, "hidden", grpc.StatusCode.INVALID_ARGUMENT)
        for metadata in (headers, {}):
            assert stub(channel).ModelInfer.future(request(), metadata=[*metadata.items()]).exception()
    first, second, *calls = lines(router, 5)
    assert abs(datetime.fromisoformat(first.pop("time")) - datetime.now(UTC)) < timedelta(seconds=30)
    assert all(0 <= first.pop(field) < 5000 for field in ("queueMs", "podMs", "totalMs"))
    assert first == {
        "id": "order-7",
        "traceId": TRACE,
        "caller": "shop",
        "method": "POST",
        "path": INFER,
        "status": 200,
        "grpcStatus": None,
        "release": "old",
        "class": "l4",
        "pod": "m-1",
    }
    assert [second[field] for field in ("id", "status", "caller", "pod")] == [
        refused.getheader("x-request-id"),
        *(401, None, None),
    ]
    assert [(each["grpcStatus"], each["pod"]) for each in calls] == [(0, "m-1"), (3, "m-1"), (16, None)]
    assert calls[0]["id"] == dict(call.initial_metadata())["x-request-id"] != calls[1]["id"]
    assert [each["traceparent"] for each in pod.headers] == [TRACED["traceparent"]] * 3
    assert "hidden" not in "".join(router.log())


def test_a_slow_request_shows_where_its_time_went(stage):
    router = stage.router(ROUTING, access_log=True)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(router.call) for _ in range(2)]
        until(lambda: router.counters().held == 2)
        time.sleep(1)
        stage.operator_is_up = False
        stage.pod("m-1", gpu_class="l4").seconds = 0.5
        stage.operator_is_up = True
        assert [call.result()[0] for call in calls] == [200, 200]
    held, also_queued = lines(router, 2)
    assert held["queueMs"] >= 1000
    assert also_queued["queueMs"] > held["queueMs"] + 300
    for line in (held, also_queued):
        assert 495 <= line["podMs"] < 950
        assert abs(line["totalMs"] - line["queueMs"] - line["podMs"]) < 100


def test_a_client_that_leaves_is_logged(stage):
    router = stage.router(ROUTING, access_log=True)

    with router.grpc() as channel:
        held = stub(channel).ModelInfer.future(request())
        until(lambda: router.counters().held)
        time.sleep(0.3)
        held.cancel()
        lines(router, 1)
        (pod := stage.pod("m-1")).go.clear()
        router.await_pods(1)
        call, connection = stub(channel).ModelInfer.future(request()), router.http()
        connection.request("POST", INFER, b"{}")
        until(lambda: len(pod.in_flight) == 2)
        time.sleep(0.3)
        call.cancel(), connection.close()
    first, *others = found = lines(router, 3)
    assert (first["pod"], first["queueMs"] > 200) == (None, True)
    assert [(line["pod"], line["podMs"] > 200) for line in others] == [("m-1", True)] * 2
    assert [(line["status"], line["grpcStatus"]) for line in found] == [(499, None)] * 3


def test_a_line_is_valid_whatever_a_client_sends(stage):
    stage.pod("m-1")
    router = stage.router(ROUTING, access_log=True)
    router.await_pods(1)
    odd = b'"\\%s{}\xff\xc3'
    requests = [
        b"GET /" + b'"\\%s' * 2000 + b" HTTP/1.1\r\nx-request-id: " + odd + b"\r\ntraceparent: " + odd,
        b"X" * 5000 + b" / HTTP/1.1\r\nx-request-id: " + b"a" * 5000,
        b"GET /" + odd[:-2] + b" HTTP/1.1",
    ]
    for text in (odd, *requests):
        with socket.create_connection((router.address, 8000)) as connection:
            connection.sendall(text + b"\r\nhost: m\r\n\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 ")
    first, second, _ = lines(router, 3)
    assert [(len(line["id"]), line["traceId"]) for line in (first, second)] == [(36, None)] * 2


def test_there_is_no_log_by_default_and_a_traceparent_still_passes(stage):
    pod, router = stage.pod("m-1"), stage.router(ROUTING)
    assert router.ask(TRACED).status == 200
    with router.grpc() as channel:
        stub(channel).ModelInfer(request(), metadata=[*TRACED.items()])
    assert [each["traceparent"] for each in pod.headers] == [TRACED["traceparent"]] * 2
    assert router.log() == []
