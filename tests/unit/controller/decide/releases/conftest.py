"""Runs the real commands against the toy cluster, whose clock moves while a command waits."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from enginefleet.cli import cluster as cli_cluster
from enginefleet.cli.commands import rollback
from enginefleet.cli.main import main
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.api import merged
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.world import SETTINGS, alike


class Releases(Cluster):
    def __init__(self, nodes, settings):
        super().__init__(nodes, settings)
        self.default_namespace, self.get, self.list = NAMESPACE, self.api.get, self.api.list

    def merge(self, kind, namespace, name, patch):
        old = self.api.get(kind, namespace, name)
        if patch.get("metadata", {}).get("resourceVersion") not in (None, old["metadata"]["resourceVersion"]):
            raise ApiError(409, "the object has been modified")
        new = merged(old, patch)
        generation = old["metadata"]["generation"] + (new["spec"] != old["spec"])
        return self.api.put(kind, merged(new, {"metadata": {"generation": generation}}))

    @property
    def model(self):
        return self.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m")

    def ship(self, version, *, uri=None, **spec):
        """Serves the files `version` in full, and returns the release's name."""
        self.propose(version, uri=uri, **spec)
        return self.settled()

    def propose(self, version, *, uri=None, **spec):
        self.origin.put(uri := uri or f"https://models.test/{version}.onnx", version)
        self.edit(storageUri=uri, **{"rollout": {"minReadySeconds": 1}} | spec)
        self.run(1)

    def settled(self):
        self.until(lambda: (status := self.status()).state == "Ready" and not status.history.roll)
        self.run(15)
        return self.status().serving_release

    def forget_work(self):
        self.origin.downloads.clear()
        self.agents.compiled.clear()

    def command(self, *arguments, fails=False):
        result = CliRunner().invoke(main, [arguments[0], "m", *arguments[1:]], catch_exceptions=False)
        assert result.exit_code == fails, result.output
        return result.stderr if fails else result.stdout

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "-o", "json"))

    def outcomes(self):
        return [(record.name, record.outcome) for record in self.status().releases]


@pytest.fixture
def make_cluster(monkeypatch):
    def make(nodes, settings=SETTINGS):
        cluster = Releases(nodes, settings)
        clock = SimpleNamespace(monotonic=lambda: cluster.api.now, sleep=lambda _: cluster.run(1))
        monkeypatch.setattr(cli_cluster, "Kube", lambda *_: cluster)
        monkeypatch.setattr(rollback, "time", clock)
        return cluster

    return make


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(alike(2))
