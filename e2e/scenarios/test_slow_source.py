"""A source that never fails, and never finishes."""

import pytest

from e2e.simulation import gpus
from tests.servers.trickle import TrickleServer

pytestmark = pytest.mark.long

HEAD_START = 1 << 17


def test_a_trickle_shows_its_progress_and_is_given_up(lab, monitor):
    lab.hardware(one=[gpus.l4()])
    with TrickleServer(TrickleServer.BODY + bytes(HEAD_START), host=lab.cluster.host_address) as server:
        lab.serve("slow", f"http://models.test:{server.port}/model.onnx")
        status = lab.wait("slow", lambda s: s.fetch_progress and s.fetch_progress.received_bytes >= HEAD_START, 60)
        assert status.state == "Fetching"
        assert status.waiting.reason == "Fetching"
        lab.wait_failure("slow", "SourceTooSlow", 180)
        monitor.await_alert("EngineBuildFailed", model="slow", reason="SourceTooSlow")
