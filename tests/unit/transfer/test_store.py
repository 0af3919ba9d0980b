import base64
import hashlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import pytest

from enginefleet.transfer import store
from enginefleet.transfer.tree import tree_digest
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Server
from tests.servers.s3 import S3Server
from tests.unit.test_stored import each_release, read, stored_order


@pytest.fixture(scope="module")
def server() -> Iterator[S3Server]:
    with S3Server() as server:
        server.create_bucket("engines")
        yield server


@pytest.fixture(autouse=True)
def _environment(server, monkeypatch, tmp_path) -> Iterator[None]:
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for name, value in {**server.environment, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    with patch.dict(os.environ):  # The store has a process of its own, and changes its variables.
        yield


@pytest.fixture
def engine(tmp_path) -> Path:
    (tmp_path / "engine" / "1").mkdir(parents=True)
    (tmp_path / "engine" / "1" / "model.plan").write_bytes(b"the plan")
    (tmp_path / "engine" / "network.json").write_text("{}")
    return tmp_path / "engine"


@pytest.fixture
def target(tmp_path) -> Path:
    (tmp_path / "target").mkdir()
    return tmp_path / "target"


def test_the_command_stores_a_large_engine_and_brings_it_back(server, engine, target):
    (engine / "1" / "model.plan").write_bytes(os.urandom(40 << 20))
    steps = [("get", target), ("put", engine), ("get", target)]
    command = [sys.executable, "-m", "enginefleet.transfer.store"]
    codes = [subprocess.call([*command, action, "s3://engines/a/large", path]) for action, path in steps]
    assert codes == [3, 0, 0]
    assert tree_digest(target) == tree_digest(engine)
    metadata = server.client.head_object(Bucket="engines", Key="a/large")["Metadata"]
    assert metadata == {"enginefleet-format": "1", "enginefleet-digest": tree_digest(engine)}


@pytest.mark.parametrize(
    ("damage", "metadata", "words"),
    [
        (lambda body: body.replace(b"the plan", b"bad plan"), {}, "have the digest"),
        (lambda body: body[:515], {}, "broke off"),
        (lambda body: body, {"enginefleet-format": "2"}, "format 2"),
    ],
)
def test_a_bad_object_leaves_the_directory_empty(server, engine, target, capsys, damage, metadata, words):
    store.put("s3://engines/bad", engine)
    stored = server.client.get_object(Bucket="engines", Key="bad")
    server.client.put_object(
        Bucket="engines",
        Key="bad",
        Body=damage(stored["Body"].read()),
        Metadata=stored["Metadata"] | metadata,
    )
    assert store.main(["get", "s3://engines/bad", str(target)]) == 1
    assert words in capsys.readouterr().err
    assert list(target.iterdir()) == []


def test_an_archive_that_breaks_off_is_not_stored(engine, target, monkeypatch):
    def pack(_, stream):
        stream.write(b"the start")
        raise OSError("the disk failed")

    monkeypatch.setattr(store, "pack", pack)
    assert store.main(["put", "s3://engines/half", str(engine)]) == 1
    assert not store.get("s3://engines/half", target)


def test_a_missing_bucket_is_an_error_and_not_a_miss(target, capsys):
    assert store.main(["get", "s3://absent/a", str(target)]) == 1
    assert capsys.readouterr().err == "cannot get s3://absent/a: GetObject was answered with NoSuchBucket\n"


def test_a_refused_upload_ends_with_one_line(engine, monkeypatch, capsys):
    (engine / "1" / "model.plan").write_bytes(bytes(20 << 20))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert store.main(["put", "s3://engines/refused", str(engine)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("SignatureDoesNotMatch")


def test_get_touches_no_directory_that_has_files(engine):
    before = tree_digest(engine)
    assert store.main(["get", "s3://engines/any", str(engine)]) == 1
    assert tree_digest(engine) == before


def test_an_unreachable_store_fails_soon(target, monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        start = time.monotonic()
        assert store.main(["get", "s3://engines/any", str(target)]) == 1
    assert time.monotonic() - start < 10
    assert "Could not connect" in capsys.readouterr().err


@each_release
def test_an_earlier_releases_object_is_found_and_opens_whole(server, target, release):
    stored, (order, report) = read(release, "store"), stored_order(release)
    body = (release / "store.tar").read_bytes()
    server.client.put_object(Bucket="engines", Key=stored["key"], Body=body, Metadata=stored["metadata"])
    assert store.get(f"s3://engines/e/{order.engine_key}", target)
    assert tree_digest(target) == report.digest


@pytest.mark.parametrize("authority_variable", ["ENGINEFLEET_CA_BUNDLE", "ca.crt"])
def test_an_upload_has_the_region_the_authority_and_a_checksum(engine, authority_variable):
    authority = PrivateAuthority()
    with Server(tls=authority) as s3:
        s3.next_replies = [Reply(200)]
        variables = {"AWS_ENDPOINT_URL": s3.url, "AWS_REGION": "eu-north-1", "AWS_REQUEST_PAYER": "requester"}
        os.environ.update(variables | {authority_variable: authority.pem})
        assert store.main(["put", "s3://engines/a", str(engine)]) == 0
    [upload] = s3.requests
    assert "/eu-north-1/" in upload.headers["Authorization"]
    assert upload.headers["x-amz-request-payer"] == "requester"
    assert base64.b64decode(upload.headers["Content-MD5"]) == hashlib.md5(upload.body).digest()


def test_a_bucket_with_object_lock_takes_an_engine(server, engine, target):
    server.client.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    server.client.put_object_lock_configuration(Bucket="locked", ObjectLockConfiguration=lock)
    store.put("s3://locked/a", engine)
    assert store.get("s3://locked/a", target)
