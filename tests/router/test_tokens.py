"""Only a request with a caller's token gets anywhere."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import openai
import psutil
import pytest
from tritonclient.grpc import service_pb2

from enginefleet.api.protocols import OPENAI
from enginefleet.controller.manifests.routing import LoadWatch, Route, Routing
from tests.router.stage import exchange, request, stub, until
from tests.router.test_balancing import samples

ROUTING = Routing((Route("old", {}),))
REFUSAL = "the request has no valid bearer token"


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def admits(router, token):
    return {200: True, 401: False}[router.ask(bearer(token)).status]


def guarded(stage, **secrets):
    pod, router = stage.pod("a"), stage.router(ROUTING, **secrets)
    router.await_pods(1)
    return pod, router


@contextmanager
def losing_no_request(router, headers):
    """Calls on kept and on new connections, over HTTP and gRPC."""
    stop, connection = threading.Event(), router.http()

    def call():
        rounds = 0
        while not stop.wait(0.005):
            assert exchange(connection, headers=headers())[0] == router.ask(headers()).status == 200
            with router.grpc() as fresh:
                for each in (channel, fresh):
                    stub(each).ModelInfer(request(), metadata=[*headers().items()])
            rounds += 1
        return rounds

    with router.grpc() as channel, ThreadPoolExecutor() as pool:
        calling = pool.submit(call)
        try:
            yield
        finally:
            stop.set()
        assert calling.result() > 3


def test_a_token_admits_its_caller_and_goes_no_further(stage, capfd):
    pod, router = guarded(stage, tokens={"shop": "shop-secret\n", ".lab": "lab-secret"}, access_log=True)
    assert router.ask({"Authorization": "bearer  lab-secret"}).text == "a 2"
    assert router.loopback.ask(bearer("shop-secret")).text == "a 2"
    assert router.ask(bearer("shop-secret") | {"enginefleet-release": "other"}).status == 404
    with router.grpc() as channel:
        metadata = [*bearer("shop-secret").items()]
        assert stub(channel).ModelInfer(request(), metadata=metadata).id == "a 0"
        assert len(list(stub(channel).ModelStreamInfer(iter([request()]), metadata=metadata))) == 1
    for wrong in ("", "Bearer", "Bearer ", "shop-secret", "Basic shop-secret", "Bearer shop-secre", "Bearer shop"):
        assert router.ask({"authorization": wrong}).status == 401
    assert not admits(router, "shop-secret x")
    assert ["authorization" in headers for headers in pod.headers] == [False] * 4
    by_caller = {("shop", "ok"): 3, ("shop", "client_error"): 1, (".lab", "ok"): 1}
    assert samples(router, "caller_requests_total") == by_caller
    assert samples(router, "unauthenticated_requests_total") == {(): 8}
    shown = [*router.log(), router.admin("/metrics")[1], router.admin("/counters")[1], capfd.readouterr().err]
    assert "-secre" not in "".join(shown)


@pytest.mark.parametrize("is_asleep", [False, True])
def test_no_request_without_a_token_reaches_a_pod_wakes_the_model_or_counts_as_load(stage, is_asleep):
    pods = [] if is_asleep else [stage.pod("a")]
    routing = Routing(ROUTING.routes, may_sleep=True, load=LoadWatch(60, 10, 1, 1, is_for_first_token=False))
    router = stage.router(routing, tokens={"shop": "secret"})
    router.await_pods(len(pods))
    until(lambda: router.counters().load)
    paths = ["/v2/models/m/infer", "/v1/completions", "/v2", "/v2/health/ready", "/health", "/metrics", "/ready", "*"]
    paths += ["//v2/models/m/infer", "/v2/health/ready/../../models/m/infer", "/v2/models/m/%69nfer?token=secret"]
    for each in (router, router.loopback):
        for path in paths:
            for method in ("OPTIONS",) if path == "*" else ("GET", "POST", "HEAD", "OPTIONS", "DELETE"):
                response = each.ask({"enginefleet-release": "old"}, path, method=method)
                assert (response.status, response.getheader("www-authenticate")) == (401, "Bearer")
                if (method, path) not in {
                    (safe, open_) for safe in ("GET", "HEAD") for open_ in ("/metrics", "/ready")
                }:
                    assert each.ask({}, path, method=method, port=8002).status == 404
        assert each.call(body=bytes(20 << 20)) == each.call() == (401, f'{{"error":"{REFUSAL}"}}')
        assert each.call("/ready", None, 8002) == (200, "")
        with each.grpc() as channel:
            triton = stub(channel)
            calls = [triton.ModelInfer.future(request(size)) for size in (1, 5 << 20)]
            calls += [triton.ServerReady.future(service_pb2.ServerReadyRequest())]
            calls += [triton.ModelStreamInfer(iter([request()]))]
            assert {(call.code(), call.details()) for call in calls} == {(grpc.StatusCode.UNAUTHENTICATED, REFUSAL)}
    time.sleep(1.2)
    counters = router.counters()
    assert (counters.was_used, set(counters.load.arrivals)) == (False, {0})
    assert not any(pod.headers for pod in pods)


def test_the_openai_client_shows_why_it_is_refused(stage):
    router = stage.router(Routing(ROUTING.routes, protocol=OPENAI), tokens={"shop": "secret"})
    until(lambda: router.counters().routing)
    with openai.DefaultHttpxClient(trust_env=False) as direct:
        client = openai.OpenAI(base_url=f"http://{router.address}:8000/v1", api_key="wrong", http_client=direct)
        with pytest.raises(openai.AuthenticationError, match=REFUSAL):
            client.models.list()
        with pytest.raises(openai.NotFoundError, match="no release of that name"):
            client.with_options(api_key="secret").models.list(extra_headers={"enginefleet-release": "other"})


def test_tokens_rotate_and_callers_come_and_go_with_no_lost_request(stage):
    _, router = guarded(stage, tokens={"shop": "first"})
    token = "first"
    with losing_no_request(router, lambda: bearer(token)):
        for number in range(100):
            router.mount("tokens", {"shop": "first\nsecond\n", f"other{number}": "third"})
            time.sleep(0.01)
        until(lambda: samples(router, "tokens") == {("shop",): 2, ("other99",): 1})
        token = "second"
        router.mount("tokens", {"renamed": "second"})
        until(lambda: not admits(router, "first"))
    assert not admits(router, "third")
    router.terminate()


def test_removing_a_caller_ends_its_streams_and_rotating_a_token_does_not(stage):
    _, router = guarded(stage, tokens={"leaving": "one", "staying": "two", "other": "kept"})
    with router.grpc() as channel:
        questions = {token: SimpleQueue() for token in ("one", "two")}
        streams = {
            token: stub(channel).ModelStreamInfer(iter(own.get, None), metadata=[*bearer(token).items()])
            for token, own in questions.items()
        }

        def answers(token):
            questions[token].put(request())
            return next(streams[token]).infer_response.id == "a 0"

        assert all(map(answers, streams))
        with losing_no_request(router, lambda: bearer("kept")):
            router.mount("tokens", {"staying": "three", "other": "kept"})
            until(streams["one"].done)
        assert answers("two")
        router.mount("tokens", {})
        until(streams["two"].done)
        for own in questions.values():
            own.put(None)
    assert not admits(router, "three")
    assert (router.secret("tokens").problem, router.secret("tokens").usable) == ("missing", False)


def test_a_value_may_be_saved_by_any_editor_and_a_bad_one_refuses_only_its_caller(stage):
    saved = {"crlf": "a1\r\n\r\n a2 \r\n", "bom": "\ufeffb1\n", "powershell": "c1\r\n".encode("utf-16")}
    _, router = guarded(stage, tokens=saved)
    assert all(admits(router, token) for token in ("a1", "a2", "b1", "c1"))
    assert router.secret("tokens").problem is None
    for value, refused, fault in [
        ("\n", "", "is empty"),
        ('{\n"token": "hidden"\n}', "{", "has a line with a space"),
        ("hidden\xe9", "hidden\xe9", "has a line with a space or a character that is not ASCII"),
        ("h" * 4097, "h" * 4097, "has a line of over 4096"),
        ("h" * 76 + "\nAA==\n", "AA==", "has a short line"),
        ("b1", "other", "has a token that counts as the key bom's"),
    ]:
        router.mount("tokens", saved | {"odd": value})
        until(lambda fault=fault: router.secret("tokens").detail.startswith(f"the key odd {fault}"))
        state = router.secret("tokens")
        assert (state.problem, state.usable, "hidden" in state.detail) == ("malformed", True, False)
        assert (admits(router, "a1"), admits(router, refused)) == (True, False)


@pytest.mark.parametrize(("keys", "problem"), [({}, "missing"), ({"shop": ""}, "malformed")])
def test_a_router_whose_secret_never_worked_is_closed_and_not_ready(stage, keys, problem):
    _, router = guarded(stage, tokens=keys)
    state = router.secret("tokens")
    assert (state.problem, state.usable, router.probe("/ready"), router.probe("/live")) == (problem, False, 503, 200)
    assert (router.call()[0], admits(router, ""), admits(router, "shop")) == (401, False, False)
    router.mount("tokens", {"shop": "secret"})
    until(lambda: router.probe("/ready") == 200)
    assert (admits(router, "secret"), router.secret("tokens").problem) == (True, None)


def test_a_router_that_can_no_longer_follow_the_secret_closes_and_asks_for_a_restart(stage):
    _, router = guarded(stage, tokens={"shop": "secret"})
    (lister,) = psutil.Process(router.process.pid).children()
    os.kill(lister.pid, signal.SIGKILL)
    until(lambda: router.probe("/live") == 503)
    assert (admits(router, "secret"), router.probe("/ready")) == (False, 503)


def test_a_load_balancer_learns_whether_a_pod_is_ready(stage):
    router = stage.router(ROUTING, tokens={"shop": "secret"})
    assert router.call("/ready", None, 8002)[0] == 503
    stage.pod("a")
    until(lambda: router.call("/ready", None, 8002) == (200, ""))
    until(lambda: router.call("/metrics", None, 8002) == (200, "a 8002"))
