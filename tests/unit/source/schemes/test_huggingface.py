import time
from collections.abc import Iterator

import pytest

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Server
from tests.servers.files import FileServer
from tests.servers.hub import HubServer
from tests.servers.proxy import ProxyServer
from tests.unit.source.models import WEIGHTS, write_model
from tests.unit.source.test_fetch import run_container

URI = "hf://acme/net/m.onnx"


@pytest.fixture
def hub(monkeypatch) -> Iterator[HubServer]:
    with HubServer() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def test_every_file_comes_from_the_pinned_commit(pod, site, hub):
    content = write_model(site / "onnx" / "m.onnx", "w #1")
    commit = hub.publish("acme/net", site)
    assert pod.fetch("hf://acme/net/onnx/m.onnx").version == commit
    assert pod.files() == {"model.onnx": content, "w #1": WEIGHTS}
    resolved = {request.path for request in hub.requests[1:] if not request.path.startswith("/blobs/")}
    assert resolved == {f"/acme/net/resolve/{commit}/onnx/{name}" for name in ("m.onnx", "w #1")}


def test_a_pin_outlasts_a_moving_branch(pod, site, hub):
    write_model(site / "old" / "m.onnx", name="old")
    write_model(site / "new" / "m.onnx", name="new")
    hub.publish("acme/net", site / "old")
    first = pod.fetch(URI)
    hub.publish("acme/net", site / "new")
    assert pod.fetch(URI, version=first.version, digest=first.digest) == first
    assert pod.fetch(URI).digest != first.digest


@pytest.mark.parametrize(("revision", "written"), [("v1", "v1"), ("a/b", "a%2Fb"), ("refs/pr/3",) * 2])
def test_a_revision_can_be_named(pod, site, hub, revision, written):
    write_model(site / "m.onnx")
    commit = hub.publish("acme/net", site, revision)
    assert pod.fetch(f"hf://acme/net@{written}/m.onnx").version == commit
    assert pod.fetch(f"hf://acme/net:{written}").version == commit


@pytest.mark.parametrize("uri", ["hf://acme/no/m.onnx", "hf://acme/net@no/m.onnx", "hf://acme/net/no.onnx"])
def test_what_is_absent_is_not_found(pod, site, hub, uri):
    write_model(site / "m.onnx")
    hub.publish("acme/net", site)
    assert pod.reason(uri) is Reason.SOURCE_NOT_FOUND


@pytest.mark.parametrize(("gated", "reason"), [(False, Reason.SOURCE_NOT_FOUND), (True, Reason.SOURCE_UNAUTHORIZED)])
def test_a_closed_repository_needs_its_token(pod, site, hub, gated, reason):
    write_model(site / "m.onnx")
    commit = hub.publish("acme/net", site, token="hf_sesame", gated=gated)
    assert pod.reason(URI) is reason
    assert pod.fetch(URI, {"HF_TOKEN": "hf_sesame"}).version == commit


def test_rate_limits_are_retried(pod, site, hub):
    write_model(site / "m.onnx")
    commit = hub.publish("acme/net", site)
    hub.next_replies = [Reply(429), Reply(503)]
    assert pod.fetch(URI).version == commit


def test_the_secret_sets_endpoint_authority_and_proxy(pod, site):
    write_model(site / "m.onnx")
    authority = PrivateAuthority("hub.test")
    with HubServer(tls=authority) as hub, ProxyServer(hosts={"hub.test": "127.0.0.1"}) as proxy:
        commit = hub.publish("acme/net", site)
        secret = {"HF_ENDPOINT": f"https://hub.test:{hub.port}/", "HTTPS_PROXY": proxy.url}
        assert "is not trusted" in pod.failure(URI, secret).message
        assert pod.fetch(URI, {**secret, "ca.crt": authority.pem}).version == commit


