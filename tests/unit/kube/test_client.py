"""How the client, the work queue and the writer respond to a 429 from the API server."""

import json
import time
from types import SimpleNamespace

import pytest

from e2e.cluster.shell import wait_until
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.manager import Manager
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.snapshot import NodeKey
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube
from tests.servers.base import Reply, Server
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import SETTINGS, alike


@pytest.fixture
def throttled(tmp_path, monkeypatch):
    """A client of a server that always answers 429, on a clock that only its own pauses move."""
    pauses = []
    monkeypatch.setattr(
        "enginefleet.kube.client.time", SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    )
    with Server() as server:

        def throttled(retry_after):
            server.answer = lambda _: Reply(429, b"Too many requests", {"Retry-After": retry_after})
            config = {
                "clusters": [{"name": "c", "cluster": {"server": server.url}}],
                "contexts": [{"name": "c", "context": {"cluster": "c"}}],
                "current-context": "c",
            }
            (tmp_path / "config").write_text(json.dumps(config))
            return Kube(kubeconfig=str(tmp_path / "config")), pauses, server.requests

        yield throttled


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("8", 8), ("86400", 40), ("0", 1), ("nan", 1), (None, 1), ("Fri, 1 Jan 2100 00:00:00 GMT", 1)],
)
def test_it_waits_as_long_as_it_is_told_and_gives_up_within_a_minute(throttled, header, seconds):
    kube, pauses, requests = throttled(header)
    with pytest.raises(ApiError, match="Too many requests") as raised:
        kube.get(kinds.NODE, "", "n")
    assert raised.value.retry_after == seconds
    assert len(requests) == len(pauses) + 1
    assert seconds <= min(pauses) <= max(pauses) <= 1.25 * seconds
    assert 60 - 1.25 * seconds <= sum(pauses) <= 60


def test_without_waiting_it_asks_once(throttled):
    kube, pauses, requests = throttled("8")
    with pytest.raises(ApiError):
        kube.without_waiting().get(kinds.NODE, "", "n")
    assert pauses == []
    assert len(requests) == 1


def test_a_throttled_key_rests_as_long_as_it_was_told(throttled):
    cache, runs = ClusterCache(SETTINGS), []
    manager = Manager(throttled("1")[0], cache, metrics := Metrics(cache), lambda: True)
    metrics.is_leader = True

    def reconcile(_):
        runs.append(time.monotonic())
        raise ApiError(429, "Too many requests", 1)

    manager._reconciler.reconcile = reconcile
    manager._queue.start(1)
    wait_until("a second try", lambda: manager._queue.add(NodeKey("n")) or len(runs) > 1)
    assert manager.stop(5)
    assert runs[1] - runs[0] >= 1


def test_a_throttled_object_is_left_alone_as_long_as_it_was_told():
    cluster, tries = Cluster(alike(2)).serve(), []

    def refuse(kind, body):
        if kind == kinds.DEPLOYMENT:
            tries.append((json.dumps(body, sort_keys=True), cluster.api.now))
            raise ApiError(429, "Too many requests", 30)

    cluster.api.admit = refuse
    cluster.edit(**fate("fine"))
    cluster.run(100)
    first, second, *_ = (at for body, at in tries if body == tries[-1][0])
    assert second - first >= 30
