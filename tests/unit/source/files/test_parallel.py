"""Many files at once, and a large one in parts."""

import random
import threading

import pytest

from enginefleet.diagnosis import Reason
from tests.servers.base import Reply, Server
from tests.servers.files import RangeServer
from tests.servers.gcs import GcsServer
from tests.servers.hub import HubServer
from tests.servers.trickle import TrickleServer
from tests.unit.source.models import WEIGHTS, write_model

LARGE = random.Random(0).randbytes(1 << 20)


def meeting(server: Server, count: int, belongs) -> None:
    """The server answers such requests only once `count` of them wait together."""
    barrier, answer = threading.Barrier(count, timeout=20), server.answer

    def together(request):
        if belongs(request):
            barrier.wait()
        return answer(request)

    server.answer = together


def write_large(directory):
    content = write_model(directory / "m.onnx", "large")
    (directory / "large").write_bytes(LARGE)
    return {"model.onnx": content, "large": LARGE}


def test_weights_files_are_fetched_at_once(pod, site, web):
    names = [f"w{index}" for index in range(8)]
    content = write_model(site / "m.onnx", *names)
    meeting(web, 8, lambda request: request.path != "/m.onnx")
    pod.fetch(f"{web.url}/m.onnx")
    assert pod.files() == {"model.onnx": content, **dict.fromkeys(names, WEIGHTS)}


@pytest.mark.parametrize("scheme", ["http", "s3", "gs", "hf"])
def test_a_large_file_is_fetched_in_parts_at_once(pod, site, ranges, small_parts, scheme):
    expected = write_large(site / "bucket")
    with GcsServer() as gcs, HubServer() as hub:
        hub.publish("o/r", site / "bucket")
        for path in (site / "bucket").iterdir():
            gcs.put("bucket", path.name, path.read_bytes())
        server = {"gs": gcs, "hf": hub}.get(scheme, ranges)
        meeting(server, 4, lambda request: request.headers["Range"] not in (None, "bytes=0-0"))
        uri = {"http": f"{ranges.url}/bucket", "hf": "hf://o/r"}.get(scheme, f"{scheme}://bucket")
        pod.fetch(f"{uri}/m.onnx", dict.fromkeys(("AWS_ENDPOINT_URL", "GCS_ENDPOINT", "HF_ENDPOINT"), server.url))
    assert pod.files() == expected
    assert sum(request.headers["Range"] not in (None, "bytes=0-0") for request in server.requests) == 4


def test_parts_resume_where_they_were_cut(pod, site, ranges, small_parts):
    expected = write_large(site)
    ranges.cut_after = small_parts // 2
    pod.fetch(f"{ranges.url}/m.onnx")
    assert pod.files() == expected
    assert ranges.gets["/large"] == 1 + 8


@pytest.mark.parametrize("scheme", ["http", "hf"])
def test_a_server_that_ignores_ranges_is_read_in_one_piece(pod, site, small_parts, scheme):
    def deaf(request):
        del request.headers["Range"]
        return answer(request)

    expected = write_large(site)
    with HubServer() if scheme == "hf" else RangeServer(site) as server:
        answer, server.answer = server.answer, deaf
        if scheme == "hf":
            server.publish("o/r", site)
        pod.fetch(f"{'hf://o/r' if scheme == 'hf' else server.url}/m.onnx", {"HF_ENDPOINT": server.url})
    assert pod.files() == expected


def test_a_file_that_changes_between_its_parts_is_not_mixed(pod, site, ranges, small_parts):
    def changing(request, answer=ranges.answer):
        if (request.headers["Range"] or "").endswith("-"):
            (site / "new").write_bytes(LARGE[::-1])
            (site / "new").rename(site / "large")
        return answer(request)

    write_large(site)
    ranges.answer = changing
    pod.fetch(f"{ranges.url}/m.onnx")
    assert pod.files()["large"] == LARGE[::-1]


def test_one_refusal_ends_the_other_downloads(pod, site, web):
    def answer(request, usual=web.answer):
        elsewhere = Reply(302, headers={"Location": endless.url})
        return {"/slow": elsewhere, "/closed": Reply(403)}.get(request.path) or usual(request)

    write_model(site / "m.onnx", "slow", "closed")
    with TrickleServer(TrickleServer.BODY, bytes(8 << 10)) as endless:
        web.answer = answer
        assert pod.reason(f"{web.url}/m.onnx") is Reason.SOURCE_UNAUTHORIZED
