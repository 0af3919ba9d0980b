"""Kept-alive HTTP and one gRPC channel, with no retries, while pods and routers come and go."""

import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from enginefleet.controller.manifests.router import KUBELET_PORT
from enginefleet.controller.manifests.routing import Route, Routing
from enginefleet.controller.views.router import ADMIN_PORT
from tests.router.stage import exchange, request, stub, until

ROUTING = Routing((Route("old", {"fast": 2, "slow": 1}),))


def test_no_request_is_lost_as_a_pod_is_replaced_and_then_the_router(stage):
    old = stage.pod("old", gpu_class="fast", ages=True)
    first = stage.router(ROUTING)
    first.await_pods(1)
    answers, stop, connection, channel = Counter(), threading.Event(), first.http(), first.grpc()
    service = [first]

    def over_http():
        while not stop.wait(0.01):
            connection.host = service[0].address  # for the next connection, if the router ends this one
            status, text = exchange(connection, body=bytes(100_000))
            assert status == 200
            answers["http", text.split()[0], connection.sock and connection.sock.getpeername()[0]] += 1

    def over_grpc():
        while not stop.wait(0.01):
            answers["grpc", stub(channel).ModelInfer(request(100_000)).id.split()[0]] += 1

    def answered(*key):
        assert all(not client.done() or client.result() for client in clients)
        return answers[key] > 5

    with channel, ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for client in (over_http, over_grpc, over_grpc)]
        try:
            until(lambda: answered("http", "old", first.address) and answered("grpc", "old"))
            own_port = connection.sock.getsockname()
            stage.pod("new", "new")
            first.await_pods(2)
            old.is_ready = False
            first.await_pods(1)
            until(lambda: not old.in_flight and answered("http", "new", first.address) and answered("grpc", "new"))
            old.stop()
            assert connection.sock.getsockname() == own_port

            # Both routers share the gRPC port, as they would share the Service's address.
            service[0] = stage.router(ROUTING, grpc_address=first.address)
            service[0].await_pods(1)
            first.terminate()
            before = answers["grpc", "new"]
            until(lambda: answered("http", "new", service[0].address) and answers["grpc", "new"] > before + 10)
        finally:
            stop.set()
        assert [client.result() for client in clients] == [None] * 3


def answering(router):
    return {router.call()[1].split()[0] for _ in range(10)}


def test_with_the_operator_down_and_dns_behind_a_stopping_pod_leaves_and_a_new_one_joins(stage):
    stopping, _ = stage.pod("stopping"), stage.pod("staying")
    router = stage.router(ROUTING)
    router.await_pods(2)
    stage.operator_is_up = False
    stopping.is_ready = False
    router.await_pods(1)
    assert answering(router) == {"staying"}

    stage.pod("new")
    stage.pod("another model's", model_uid="other")  # at an address that DNS still has for this one
    stage.expire_dns()
    router.await_pods(2)
    assert answering(router) == {"staying", "new"}


def test_a_pod_that_the_routes_drop_gets_no_request_though_dns_still_has_it(stage):
    leaving, _ = stage.pod("leaving"), stage.pod("staying")
    router = stage.router(ROUTING)
    router.await_pods(2)
    leaving.is_ready = False
    stage.reroute(router, ROUTING)
    assert answering(router) == {"staying"}


def test_pods_that_failed_their_health_checks_come_back(stage):
    pods = [stage.pod("current"), stage.pod("earlier", model_uid=None)]
    router = stage.router(ROUTING)
    router.await_pods(2)
    for pod in pods:
        pod.is_healthy = False
    until(lambda: "no pod" in router.call("/v2/health/ready", None)[1])
    for pod in pods:
        pod.is_healthy = True
    router.await_pods(2)
    assert answering(router) == {"current", "earlier"}


def test_grpc_calls_share_their_connections_to_a_pod(stage, monkeypatch):
    pod, peers = stage.pod("a"), []
    monkeypatch.setattr(pod, "on_call", lambda context: peers.append(context.peer()))
    router = stage.router(ROUTING)
    router.await_pods(1)
    with router.grpc() as channel:
        began = time.monotonic()
        for _ in range(300):
            stub(channel).ModelInfer(request())
            time.sleep(0.002)
    assert len(set(peers)) <= (time.monotonic() - began) / 0.15 + 2  # one for each twentieth of the drain


