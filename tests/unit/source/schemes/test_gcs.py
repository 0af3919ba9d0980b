import json
from collections.abc import Iterator

import pytest
import requests

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.gcs import GcsServer
from tests.servers.proxy import ProxyServer
from tests.unit.source.models import WEIGHTS, model_bytes

URI = "gs://bucket/m.onnx"


@pytest.fixture
def gcs(monkeypatch) -> Iterator[GcsServer]:
    with GcsServer() as server:
        monkeypatch.setenv("GCS_ENDPOINT", server.url)
        server.put("bucket", "m.onnx", model_bytes())
        yield server


def test_a_public_model_comes_with_its_weights(pod, gcs):
    gcs.put("bucket", "a b/m.onnx", model_bytes("w?#1"))
    assert pod.reason("gs://bucket/a b/m.onnx") is Reason.MISSING_EXTERNAL_DATA
    gcs.put("bucket", "a b/w?#1", WEIGHTS)
    pod.fetch("gs://bucket/a b/m.onnx")
    assert pod.files() == {"model.onnx": model_bytes("w?#1"), "w?#1": WEIGHTS}
    assert all("/o/" in request.path for request in gcs.requests)


def test_a_pin_outlasts_an_overwrite(pod, gcs):
    first = pod.fetch(URI)
    generation = gcs.put("bucket", "m.onnx", model_bytes(name="new"))
    assert pod.fetch(URI, version=first.version, digest=first.digest) == first
    assert pod.fetch(URI).version == generation


def test_a_service_account_opens_a_private_bucket_over_a_private_authority(pod):
    authority = PrivateAuthority()
    with GcsServer(tls=authority, token="sesame") as gcs:
        generation = gcs.put("bucket", "m.onnx", model_bytes())
        secret = {"GCS_ENDPOINT": gcs.url, "ca.crt": authority.pem}
        assert pod.reason(URI, secret) is Reason.SOURCE_UNAUTHORIZED
        secret["service-account.json"] = gcs.service_account_key()
        assert pod.fetch(URI, secret).version == generation
        gcs.next_replies = [Reply(400, b'{"error": "invalid_grant"}')]
        assert pod.reason(URI, secret) is Reason.SOURCE_UNAUTHORIZED


@pytest.mark.parametrize("key", ["not json", "[]", json.dumps({"type": "external_account"})])
def test_only_a_service_account_key_is_accepted(pod, gcs, key):
    assert pod.reason(URI, {"service-account.json": key}) is Reason.SOURCE_UNAUTHORIZED


def test_only_the_pods_own_credentials_may_come_from_a_local_address(pod, gcs, tmp_path, monkeypatch):
    gcs.token, key = "sesame", gcs.service_account_key()
    (tmp_path / "key.json").write_text(key)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GCS_ENDPOINT", f"http://gcs.test:{gcs.port}")
    with ProxyServer(hosts={"gcs.test": "127.0.0.1"}) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert pod.reason(URI, {"service-account.json": key}, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
        assert gcs.requests == []
        assert pod.fetch(URI, policy=SourcePolicy()).version == "1"


def test_outages_damage_and_cuts_are_retried(pod, gcs):
    content = model_bytes()
    described = Reply(200, requests.get(f"{gcs.url}/storage/v1/b/bucket/o/m.onnx").content)
    gcs.next_replies = [
        Reply(503),
        *(described, Reply(200, bytes(len(content)))),
        *(described, Reply(200, content[:9], {"Content-Length": str(len(content))})),
    ]
    pod.fetch(URI)
    assert pod.files() == {"model.onnx": content}


def test_a_local_endpoint_is_refused(pod, gcs, dns):
    dns["gcs.test"] = "127.0.0.1"
    secret = {"GCS_ENDPOINT": f"http://gcs.test:{gcs.port}"}
    assert pod.reason(URI, secret, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    assert gcs.requests == []


def test_any_number_of_cuts_is_survived_while_bytes_arrive(pod, gcs):
    gcs.put("bucket", "m.onnx", content := model_bytes(name="x" * (1 << 20)))
    gcs.cut_after = 128 << 10
    pod.fetch(URI)
    assert pod.files() == {"model.onnx": content}
    assert len(gcs.requests) == 1 + 9


def test_an_outage_ends_with_its_cause(pod, gcs):
    gcs.next_replies = [Reply(503)] * 9
    assert str(pod.failure(URI)) == f"SourceUnavailable: {URI} answered 503 Service Unavailable"
    assert len(gcs.requests) == 4


def test_requester_pays_needs_a_project(pod, gcs):
    gcs.requester_pays = True
    failure = pod.failure(URI)
    assert failure.reason == Reason.SOURCE_UNAUTHORIZED
    assert "GCS_USER_PROJECT" in failure.message
    assert pod.fetch(URI, {"GCS_USER_PROJECT": "mine"}).version == "1"


def test_the_key_is_accepted_under_kserves_name(pod, gcs):
    gcs.token = "sesame"
    assert pod.fetch(URI, {"gcloud-application-credentials.json": gcs.service_account_key()}).version == "1"
