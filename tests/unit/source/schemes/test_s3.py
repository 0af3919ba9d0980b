import json

import pytest

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.files import FileServer, RangeServer
from tests.servers.proxy import ProxyServer
from tests.servers.s3 import S3Server
from tests.unit.source.models import WEIGHTS, model_bytes, write_model

KEYS = {"AWS_ACCESS_KEY_ID": "tenant", "AWS_SECRET_ACCESS_KEY": "sesame"}


@pytest.fixture(scope="module")
def s3(minio) -> S3Server:
    minio.create_bucket("plain")
    minio.create_bucket("versioned", versioned=True)
    minio.client.put_object(Bucket="plain", Key="d 1?%20/m.onnx", Body=model_bytes("w#+1"))
    minio.client.put_object(Bucket="plain", Key="d 1?%20/w#+1", Body=WEIGHTS)
    minio.client.put_object(Bucket="plain", Key="alone.onnx", Body=model_bytes("absent"))
    return minio


def test_keys_are_taken_as_written(pod, s3):
    assert pod.fetch("s3://plain/d 1?%20/m.onnx", s3.environment).version is None
    assert pod.files() == {"model.onnx": model_bytes("w#+1"), "w#+1": WEIGHTS}


def test_kserves_keys_are_accepted(pod, s3):
    secret = {"awsAccessKeyID": s3.access_key, "awsSecretAccessKey": s3.secret_key}
    pod.fetch("s3://plain/d 1?%20/m.onnx", secret | {"S3_ENDPOINT": f"{s3.host}:{s3.port}", "S3_USE_HTTPS": "0"})
    assert pod.files()["w#+1"] == WEIGHTS


def test_a_pin_outlasts_an_overwrite_until_the_version_is_deleted(pod, s3):
    uri, place = "s3://versioned/m.onnx", {"Bucket": "versioned", "Key": "m.onnx"}
    version = s3.client.put_object(**place, Body=model_bytes(name="old"))["VersionId"]
    first = pod.fetch(uri, s3.environment)
    assert first.version == version
    s3.client.put_object(**place, Body=model_bytes(name="new"))
    assert pod.fetch(uri, s3.environment, version=version, digest=first.digest) == first
    s3.client.delete_object(**place, VersionId=version)
    assert pod.reason(uri, s3.environment, version=version, digest=first.digest) is Reason.SOURCE_CHANGED


@pytest.mark.parametrize(
    ("uri", "changes", "reason"),
    [
        ("s3://plain/absent.onnx", {}, Reason.SOURCE_NOT_FOUND),
        ("s3://absent/m.onnx", {}, Reason.SOURCE_NOT_FOUND),
        ("s3://plain/alone.onnx", {}, Reason.MISSING_EXTERNAL_DATA),
        ("s3://plain/alone.onnx", {"AWS_SECRET_ACCESS_KEY": "wrong"}, Reason.SOURCE_UNAUTHORIZED),
        ("s3://plain/alone.onnx", {"AWS_SECRET_ACCESS_KEY": ""}, Reason.SOURCE_UNAUTHORIZED),
        ("s3://plain/alone.onnx", {"AWS_ENDPOINT_URL": "no url"}, Reason.INVALID_SPEC),
        ("s3://plain/alone.onnx", {"AWS_S3_ADDRESSING_STYLE": "sideways"}, Reason.INVALID_SPEC),
        ("s3://no!bucket/m.onnx", {}, Reason.INVALID_SPEC),
    ],
)
def test_errors_have_reasons(pod, s3, uri, changes, reason):
    assert pod.reason(uri, s3.environment | changes) is reason


