"""Rollouts where Kueue, or another controller, holds pods behind a scheduling gate."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.toy.kueue import LABELS, Kueue
from tests.unit.controller.world import alike


def queued(replicas, nodes=None, **spec):
    cluster = Cluster(alike(nodes or replicas + 1))
    kueue = Kueue(cluster, gpus=replicas)
    return cluster.serve(replicas=replicas, podLabels=LABELS, **spec), kueue


def is_rolled_out(cluster, before):
    return cluster.status().state == "Ready" and not cluster.serving() & before


@pytest.mark.parametrize("nodes", [3, 4])
def test_old_pods_stop_one_at_a_time_in_a_queue_that_they_fill(nodes):
    cluster, _ = queued(3, nodes)
    before = cluster.serving()
    cluster.edit(**fate("fine"))
    cluster.until(lambda: is_rolled_out(cluster, before))
    assert cluster.fewest_serving["m"] == 2
    assert len(cluster.serving()) == 3


def test_the_only_pod_stops_only_with_allow_downtime():
    cluster, _ = queued(1)
    before = cluster.serving()
    cluster.edit(**fate("fine"))
    cluster.run(100)
    assert cluster.reason() == "WaitingForDowntime"
    assert cluster.serving() == before
    cluster.edit(rollout={"allowDowntime": True})
    cluster.until(lambda: is_rolled_out(cluster, before))


@pytest.mark.parametrize(
    "happen",
    [
        pytest.param(lambda cluster, _: cluster.add_rival(labels=LABELS), id="another job waits"),
        pytest.param(lambda _, kueue: setattr(kueue, "is_active", False), id="the queue is on hold"),
        pytest.param(lambda _, kueue: setattr(kueue, "gpus", 1), id="the queue is over its quota"),
        pytest.param(lambda cluster, _: cluster.api.objects[kinds.LOCAL_QUEUE].clear(), id="no such queue"),
    ],
)
def test_no_pod_stops_if_its_successor_might_not_get_the_quota_and_the_gate_is_named(happen):
    cluster, kueue = queued(2, 4)
    before = cluster.serving()
    happen(cluster, kueue)
    cluster.edit(**fate("fine"))
    cluster.run(1000)
    assert cluster.serving() == before
    assert cluster.alerts() == {("model_rollout_blocked", "SchedulingGated")}
    assert "gate kueue.x-k8s.io/admission, in the LocalQueue team-queue" in cluster.status().last_failure_info.message
    kueue.gpus, kueue.is_active = 4, True
    cluster.edit(annotations={"wake": "the toy"})
    cluster.until(lambda: is_rolled_out(cluster, before))
    assert cluster.fewest_serving["m"] == 2
    assert cluster.alerts() == set()


def test_a_new_model_names_the_gate_that_holds_its_first_pod():
    cluster = Cluster(alike(1))
    Kueue(cluster, gpus=0)
    cluster.edit(podLabels=LABELS)
    cluster.run(200)
    assert cluster.status().state == "Pending"
    assert cluster.reason() == "SchedulingGated"
