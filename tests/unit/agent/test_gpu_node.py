import pytest

from enginefleet.agent.gpu_node import GpuNodeClient
from enginefleet.api.gpunode import AgentReport, GpuNode
from enginefleet.kube.client import ApiError
from tests.unit.agent.builders import RUNTIME

REPORT = AgentReport(runtime=RUNTIME, protocol_version=1, free_gpus={"nvidia.com/gpu": 1})


class Server:
    """Keeps one report, less the fields that its CRD lacks, and tells the client as a watch would."""

    def __init__(self, unknown):
        self.unknown, self.writes, self.is_down = unknown, 0, False
        self.client = GpuNodeClient(self, "one", "default", lambda: None)
        self.store(AgentReport(runtime=RUNTIME).to_json())

    def store(self, report):
        kept = {field: value for field, value in report.items() if field not in self.unknown}
        node = {"metadata": {"name": "one"}, "status": {"runtimes": {"default": kept}}}
        self.client.node = GpuNode.model_validate(node)
        return node

    def set_status(self, kind, metadata, report, below):
        if self.is_down:
            raise ApiError(None, "no answer")
        self.writes += 1
        return self.store(report)


@pytest.fixture(autouse=True)
def _no_watch(monkeypatch):
    monkeypatch.setattr(GpuNodeClient, "_follow", lambda _: None)


@pytest.mark.parametrize(
    ("unknown", "later"), [([], 1), (["protocolVersion", "freeGpus"], 2)], ids=["current", "older"]
)
def test_a_report_is_written_once_and_a_pruned_one_again_after_minutes(monkeypatch, unknown, later):
    server = Server(unknown)
    for _ in range(3):
        server.client.send(REPORT)
    assert server.writes == 1
    monkeypatch.setattr("enginefleet.agent.gpu_node._RESEND_SECONDS", -1)
    server.client.send(REPORT)
    assert server.writes == later


def test_a_write_that_was_undone_or_failed_is_made_again():
    server = Server([])
    server.client.send(REPORT)
    server.store(AgentReport(runtime=RUNTIME).to_json())
    server.is_down = True
    assert not server.client.send(REPORT)
    server.is_down = False
    assert server.client.send(REPORT)
    assert server.client.last_report == REPORT
