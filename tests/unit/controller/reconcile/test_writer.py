"""Whatever the API server answers reaches the status, and costs only the object that it was about."""

from unittest.mock import Mock

import pytest

from enginefleet.api.names import READY_LABEL_PREFIX
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.reconciler import Reconciler
from enginefleet.controller.reconcile.writer import NotLeadingError
from enginefleet.controller.snapshot import ModelKey
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import alike


def test_a_replica_that_loses_the_lease_stops_in_the_middle_of_a_plan():
    cluster = Cluster()
    cluster.edit()
    api, version = cluster.api, cluster.api.version
    reconciler = Reconciler(api, cluster.cache, Metrics(cluster.cache), lambda: api.version == version, Mock())
    with pytest.raises(NotLeadingError):
        reconciler.reconcile(ModelKey("team", "m"))
    assert api.version == version + 1


@pytest.mark.parametrize(
    ("status", "seconds", "reason"),
    [
        (400, 0, "InvalidSpec"),
        (403, 0, "PodRejected"),
        (500, 0, "WriteFailed"),
        (429, 0, "WriteFailed"),
        (None, 20, "WriteFailed"),
    ],
)
def test_a_failed_write_is_named_within_half_a_minute_and_tried_again(status, seconds, reason):
    cluster = Cluster(alike(2)).serve()
    admit, began = cluster.api.admit, cluster.api.now

    def refuse(kind, body):
        if kind == kinds.DEPLOYMENT:
            cluster.api.now += seconds
            raise ApiError(status, "failed calling webhook")

    cluster.api.admit = refuse
    cluster.edit(**fate("fine"))
    cluster.until(cluster.reason)
    assert cluster.reason() == reason
    assert cluster.api.now - began < 30
    assert "failed calling webhook" in cluster.status().last_failure_info.message
    cluster.api.admit = admit
    cluster.until(lambda: cluster.status().state == "Ready", 60)


def test_a_model_that_cannot_be_read_keeps_all_that_it_has_and_is_told():
    cluster = Cluster(alike(2)).serve()
    labels, pods = [node["metadata"]["labels"] for node in cluster.api.all(kinds.NODE)], cluster.serving()
    cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"spec": {"replicas": "many"}})
    cluster.restart_operator()
    cluster.run(60)
    assert [node["metadata"]["labels"] for node in cluster.api.all(kinds.NODE)] == labels
    assert cluster.serving() == pods
    assert len(cluster.holding()) == 2
    assert len(cluster.api.all(kinds.VOLUME)) == 1
    assert "spec.replicas" in cluster.status().last_failure_info.message


def test_a_spec_that_cannot_be_planned_still_scales_and_says_so(monkeypatch):
    cluster = Cluster(alike(2)).serve()
    monkeypatch.setattr("enginefleet.controller.decide.rollout.target._check", lambda *_: 1 / 0)
    cluster.edit(replicas=2)
    cluster.run(10)
    assert len(cluster.serving()) == 2
    assert cluster.status().state == "Degraded"
    assert cluster.reason() == "Unknown"


def test_a_warning_without_a_message_stops_nothing():
    cluster = Cluster(alike(1))
    cluster.kubernetes._run = lambda: None
    cluster.api.create(kinds.EVENT, {"metadata": {"namespace": "team", "name": "mute"}, "type": "Warning"})
    cluster.edit()
    cluster.run(60)
    assert cluster.status().state == "Fetching"
    assert cluster.metrics.errors == 0


def test_a_list_leaves_no_tombstone():
    cluster = Cluster(alike(3))
    cluster.remove_node("n000")
    cluster.cache.relist(cluster.api)
    assert all(view for table in cluster.cache._tables.values() for _, view in table.values())


def test_a_write_that_is_undone_before_its_answer_arrives_is_made_again():
    cluster = Cluster(alike(1))
    cluster.run(5)
    api, (node,) = cluster.api, alike(1)
    stray = {"metadata": {"labels": {READY_LABEL_PREFIX + "gone": "true"}}}
    merge, watch = api.merge, api.watch

    def undone_at_once(*arguments):
        api.merge, api.watch = merge, lambda *_: None
        answer = merge(*arguments)
        api.watch = watch
        merge(kinds.NODE, "", node, stray)
        return answer

    merge(kinds.NODE, "", node, stray)
    api.merge = undone_at_once
    cluster.run(5)
    assert READY_LABEL_PREFIX + "gone" not in api.get(kinds.NODE, "", node)["metadata"]["labels"]