def test_a_router_is_ready_if_it_reaches_the_pods_or_there_are_none(stage):
    stage.operator_is_up = stage.dns_is_up = False
    unreachable = stage.pod("unreachable")
    unreachable.stop()
    router = stage.router(Routing(ROUTING.routes, may_sleep=True))
    assert router.probe("/ready") == 503
    unreachable.is_ready = stage.operator_is_up = True
    until(lambda: router.counters().routing)
    assert router.probe("/ready") == 503
    unreachable.is_ready = False
    until(lambda: router.probe("/ready") == 200)


def test_a_stopping_router_finishes_its_requests_after_the_operator_and_the_kubelet_have_hung_up(stage):
    pod = stage.pod("slow")
    router = stage.router(ROUTING)
    router.await_pods(1)
    pod.go.clear()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(router.call)
        until(lambda: pod.in_flight)
        for port, path in ((ADMIN_PORT, "/callers?20"), (KUBELET_PORT, "/drain")):
            with socket.create_connection((router.address, port)) as caller:
                caller.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        assert [router.admin("/counters")[0], router.probe("/live")] == [200, 200]  # so it has accepted both
        router.process.send_signal(signal.SIGUSR1)
        time.sleep(2.5)  # HAProxy aborts once it has spun for a whole second
        pod.go.set()
        assert answer.result() == (200, "slow 2")
    assert router.process.wait(10) == 0


def test_callers_of_the_admin_port_can_neither_block_probes_nor_drain(stage):
    router = stage.router(ROUTING)
    assert router.admin("/drain")[0] == 404
    with ExitStack() as stack:
        for _ in range(300):
            with suppress(ConnectionError):
                caller = socket.create_connection((router.address, ADMIN_PORT), 5, ("127.0.0.99", 0))
                stack.enter_context(caller).sendall(b"GET /callers?60 HTTP/1.0\r\n\r\n")
        assert router.probe("/live") == 200
        assert router.counters()


@pytest.mark.long
def test_a_hundred_pods_need_no_dns_and_a_sleeping_router_asks_it_little(stage):
    router = stage.router(Routing(ROUTING.routes, may_sleep=True))
    time.sleep(12)
    assert stage.queries < 12
    stage.dns_is_up = False
    for number in range(100):
        stage.pod(f"pod{number}")
    until(lambda: (counters := router.counters()) and counters.pods == 100, 60)
    assert len({router.call()[1] for _ in range(100)}) > 70


@pytest.mark.parametrize("operator_is_up", [True, False])
def test_a_stopping_pod_loses_its_idle_connections_and_none_of_its_requests(stage, operator_is_up):
    """Triton does not exit, and so keeps its GPU, while an HTTP connection is open."""
    pod, router = stage.pod("one"), stage.router(Routing((Route("old", {}),)))
    router.await_pods(1)
    pod.go.clear()
    with ThreadPoolExecutor(9) as pool:
        calls = [pool.submit(router.call) for _ in range(8)]
        until(lambda: len(pod.in_flight) == 8)
        pod.go.set()
        assert {call.result()[0] for call in calls} == {200}
        pod.go.clear()
        last = pool.submit(router.call)
        until(lambda: pod.in_flight)
        stage.operator_is_up, pod.is_ready = operator_is_up, False
        try:
            until(lambda: pod.open_connections == 1, 5)
        finally:
            pod.go.set()
        assert last.result()[0] == 200
    until(lambda: not pod.open_connections, 5)


def test_a_request_that_outlasts_its_pod_in_the_routes_leaves_no_connection(stage):
    stage.dns_is_up = False  # as for a pod that DNS has dropped, or has not seen yet
    pod, router = stage.pod("one"), stage.router(Routing((Route("old", {}),)))
    router.await_pods(1)
    pod.go.clear()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(router.call)
        until(lambda: pod.in_flight)
        pod.is_ready = False
        time.sleep(2)
        pod.go.set()
        assert call.result()[0] == 200
    until(lambda: not pod.open_connections, 5)
