import json
from collections.abc import Iterator

import pytest

from enginefleet.api.fetch import SourcePolicy
from enginefleet.diagnosis import Reason
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply
from tests.servers.files import FileServer
from tests.servers.proxy import ProxyServer
from tests.servers.s3 import S3Server
from tests.unit.source.models import WEIGHTS, model_bytes, write_model

KEYS = {"AWS_ACCESS_KEY_ID": "tenant", "AWS_SECRET_ACCESS_KEY": "sesame"}


@pytest.fixture(scope="module")
def s3() -> Iterator[S3Server]:
    with S3Server() as server:
        server.create_bucket("plain")
        server.create_bucket("versioned", versioned=True)
        server.client.put_object(Bucket="plain", Key="d 1?%20/m.onnx", Body=model_bytes("w#+1"))
        server.client.put_object(Bucket="plain", Key="d 1?%20/w#+1", Body=WEIGHTS)
        server.client.put_object(Bucket="plain", Key="alone.onnx", Body=model_bytes("absent"))
        yield server


def test_keys_are_taken_as_written(pod, s3):
    assert pod.fetch("s3://plain/d 1?%20/m.onnx", s3.environment).version is None
    assert pod.files() == {"model.onnx": model_bytes("w#+1"), "w#+1": WEIGHTS}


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
    assert (web.gets, len(proxy.passed)) == ({"/credentials": 1}, 2)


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


def test_a_cut_download_resumes(pod, web):
    content, cut = model_bytes(name="x" * (3 << 20)), 1 << 20
    web.next_replies = [
        Reply(200, content[:cut], {"Content-Length": str(len(content)), "ETag": '"1"'}),
        Reply(206, content[cut:]),
    ]
    pod.fetch("s3://bucket/m.onnx", {**KEYS, "AWS_ENDPOINT_URL": web.url})
    headers = web.requests[1].headers
    assert (headers["Range"], headers["If-Match"]) == (f"bytes={cut}-", '"1"')
    assert pod.files() == {"model.onnx": content}


def test_throttling_and_cuts_are_retried_over_a_private_authority(pod, site):
    content = write_model(site / "bucket" / "m.onnx")
    authority = PrivateAuthority()
    with FileServer(site, tls=authority) as server:
        server.next_replies = [
            Reply(503, b"<Error><Code>SlowDown</Code></Error>"),
            Reply(400, b"<Error><Code>RequestTimeout</Code></Error>"),
            Reply(200, content[:9], {"Content-Length": str(len(content))}),
        ]
        pod.fetch("s3://bucket/m.onnx", {**KEYS, "AWS_ENDPOINT_URL": server.url, "ca.crt": authority.pem})
    assert pod.files() == {"model.onnx": content}
