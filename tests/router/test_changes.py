"""Kept-alive HTTP and one gRPC channel, with no retries, while pods and routers come and go."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from enginefleet.controller.manifests.routing import Route, Routing
from tests.router.stage import exchange, request, stub, until


def routing(speed):
    return Routing((Route("old", {"fast": speed, "slow": 1}),))


def test_no_request_is_lost_as_a_pod_is_replaced_and_then_the_router(stage):
    old = stage.pod("old", gpu_class="fast")
    first = stage.router(routing(2))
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
            service[0] = stage.router(routing(4), grpc_address=first.address)
            service[0].await_pods(1)
            first.terminate()
            before = answers["grpc", "new"]
            until(lambda: answered("http", "new", service[0].address) and answers["grpc", "new"] > before + 10)
        finally:
            stop.set()
        assert [client.result() for client in clients] == [None] * 3