def test_a_public_bucket_needs_no_credentials(pod, s3):
    s3.create_bucket("public")
    s3.client.put_object(Bucket="public", Key="m.onnx", Body=model_bytes())
    secret = {"AWS_ENDPOINT_URL": s3.url}
    assert pod.reason("s3://public/m.onnx", secret) is Reason.SOURCE_UNAUTHORIZED
    grant = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": "arn:aws:s3:::public/*",
    }
    s3.client.put_bucket_policy(Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [grant]}))
    pod.fetch("s3://public/m.onnx", secret)
    assert pod.files() == {"model.onnx": model_bytes()}


def test_a_presigned_url_explains_why_it_cannot_bring_weights(pod, s3):
    url = s3.client.generate_presigned_url("get_object", {"Bucket": "plain", "Key": "d 1?%20/m.onnx"})
    failure = pod.failure(url)
    assert failure.reason is Reason.MISSING_EXTERNAL_DATA
    assert "presigned" in failure.message


def test_the_pods_own_credentials_may_come_from_a_local_address(pod, s3, web, dns, monkeypatch):
    keys = {"AccessKeyId": s3.access_key, "SecretAccessKey": s3.secret_key, "Token": ""}
    web.next_replies = [Reply(200, json.dumps({**keys, "Expiration": "2999-01-01T00:00:00Z"}).encode())]
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{web.url}/credentials")
    with ProxyServer(hosts={"s3.test": "127.0.0.1"}) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        secret = {"AWS_ENDPOINT_URL": f"http://s3.test:{s3.port}"}
        pod.fetch("s3://plain/d 1?%20/m.onnx", secret, policy=SourcePolicy(hosts=["s3.test"]))
    assert web.gets == {"/credentials": 1}
    assert len(proxy.passed) == 4


def test_a_bucket_in_another_region_is_followed(pod, site, web):
    write_model(site / "bucket" / "m.onnx")
    moved = b"<Error><Code>PermanentRedirect</Code></Error>"
    web.next_replies = [Reply(301, moved, {"x-amz-bucket-region": "eu-west-1"})]
    pod.fetch("s3://bucket/m.onnx", {**KEYS, "AWS_ENDPOINT_URL": web.url})
    assert "/eu-west-1/" in web.requests[1].headers["Authorization"]


@pytest.mark.parametrize("host", ["127.0.0.1", "s3.test"])
def test_a_local_endpoint_is_refused(pod, web, dns, host):
    dns["s3.test"] = "127.0.0.1"
    secret = {**KEYS, "AWS_ENDPOINT_URL": f"http://{host}:{web.port}"}
    assert pod.reason("s3://bucket/m.onnx", secret, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    assert web.requests == []


def test_a_cut_part_comes_again_without_the_permission_for_versions(pod, site, small_parts):
    class Versioned(RangeServer):
        cuts = 3

        def answer(self, request):
            if "versionId" in request.target:
                return Reply(403, b"<Error><Code>AccessDenied</Code></Error>")
            reply = super().answer(request)
            headers = reply.headers | {"x-amz-version-id": "v1", "Content-Length": str(len(reply.body))}
            if is_cut := len(reply.body) >= small_parts and self.cuts > 0:
                self.cuts -= 1
            return Reply(reply.status, reply.body[: 100_000 if is_cut else None], headers)

    content = write_model(site / "bucket" / "m.onnx", name="x" * (1 << 20))
    with Versioned(site) as s3:
        assert pod.fetch("s3://bucket/m.onnx", {**KEYS, "AWS_ENDPOINT_URL": s3.url}).version == "v1"
    assert pod.files() == {"model.onnx": content}
    assert len(s3.requests) == 1 + 5 + 3
    assert all(request.headers["If-Match"] for request in s3.requests[1:])


@pytest.mark.parametrize("setting", [{"AWS_S3_ADDRESSING_STYLE": "virtual"}, {"S3_USER_VIRTUAL_BUCKET": "true"}])
def test_a_store_may_want_the_bucket_in_the_host_and_a_payer(pod, site, ranges, dns, setting):
    dns["bucket.s3.test"] = "127.0.0.1"
    content = write_model(site / "m.onnx")
    secret = {**KEYS, **setting, "AWS_ENDPOINT_URL": f"http://s3.test:{ranges.port}", "AWS_REQUEST_PAYER": "requester"}
    pod.fetch("s3://bucket/m.onnx", secret)
    assert pod.files() == {"model.onnx": content}
    assert {request.headers["x-amz-request-payer"] for request in ranges.requests} == {"requester"}


def with_a_role(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("the pod's token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")


def test_the_administrators_endpoint_is_not_asked_for_the_pods_role(pod, web, monkeypatch, tmp_path):
    with_a_role(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    assert "https://sts." in pod.failure("s3://bucket/m.onnx").message  # whose name the dns fixture does not resolve
    assert web.requests == []


@pytest.mark.parametrize(
    ("code", "reason"),
    [("IDPCommunicationError", Reason.SOURCE_UNAVAILABLE), ("AccessDenied", Reason.SOURCE_UNAUTHORIZED)],
)
def test_an_identity_provider_that_is_down_is_no_refusal(pod, web, monkeypatch, tmp_path, code, reason):
    with_a_role(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", web.url)
    web.next_replies = [Reply(400, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>".encode())] * 9
    assert pod.reason("s3://bucket/m.onnx", {"AWS_ENDPOINT_URL": web.url}) is reason


def test_the_threads_that_fetch_parts_are_guarded_too(pod, site, dns, monkeypatch):
    class Moving(RangeServer):
        def answer(self, request):
            dns["s3.test"] = "127.0.0.1"
            return super().answer(request)

    write_model(site / "bucket" / "m.onnx")
    with Moving(site) as s3, ProxyServer(hosts={"s3.test": "127.0.0.1"}) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        secret = {**KEYS, "AWS_ENDPOINT_URL": f"http://s3.test:{s3.port}"}
        assert pod.reason("s3://bucket/m.onnx", secret, policy=SourcePolicy()) is Reason.SOURCE_FORBIDDEN
    assert len(s3.requests) == 1


def test_throttling_and_cuts_are_retried_over_a_private_authority(pod, site):
    content = write_model(site / "bucket" / "m.onnx")
    authority = PrivateAuthority()
    with FileServer(site, tls=authority) as server:
        server.next_replies = [
            Reply(503, b"<Error><Code>SlowDown</Code></Error>"),
            Reply(400, b"<Error><Code>RequestTimeout</Code></Error>"),
            Reply(206, content[:1], {"Content-Range": f"bytes 0-0/{len(content)}", "ETag": '"1"'}),
            Reply(200, content[:9], {"Content-Length": str(len(content))}),
        ]
        pod.fetch("s3://bucket/m.onnx", {**KEYS, "AWS_ENDPOINT_URL": server.url, "ca.crt": authority.pem})
    assert pod.files() == {"model.onnx": content}
