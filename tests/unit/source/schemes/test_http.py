import base64
import gzip
import hashlib

import pytest

from enginefleet.diagnosis import Reason
from enginefleet.source.schemes.http import sibling_url
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.servers.proxy import ProxyServer
from tests.unit.source.models import WEIGHTS, model_bytes, write_model


def test_a_model_is_fetched_once_and_described(pod, site, web):
    content = write_model(site / "net.onnx")
    fetched = pod.fetch(f"{web.url}/net.onnx")
    assert pod.files() == {"model.onnx": content}
    assert fetched.digest == hashlib.sha256(content).hexdigest()
    assert fetched.size_bytes == len(content)
    assert [(tensor.name, tensor.shape) for tensor in fetched.inputs] == [("x0", [-1, 4])]
    assert web.gets == {"/net.onnx": 1}


def test_only_the_named_weights_are_fetched_whatever_their_names(pod, site, web):
    names = ["net.data", "deep/a b#c?d%20e+é.bin"]
    content = write_model(site / "v 1" / "net.onnx", *names)
    (site / "v 1" / "other.bin").write_bytes(b"other")
    pod.fetch(f"{web.url}/v%201/net.onnx")
    assert pod.files() == {"model.onnx": content, **dict.fromkeys(names, WEIGHTS)}


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("?token=a/b", True),
        ("?sv=1&sr=c&sig=abc", True),
        ("?sv=1&sr=b&sig=abc", False),
        ("?X-Amz-Signature=abc", False),
        ("?X-Goog-Signature=abc", False),
    ],
)
def test_weights_get_the_query_unless_it_signs_one_object(query, kept):
    assert sibling_url(f"https://h/d/m.onnx{query}", "w") == "https://h/d/w" + (query if kept else "")


@pytest.mark.parametrize(
    ("status", "reason", "attempts"),
    [
        (404, Reason.SOURCE_NOT_FOUND, 1),
        (403, Reason.SOURCE_UNAUTHORIZED, 1),
        (400, Reason.SOURCE_UNAVAILABLE, 1),
        (429, Reason.SOURCE_UNAVAILABLE, 4),
        (503, Reason.SOURCE_UNAVAILABLE, 4),
    ],
)
def test_statuses_have_reasons_and_only_transient_ones_are_retried(pod, web, status, reason, attempts):
    web.next_replies = [Reply(status)] * 9
    assert pod.reason(f"{web.url}/m.onnx") == reason
    assert len(web.requests) == attempts


def test_a_cut_download_starts_again(pod, site, web):
    content = write_model(site / "m.onnx")
    web.next_replies = [Reply(200, content[:20], {"Content-Length": str(len(content))}), Reply(502)]
    pod.fetch(f"{web.url}/m.onnx")
    assert pod.files() == {"model.onnx": content}


@pytest.mark.parametrize("honoured", [True, False])
def test_a_cut_download_with_an_etag_resumes(pod, web, honoured):
    content, cut = model_bytes(name="x" * (3 << 20)), 1 << 20
    web.next_replies = [
        Reply(200, content[:cut], {"Content-Length": str(len(content)), "ETag": '"1"'}),
        Reply(206, content[cut:], {"Content-Range": f"bytes {cut}-"}) if honoured else Reply(200, content),
    ]
    pod.fetch(f"{web.url}/m.onnx")
    headers = web.requests[1].headers
    assert headers["Range"] == f"bytes={cut}-"
    assert headers["If-Range"] == '"1"'
    assert pod.files() == {"model.onnx": content}


def test_a_compressed_reply_is_decoded(pod, web):
    web.next_replies = [Reply(200, gzip.compress(model_bytes()), {"Content-Encoding": "gzip"})]
    pod.fetch(f"{web.url}/m.onnx")
    assert pod.files() == {"model.onnx": model_bytes()}


@pytest.mark.parametrize("secret", [{"HTTP_BEARER_TOKEN": "sesame"}, {"HTTP_AUTHORIZATION": "Bearer sesame"}])
def test_the_secret_opens_a_private_server(pod, site, web, secret):
    write_model(site / "m.onnx", "w")
    web.token = "sesame"
    assert pod.reason(f"{web.url}/m.onnx") is Reason.SOURCE_UNAUTHORIZED
    pod.fetch(f"{web.url}/m.onnx", secret)
    assert pod.files()["w"] == WEIGHTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_token_that_windows_saved_opens_it_too(pod, site, web, encoding):
    content = write_model(site / "m.onnx")
    web.token = "sesame"
    pod.fetch(f"{web.url}/m.onnx", {"HTTP_BEARER_TOKEN": "sesame\r\n".encode(encoding)})
    assert pod.files() == {"model.onnx": content}


