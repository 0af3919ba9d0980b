"""`enginefleet logs`, as an administrator and as a tenant."""

import json
import threading
from unittest.mock import Mock

import pytest
import urllib3
from click.testing import CliRunner

from enginefleet.api.gpunode import EngineReport, GpuNodeSpec
from enginefleet.cli import cluster
from enginefleet.cli.main import main
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.decide.status.build_logs import choose_log
from enginefleet.controller.log_relay import LogRelay
from enginefleet.controller.views import GpuNodeView
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.server import TransferServer, base_url
from tests.unit.agent.builders import assignment
from tests.unit.controller.world import A100, L4, PERMANENT, SETTINGS, World, alike, serving


def test_the_token_goes_to_the_agent_and_not_to_a_pod_with_its_label(monkeypatch):
    world = serving(alike(1), ["n000"])
    agent = world.agent("n000").replace(url="https://10.0.0.2:8443")
    listed = {
        "GpuNode": [{"metadata": {"name": "n000", "uid": "1"}, "status": {"runtimes": {"default": agent.to_json()}}}],
        "Pod": [
            {"metadata": {"namespace": namespace, "name": "agent"}, "status": {"podIP": address}}
            for namespace, address in (("a-tenant", "10.0.0.1"), ("system", "10.0.0.2"))
        ],
    }
    kube = Mock(list=lambda kind, **_: listed[kind.name], get=lambda *_: world.model.to_json())
    kube.read.return_value = b"the log"
    monkeypatch.setattr(cluster, "Kube", lambda *_: kube)

    assert CliRunner().invoke(main, ["logs", "m"], catch_exceptions=False).stdout == "the log"
    assert "/namespaces/system/" in kube.read.call_args.args[0]


def test_the_log_is_from_the_node_that_calibrates_or_did():
    def chosen(calibrator, **attempts):
        revision = world.status.target_revision
        views = []
        for name in ("a", "b"):
            report = EngineReport(revision=revision, gpu_class="l4-sm89", state="Waiting")
            if attempts:
                report = report.replace(problem=PERMANENT, attempts=attempts[name])
            job = assignment(calibrate="1" * (name == calibrator))
            spec = GpuNodeSpec(revisions=[job.replace(revision=job.revision.replace(name=revision))])
            views.append(
                GpuNodeView(name, name, None, spec, {"default": world.agent("n000").replace(engines=[report])})
            )
        return choose_log(world.model, views, None, None).node

    world = serving(alike(1), ["n000"])
    assert [chosen(None), chosen("b"), chosen(None, a=0, b=1)] == ["a", "b", "b"]


@pytest.fixture
def relayed(tmp_path, monkeypatch):
    """`logs` for a tenant, over the real relay and a real agent's server. Only the API server's proxy is left out."""
    world = World({"a": [A100], "l": [L4]})
    world.report("a", origin="Compiled")
    world.fail("l", PERMANENT)
    world.model = world.model.replace(status=world.status.replace(operator_namespace="system"))
    (tmp_path / "l4-sm89").write_bytes(b"it went\nwrong \xff\n" * 10_000)

    def lookup(path, token):
        revision, gpu_class = path.split("/")[2:]
        is_right = (revision, token) == (world.status.target_revision, world.status.log_token)
        return tmp_path / gpu_class if is_right else None

    certificate = create_certificate(tmp_path / "identity")
    cache = ClusterCache(SETTINGS)
    with (
        TransferServer("127.0.0.1", 0, tmp_path / "identity", lookup) as agent,
        LogRelay(cache, "127.0.0.1", 0) as relay,
    ):
        for server in (agent, relay):
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def read(path, headers):
            prefix, _, rest = path.partition("/proxy")
            assert prefix == "/api/v1/namespaces/system/services/https:enginefleet-logs:logs"
            pool = urllib3.PoolManager(cert_reqs="CERT_NONE")
            answer = pool.request("GET", base_url("127.0.0.1", relay.server_port) + rest, headers=headers)
            if answer.status != 200:
                raise ApiError(answer.status, answer.json()["message"])
            return answer.data

        def logs(*flags, certificate=certificate, token=world.status.log_token, **metadata):
            for node in world.nodes:
                world.change_agent(node, url=base_url("127.0.0.1", agent.server_port), certificate=certificate)
            world.snapshot()
            cache.index = world.index
            cache.index.put((kinds.INFERENCE_MODEL, "team", "m"), None, world.model)
            seen = world.model.replace(metadata=world.model.metadata.replace(**metadata))
            seen = seen.replace(status=seen.status.replace(log_token=token))
            kube = Mock(get=lambda *_: seen.to_json(), list=Mock(side_effect=ApiError(403, "forbidden")), read=read)
            monkeypatch.setattr(cluster, "Kube", lambda *_: kube)
            return CliRunner().invoke(main, ["logs", "m", *flags], catch_exceptions=False)

        yield logs
        agent.shutdown()
        relay.shutdown()


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
class TestForATenant:
    def test_the_failed_build_comes_whole(self, relayed, tmp_path):
        result = relayed()
        assert result.stdout_bytes == (tmp_path / "l4-sm89").read_bytes()
        assert result.stderr.endswith(" on l, l4-sm89:\n")

    def test_its_end_as_json(self, relayed):
        document = json.loads(relayed("--tail=2", "--output=json").stdout)
        assert [line["text"] for line in document["lines"]] == ["it went", "wrong \N{REPLACEMENT CHARACTER}"]
        assert document["build"].endswith(" on l, l4-sm89")

    @pytest.mark.parametrize(
        ("flags", "changes", "words"),
        [
            (["--node=a"], {}, "a has not started on a100-sm80 yet"),
            (["--gpu-class=t4 &é"], {}, "no such build of m is known, only: a100-sm80 on a, l4-sm89 on l"),
            ([], {"token": "that of the reader's own model"}, "the operator knows no such model"),
            ([], {"token": None}, "has not seen m yet"),
            ([], {"namespace": "other"}, "the operator knows no such model"),
            ([], {"certificate": "0" * 64}, "cannot reach the agent on l"),
            ([], {"certificate": None}, "has not said where it listens"),
        ],
    )
    def test_what_gets_no_log(self, relayed, flags, changes, words):
        result = relayed(*flags, **changes)
        assert result.exit_code == 1
        assert result.stdout == ""
        assert words in result.stderr