@pytest.mark.parametrize("host", ["127.0.0.1", "hub.test"])
def test_a_local_endpoint_is_refused(pod, hub, dns, host):
    dns["hub.test"] = "127.0.0.1"
    secret = {"HF_ENDPOINT": f"http://{host}:{hub.port}"}
    assert pod.reason(URI, secret, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    assert hub.requests == []


def test_any_number_of_cuts_is_survived_while_bytes_arrive(pod, site, hub):
    content = write_model(site / "m.onnx", name="x" * (1 << 20))
    hub.publish("acme/net", site)
    hub.cut_after = 128 << 10
    pod.fetch(URI)
    assert pod.files() == {"model.onnx": content}
    assert sum(hub.gets.values()) == 9


@pytest.mark.parametrize("header", [{"Retry-After": "200"}, {"RateLimit": '"resolvers";r=0;t=200'}])
def test_the_pause_that_the_hub_asks_for_is_kept_and_is_no_slow_download(pod, site, hub, monkeypatch, header):
    def pause(seconds):
        pauses.append(seconds)
        monkeypatch.setattr("enginefleet.transfer.cancellation.WINDOW_SECONDS", 0)
        time.sleep(0.3)

    pauses = []
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", pause)
    write_model(site / "m.onnx")
    commit = hub.publish("acme/net", site)
    hub.next_replies = [Reply(429, headers=header)]
    assert pod.fetch(URI).version == commit
    assert pauses == [201]


def test_an_endless_pause_is_not_waited_for(pod, hub):
    hub.next_replies = [Reply(429, headers={"Retry-After": "86400"})]
    assert "a pause of 86400 s" in pod.failure(URI).message


def test_a_refusal_keeps_its_explanation(pod, hub):
    hub.next_replies = [Reply(403, headers={"X-Error-Message": "Please enable access to public gated repositories"})]
    failure = pod.failure(URI)
    assert failure.reason == Reason.SOURCE_UNAUTHORIZED
    assert "Please enable access" in failure.message


def test_the_token_follows_a_mirror_to_the_hub_and_not_to_its_cdn(pod, site, hub, monkeypatch):
    class Mirror(Server):
        def answer(self, request):
            return Reply(308, headers={"Location": hub.url + request.target})

    def through_cdn(request, answer=hub.answer):
        reply = answer(request)
        return Reply(302, headers=reply.headers | {"Location": f"{cdn.url}/m.onnx"}) if reply.status == 302 else reply

    write_model(site / "m.onnx")
    commit = hub.publish("acme/net", site, token="hf_sesame")
    monkeypatch.setattr("huggingface_hub.utils._http._HUB_ORIGINS", {("http", hub.host, hub.port)})
    monkeypatch.setattr(hub, "answer", through_cdn)
    with Mirror() as mirror, FileServer(site) as cdn:
        assert pod.fetch(URI, {"HF_ENDPOINT": mirror.url, "HF_TOKEN": "hf_sesame"}).version == commit
    assert [request.headers["Authorization"] for request in cdn.requests] == [None]


def test_finished_shards_outlast_the_container(pod, site, hub, monkeypatch):
    def without_last(request, answer=hub.answer):
        return Reply(503) if request.path.endswith("/last") else answer(request)

    content = write_model(site / "m.onnx", "last")
    hub.publish("acme/net", site)
    with monkeypatch.context() as outage:
        outage.setattr(hub, "answer", without_last)
        assert pod.reason(URI) is Reason.SOURCE_UNAVAILABLE
    pod.fetch(URI)
    assert pod.files() == {"model.onnx": content, "last": WEIGHTS}
    assert [count for path, count in hub.gets.items() if path.startswith("/blobs/")] == [1, 1]
    assert list(pod.directory.parent.iterdir()) == [pod.directory]


def test_the_container_sends_no_telemetry_and_does_not_ask_for_xet(pod, site, hub, tmp_path):
    write_model(site / "m.onnx")
    hub.publish("acme/net", site)
    assert run_container(pod.request(URI), tmp_path / "message").returncode == 0
    assert {request.path.split("/")[1] for request in hub.requests} == {"acme", "blobs"}
    assert {request.headers["Accept"] for request in hub.requests} == {"*/*"}


def test_a_download_waits_out_a_rate_limit(pod, site, hub, monkeypatch, pauses):
    def limited_once(request, answer=hub.answer):
        is_first = request.path.startswith("/blobs/") and not pauses
        return Reply(429, headers={"Retry-After": "200"}) if is_first else answer(request)

    content = write_model(site / "m.onnx")
    hub.publish("acme/net", site)
    monkeypatch.setattr(hub, "answer", limited_once)
    pod.fetch(URI)
    assert pod.files() == {"model.onnx": content}
    assert pauses == [201]