def test_a_redirect_to_another_origin_gets_no_token(pod, site, web):
    write_model(site / "m.onnx")
    with FileServer(site) as other:
        web.next_replies = [Reply(302, headers={"Location": f"{other.url}/m.onnx"})]
        pod.fetch(f"{web.url}/m.onnx", {"HTTP_BEARER_TOKEN": "sesame"})
    assert [server.requests[0].headers["Authorization"] for server in (web, other)] == ["Bearer sesame", None]


def test_userinfo_is_sent_and_never_shown(pod, web):
    failure = pod.failure(f"http://alice:hunter22@127.0.0.1:{web.port}/m.onnx?sig=s3cr3t")
    assert web.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'alice:hunter22').decode()}"
    assert failure.message == f"{web.url}/m.onnx answered 404 Not Found"


def test_a_private_authority_is_trusted_only_when_given(pod, site):
    write_model(site / "m.onnx")
    authority, unrelated = PrivateAuthority(), PrivateAuthority()
    with FileServer(site, tls=authority) as server:
        uri = f"{server.url}/m.onnx"
        pod.fetch(uri, {"ca.crt": authority.pem}, ca_bundle=unrelated.pem)
        pod.fetch(uri, {"ca.crt": unrelated.pem}, ca_bundle=authority.pem)
        assert "is not trusted" in pod.failure(uri).message
    assert server.gets == {"/m.onnx": 2}


def test_a_private_authority_adds_to_the_default_roots(pod, site, tmp_path, monkeypatch):
    content = write_model(site / "m.onnx")
    authority = PrivateAuthority()
    (tmp_path / "system.pem").write_text(authority.pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    with FileServer(site, tls=authority) as server:
        pod.fetch(f"{server.url}/m.onnx", {"ca.crt": PrivateAuthority().pem})
    assert pod.files() == {"model.onnx": content}


def test_the_secrets_proxy_is_used_and_its_password_hidden(pod, site):
    write_model(site / "m.onnx")
    authority = PrivateAuthority()
    with FileServer(site, tls=authority) as server, ProxyServer(credentials="bob:hunter22") as proxy:
        uri, trust = f"{server.url}/m.onnx", {"ca.crt": authority.pem}
        right, wrong = (f"http://bob:{word}@127.0.0.1:{proxy.port}" for word in ("hunter22", "hunter23"))
        pod.fetch(uri, {**trust, "HTTPS_PROXY": right})
        pod.fetch(uri, {**trust, "HTTPS_PROXY": right, "no_proxy": "127.0.0.1"})
        failure = pod.failure(uri, {**trust, "HTTPS_PROXY": wrong})
    assert proxy.passed == [f"CONNECT 127.0.0.1:{server.port}"]
    assert failure.reason is Reason.SOURCE_UNAUTHORIZED
    assert "hunter" not in failure.message


def unsized(content):
    return Reply(200, content, {"Content-Length": None})


@pytest.mark.parametrize("pinned", [False, True])
def test_a_cut_with_no_length_is_tried_again(pod, web, pinned):
    content = model_bytes("w")
    web.next_replies = list(map(unsized, [content[:20], content[:20], content, WEIGHTS[:3], content, WEIGHTS]))
    pod.fetch(f"{web.url}/m.onnx", sha256=hashlib.sha256(content).hexdigest() if pinned else None)
    assert pod.files() == {"model.onnx": content, "w": WEIGHTS}


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ([Reply(200, model_bytes()[:20])], Reason.CORRUPT_ONNX),
        ([unsized(model_bytes()[:20])] * 4, Reason.CORRUPT_ONNX),
        ([unsized(model_bytes()[:size]) for size in (20, 30, 10, 25)], Reason.SOURCE_UNAVAILABLE),
    ],
)
def test_only_a_file_that_ends_in_the_same_place_is_corrupt(pod, web, replies, reason):
    web.next_replies = list(replies)
    assert pod.reason(f"{web.url}/m.onnx") == reason
    assert len(web.requests) == len(replies)


def test_any_number_of_cuts_is_survived_while_bytes_arrive(pod, site, ranges):
    content = write_model(site / "m.onnx", name="x" * (1 << 20))
    ranges.cut_after = 128 << 10
    pod.fetch(f"{ranges.url}/m.onnx")
    assert pod.files() == {"model.onnx": content}
    assert len(ranges.requests) == 9


def test_kserves_headers_go_to_their_host_alone(pod, site, web):
    write_model(site / "m.onnx")
    secret = {"https-host": "127.0.0.1", "headers": '{\n  "X-Api-Key": "sesame"\n}'}
    with FileServer(site) as other:
        web.next_replies = [Reply(302, headers={"Location": f"{other.url}/m.onnx"})]
        pod.fetch(f"{web.url}/m.onnx", secret)
    pod.fetch(f"{web.url}/m.onnx", secret | {"https-host": "other.test"})
    assert [request.headers["X-Api-Key"] for request in web.requests + other.requests] == ["sesame", None, None]
    assert pod.reason(f"{web.url}/m.onnx", secret | {"headers": "X-Api-Key: sesame"}) is Reason.INVALID_SPEC
