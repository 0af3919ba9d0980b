"""The minimum rate of a download, and its progress."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.cluster.shell import wait_until
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.fetch import fetch
from enginefleet.source.files.saver import DownloadTracker
from enginefleet.transfer.progress import read_progress, serving_progress
from tests.servers.base import Reply, Server
from tests.servers.trickle import TrickleServer


@pytest.mark.parametrize("head", [TrickleServer.HEADERS, TrickleServer.BODY], ids=["headers", "body"])
@pytest.mark.parametrize(
    ("uri", "endpoint"),
    [
        ("{url}/m.onnx", "unused"),
        ("hf://owner/repo/m.onnx", "HF_ENDPOINT"),
        ("s3://bucket/m.onnx", "AWS_ENDPOINT_URL"),
        ("gs://bucket/m.onnx", "GCS_ENDPOINT"),
    ],
    ids=["http", "hf", "s3", "gs"],
)
def test_a_trickle_fails_the_minimum_rate(pod, monkeypatch, uri, endpoint, head):
    with TrickleServer(head) as server, ThreadPoolExecutor() as pool:
        if uri.startswith("hf") and head == TrickleServer.BODY:
            server.next_replies = [Reply(200, b"", {"X-Repo-Commit": "a" * 40, "Content-Length": None})] * 2
        failure = pool.submit(pod.failure, uri.format(url=server.url), {endpoint: server.url})
        wait_until("a request", lambda: server.requests, 60)  # loading a library may take longer than the window
        monkeypatch.setattr("enginefleet.transfer.cancellation.WINDOW_SECONDS", 0.3)
        assert str(failure.result(30)) == "SourceTooSlow: less than 64 KiB in 0.3 s arrived of model.onnx"


def test_a_steady_download_outlasts_the_window_and_shows_its_progress(pod, monkeypatch):
    monkeypatch.setattr("enginefleet.transfer.cancellation.WINDOW_SECONDS", 1)
    tracker = DownloadTracker()
    with ThreadPoolExecutor() as pool, serving_progress("127.0.0.1", tracker.progress, port=0) as port:
        with TrickleServer(TrickleServer.BODY, bytes(32 << 10)) as server:
            fetching = pool.submit(fetch, pod.request(f"{server.url}/m.onnx"), tracker)
            wait_until("two windows' worth", lambda: read_progress("127.0.0.1", port).received_bytes > 3 << 20, 60)
            assert read_progress("127.0.0.1", port).expected_bytes == 100_000_000
            server.next_replies = [Reply(404)]
        with pytest.raises(Failure) as cut_off:
            fetching.result(30)
    assert cut_off.value.reason is not Reason.SOURCE_TOO_SLOW
    assert read_progress("127.0.0.1", port) is None


@pytest.mark.parametrize("piece", [b"a", bytes(1 << 20)], ids=["slow", "endless"])
def test_reading_progress_gives_up(piece):
    with TrickleServer(TrickleServer.HEADERS, piece) as server:
        started = time.monotonic()
        assert read_progress("127.0.0.1", server.port) is None
        assert time.monotonic() - started < 5  # 512 bytes of the trickle take 10 s


@pytest.mark.parametrize("reply", [Reply(200, b"[]"), Reply(200, b'{"receivedBytes": -1}'), Reply(503, b"{}")])
def test_an_invalid_answer_gives_no_progress(reply):
    with Server() as server:
        server.next_replies = [reply]
        assert read_progress("127.0.0.1", server.port) is None


def test_progress_is_read_only_from_an_ip_address():
    assert read_progress("") is None
