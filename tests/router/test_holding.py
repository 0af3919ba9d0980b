"""How the router holds requests while a model has no pod."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2

from enginefleet.controller.manifests.routing import Route, Routing
from enginefleet.controller.reconcile.router_client import has_callers
from enginefleet.controller.reconcile.wake_watcher import WakeWatcher
from enginefleet.controller.snapshot import ModelKey
from tests.router.stage import request, stub, until

ROUTES = (Route("old", {"fast": 40}),)
SLEEPER = Routing(ROUTES, may_sleep=True)


def test_a_sleeping_model_is_healthy_and_holds_requests_until_a_pod_is_there_even_as_the_router_stops(stage):
    router = stage.router(SLEEPER)
    with router.grpc() as channel, ThreadPoolExecutor() as pool:
        triton = stub(channel)
        for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/m/ready"):
            assert router.call(path, None)[0] == 200
        for path in ("/v2/models/other/ready", "/v2/models/m/stats", "/"):
            assert router.call(path, None)[0] == 503
        assert router.call("/metrics", None, 8002)[0] == 503
        assert triton.ServerLive(service_pb2.ServerLiveRequest()).live
        assert triton.ServerReady(service_pb2.ServerReadyRequest()).ready
        assert triton.ModelReady(service_pb2.ModelReadyRequest(name="m")).ready
        with pytest.raises(grpc.RpcError):
            triton.ModelReady(service_pb2.ModelReadyRequest(name="mm"))
        assert not router.counters().was_used
        assert not asyncio.run(has_callers(router.address, 0))

        watcher = pool.submit(asyncio.run, has_callers(router.address))
        over_http = [pool.submit(router.call, body=bytes(5 << 20)), pool.submit(router.call, "/v2/models/m", None)]
        over_grpc = [triton.ModelInfer.future(request(size)) for size in (1, 2)]
        until(lambda: router.counters().held == 4)
        over_grpc.append(triton.ModelInfer.future(request(5 << 20)))
        until(lambda: router.counters().held == 5)
        assert watcher.result(10)
        assert router.counters().used_within(1)

        stopping = pool.submit(router.terminate)
        with pytest.raises(TimeoutError):
            stopping.result(3.5)
        stage.pod("woken")
        stage.expire_dns()  # a stopping router gets no new routes
        assert [call.result() for call in over_http] == [(200, f"woken {5 << 20}"), (200, "woken 8000")]
        assert [call.result().id for call in over_grpc] == ["woken 1", "woken 2", f"woken {5 << 20}"]
        stopping.result()


def test_held_requests_are_refused_in_the_end(stage):
    router = stage.router(Routing(ROUTES), wake_timeout_seconds=1)
    assert router.call("/v2/health/ready", None)[0] == 503
    with router.grpc() as channel:
        over_grpc = stub(channel).ModelInfer.future(request())
        assert router.call() == (503, '{"error":"no pod of the model is ready"}')
        assert over_grpc.code() == grpc.StatusCode.UNAVAILABLE
        assert over_grpc.details() == "no pod of the model is ready"
    counters = router.counters()
    assert counters.held == 0
    assert counters.expired == 2
    assert counters.of(["", "old"]).errors == 0


def test_a_grpc_client_that_has_left_is_not_waited_for_and_probes_are_no_use(stage):
    router = stage.router(SLEEPER)
    with router.grpc() as channel:
        impatient = stub(channel).ModelInfer.future(request())
        until(lambda: router.counters().held == 1)
        impatient.cancel()
        until(lambda: router.counters().held == 0)

        stage.pod("a")
        router.await_pods(1)
        idle = until(lambda: router.counters().idle_seconds)
        for path in ("/v2/health/ready", "/v2/models/m", "/v2/models/m/config", "/v2/models/m/stats"):
            assert router.call(path, None) == (200, "a 8000")
        assert stub(channel).ModelMetadata(service_pb2.ModelMetadataRequest()).name == "a"
        assert router.counters().idle_seconds > idle


def test_any_number_of_sleeping_models_costs_the_operator_one_thread(stage):
    router, woken = stage.router(SLEEPER), SimpleQueue()
    threads, watcher = threading.active_count(), WakeWatcher(woken.put, lambda: True)
    for number in range(200):
        watcher.watch(ModelKey("tenant", f"idle-{number}"), [stage.unused_address()])
    watcher.watch(key := ModelKey("tenant", "m"), [router.address])
    assert threading.active_count() <= threads + 1
    with router.grpc() as channel:
        held = stub(channel).ModelInfer.future(request())
        assert woken.get(timeout=10) == key
        held.cancel()
    for number in range(200):
        watcher.watch(ModelKey("tenant", f"idle-{number}"), ())
    watcher.watch(key, ())


@pytest.mark.long
def test_held_channels_with_large_calls_take_little_memory(stage):
    router = stage.router(SLEEPER)
    before = psutil.Process(router.process.pid).memory_info().rss
    with ExitStack() as stack:
        channels = [stack.enter_context(router.grpc()) for _ in range(8)]
        calls = [stub(channel).ModelInfer.future(request(30 << 20)) for channel in channels]
        until(lambda: router.counters().held == len(calls))
        time.sleep(3)
        grown = psutil.Process(router.process.pid).memory_info().rss - before
        assert grown < 30 << 20
