"""Each credential against each second URL that a fetch can be led to. It reaches its own origin and no other."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np
import pytest

from enginefleet.diagnosis import Reason
from enginefleet.source.network.origins import is_same_origin
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.servers.gcs import GcsServer
from tests.servers.hub import HubServer
from tests.servers.proxy import ProxyServer
from tests.unit.source.models import model_bytes, write_model

TOKEN = {"HTTP_BEARER_TOKEN": "sesame"}
KSERVE = {"https-host": "127.0.0.1", "headers": json.dumps({"X-Api-Key": "sesame"})}
AUTHORITY = PrivateAuthority()
TRUST = {"ca.crt": AUTHORITY.pem}


@pytest.fixture(autouse=True)
def _files(site, dns):
    dns["other.test"] = "127.0.0.1"
    write_model(site / "m.onnx", "w")
    np.savez(site / "s.npz", x0=np.ones((1, 4), np.float32))


@pytest.fixture
def other(site) -> Iterator[FileServer]:
    with FileServer(site) as server:
        yield server


@pytest.fixture
def tls(site) -> Iterator[FileServer]:
    with FileServer(site, tls=AUTHORITY) as server:
        yield server


def credentials(server):
    """Returns the credentials of each request, of which there must be at least one."""
    assert server.requests
    names = ("Authorization", "Proxy-Authorization", "X-Api-Key", "X-Amz-Security-Token")
    return {request.headers[name] for request in server.requests for name in names} - {None}


def redirect(url, status=302):
    return Reply(status, headers={"Location": url})


each_http_credential = pytest.mark.parametrize(
    ("secret", "userinfo"),
    [(TOKEN, ""), ({"HTTP_AUTHORIZATION": "Basic sesame"}, ""), (KSERVE, ""), ({}, "alice:sesame@")],
    ids=["token", "header", "kserve", "userinfo"],
)


@each_http_credential
@pytest.mark.parametrize("parts", [["model", "samples"], ["samples"]])
@pytest.mark.parametrize("host", ["other.test", "127.0.0.1"])
def test_the_models_credential_stays_away_from_samples_elsewhere(pod, tls, other, secret, userinfo, host, parts):
    uri = f"https://{userinfo}127.0.0.1:{tls.port}/m.onnx"
    pod.fetch(uri, TRUST | secret, samples_uri=f"http://{host}:{other.port}/s.npz", parts=parts)
    assert credentials(other) == set()
    assert "model" not in parts or len(credentials(tls)) == 1


@pytest.mark.parametrize("secret", [TOKEN, KSERVE])
def test_another_port_is_another_origin(pod, site, tls, secret):
    with FileServer(site, tls=AUTHORITY) as other:
        pod.fetch(f"{tls.url}/m.onnx", TRUST | secret, samples_uri=f"{other.url}/s.npz")
    assert credentials(other) == set()


def test_the_administrators_token_stays_away_from_them_too(pod, web, other, monkeypatch):
    monkeypatch.setenv("HTTP_BEARER_TOKEN", "sesame")
    pod.fetch(f"{web.url}/m.onnx", samples_uri=f"{other.url}/s.npz")
    assert credentials(web) == {"Bearer sesame"}
    assert credentials(other) == set()


@each_http_credential
def test_weights_that_are_redirected_to_plain_http_lose_the_credential(pod, tls, other, secret, userinfo):
    tls.next_replies = [Reply(200, model_bytes("w")), redirect(f"{other.url}/w", 307)]
    checksum = hashlib.sha256(model_bytes("w")).hexdigest()
    pod.fetch(f"https://{userinfo}127.0.0.1:{tls.port}/m.onnx", TRUST | secret, sha256=checksum)
    assert len(credentials(tls)) == 1
    assert credentials(other) == set()


@pytest.mark.parametrize("key", ["SAMPLES_HTTP_BEARER_TOKEN", "SAMPLES_HTTP_AUTHORIZATION"])
def test_private_samples_elsewhere_have_a_credential_of_their_own(pod, web, other, key):
    web.token, other.token = "sesame", "barley"
    asked = {"uri": f"{web.url}/m.onnx", "samples_uri": f"{other.url}/s.npz"}
    failure = pod.failure(secret=TOKEN, **asked)
    assert failure.reason == Reason.SOURCE_UNAUTHORIZED
    assert key in failure.message
    assert pod.fetch(secret=TOKEN | {key: "barley" if "TOKEN" in key else "Bearer barley"}, **asked).samples
    assert credentials(web) == {"Bearer sesame"}
    assert credentials(other) == {"Bearer barley"}


def test_samples_may_have_any_headers_of_their_own(pod, web, other):
    asked = {"uri": f"{web.url}/m.onnx", "samples_uri": f"{other.url}/s.npz"}
    pod.fetch(secret=KSERVE | {"SAMPLES_HTTP_HEADERS": '{"X-Api-Key": "barley"}'}, **asked)
    assert credentials(web) == {"sesame"}
    assert credentials(other) == {"barley"}
    failure = pod.failure(secret={"SAMPLES_HTTP_HEADERS": "barley"}, **asked)
    assert "SAMPLES_HTTP_HEADERS in the Secret" in failure.message


@pytest.mark.parametrize("refusal", [Reply(404), Reply(200, b"<html>Sign in</html>")])
def test_a_server_that_hides_private_samples_gets_the_same_advice(pod, web, other, refusal):
    other.next_replies = [refusal]
    failure = pod.failure(f"{web.url}/m.onnx", TOKEN, samples_uri=f"{other.url}/s.npz")
    assert "SAMPLES_HTTP_BEARER_TOKEN" in failure.message


@pytest.mark.parametrize("refusal", [None, Reply(401), Reply(404), Reply(200, b"<html>Sign in</html>")])
def test_where_only_the_samples_are_on_the_web_they_get_the_token_if_they_need_it(pod, site, other, refusal):
    other.next_replies = [refusal] if refusal else []
    assert pod.fetch("pvc://a/m.onnx", TOKEN, samples_uri=f"{other.url}/s.npz", claim_directory=str(site)).samples
    assert credentials(other) == ({"Bearer sesame"} if refusal else set())


def test_kserves_headers_reach_samples_on_their_host_over_tls_alone(pod, site, tls, other):
    for server in (tls, other):
        pod.fetch("pvc://a/m.onnx", TRUST | KSERVE, samples_uri=f"{server.url}/s.npz", claim_directory=str(site))
    assert credentials(tls) == {"sesame"}
    assert credentials(other) == set()


@pytest.mark.parametrize(
    ("url", "is_same"),
    [
        ("https://MODELS.test:443/other?query", True),
        ("https://bob@models.test", True),
        ("http://models.test/", False),
        ("http://models.test:443/", False),
        ("https://models.test:8443/", False),
        ("https://models.test.other.test/", False),
        ("https://models.test@other.test/", False),
        ("https://other.test\\@models.test/", False),
        ("https://models.test:port/", False),
    ],
)
def test_what_an_origin_is(url, is_same):
    assert is_same_origin("https://models.test/m.onnx", url) == is_same


def test_a_credential_for_http_may_go_on_to_tls_on_the_same_host():
    urls = ("https://models.test/", "https://models.test:8443/")
    assert [is_same_origin("http://models.test/", url) for url in urls] == [True, False]


def test_a_proxys_password_stays_with_the_proxy(pod, web, tls, other):
    web.next_replies = [redirect(f"{tls.url}/m.onnx")]
    with ProxyServer(credentials="bob:hunter22", hosts={"other.test": "127.0.0.1"}) as proxy:
        secret = {"HTTP_PROXY": f"http://bob:hunter22@127.0.0.1:{proxy.port}", "NO_PROXY": "127.0.0.1"}
        pod.fetch(f"http://other.test:{web.port}/m.onnx", TRUST | secret, samples_uri=f"{other.url}/s.npz")
    assert proxy.passed
    assert credentials(tls) == set()
    assert credentials(other) == set()


@pytest.fixture
def hub(site) -> Iterator[HubServer]:
    with HubServer() as server:
        server.publish("acme/net", site)
        yield server


def test_the_hubs_token_stays_away_from_samples_and_a_listings_next_page(pod, hub, other, monkeypatch):
    def with_next_page(request, answer=hub.answer):
        reply = answer(request)
        more = {"Link": f'<{other.url}/page>; rel="next"'} if "/tree/" in request.path else {}
        return Reply(reply.status, reply.body, reply.headers | more)

    monkeypatch.setattr(hub, "answer", with_next_page)
    other.next_replies = [Reply(200, b"[]")]
    pod.fetch("hf://acme/net", {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_sesame"}, samples_uri=f"{other.url}/s.npz")
    assert credentials(hub) == {"Bearer hf_sesame"}
    assert credentials(other) == set()
    assert len(other.requests) == 2


@pytest.mark.parametrize(("token", "sent"), [("hf_sesame", {"Bearer hf_sesame"}), ("the-mirrors", set())])
def test_only_a_token_of_the_hub_follows_a_mirror_there(pod, hub, web, monkeypatch, token, sent):
    monkeypatch.setattr("huggingface_hub.utils._http._HUB_ORIGINS", {("http", hub.host, hub.port)})
    monkeypatch.setattr(web, "answer", lambda request: redirect(hub.url + request.target, 308))
    pod.fetch("hf://acme/net/m.onnx", {"HF_ENDPOINT": web.url, "HF_TOKEN": token})
    assert credentials(hub) == sent


def test_the_administrators_token_is_not_for_a_tenants_mirror(pod, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    pod.fetch("hf://acme/net/m.onnx", {"HF_ENDPOINT": hub.url})
    assert credentials(hub) == set()


def test_googles_credentials_follow_no_redirect(pod, other):
    with GcsServer(token="sesame") as gcs:
        gcs.put("bucket", "m.onnx", model_bytes())
        secret = {"GCS_ENDPOINT": gcs.url, "service-account.json": gcs.service_account_key()}
        gcs.next_replies = [redirect(f"{other.url}/token", 307)]  # which would carry the signed assertion along
        assert pod.reason("gs://bucket/m.onnx", secret) == Reason.SOURCE_FORBIDDEN
        assert other.requests == []
        gcs.next_replies = [Reply(200, b'{"access_token": "sesame"}'), redirect(f"{other.url}/absent")]
        assert pod.reason("gs://bucket/m.onnx", secret) is Reason.SOURCE_NOT_FOUND
        pod.fetch("gs://bucket/m.onnx", secret, samples_uri=f"{other.url}/s.npz")
    assert credentials(other) == set()


def test_s3s_keys_follow_no_redirect(pod, ranges, other):
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_SESSION_TOKEN": "sesame"}
    secret = keys | {"AWS_ENDPOINT_URL": ranges.url}
    ranges.next_replies = [redirect(f"{other.url}/m.onnx", 307)] * 9
    assert pod.failure("s3://bucket/m.onnx", secret)
    pod.fetch("s3://bucket/m.onnx", secret, samples_uri=f"{other.url}/s.npz", parts=["samples"])
    assert "sesame" in credentials(ranges)
    assert credentials(other) == set()


def test_a_registrys_login_goes_to_the_token_server_that_it_names_and_no_further(pod, site, web, other):
    registry = f"127.0.0.1:{web.port}"
    login = {"auths": {registry: {"username": "alice", "password": "sesame"}}}
    secret = {"OCI_HTTP_REGISTRIES": registry, ".dockerconfigjson": json.dumps(login)}
    with FileServer(site) as realm:
        web.next_replies = [
            Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{realm.url}/token"'}),
            redirect(f"{other.url}/absent"),
        ]
        realm.next_replies, other.next_replies = [redirect(f"{other.url}/token")], [Reply(200, b'{"token": "t"}')]
        assert pod.reason(f"oci://{registry}/net", secret) is Reason.SOURCE_NOT_FOUND
    assert credentials(web) == {"Bearer t"}
    assert len(credentials(realm)) == 1
    assert credentials(other) == set()
