from unittest.mock import Mock

from click.testing import CliRunner

from enginefleet.cli import cluster
from enginefleet.cli.main import main
from tests.unit.controller.world import alike, serving


def test_the_token_goes_to_the_agent_and_not_to_a_pod_with_its_label(monkeypatch):
    world = serving(alike(1), ["n000"])
    agent = world.agent("n000").replace(url="https://10.0.0.2:8443")
    listed = {
        "GpuNode": [{"metadata": {"name": "n000"}, "status": {"runtimes": {"default": agent.to_json()}}}],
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
