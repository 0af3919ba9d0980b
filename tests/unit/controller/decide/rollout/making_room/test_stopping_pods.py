"""A pod that lacks a GPU waits for one that is coming free, and no pod that serves is stopped for it."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, alike

WAIT = "WaitingForStoppingPod"


def beside_another_model(replicas=1, namespace="elsewhere", **spec):
    """Returns a cluster whose GPUs are all taken, one of them by the model `hidden`."""
    cluster = Cluster(alike(replicas + 1)).serve("hidden", namespace).serve(replicas=replicas, **spec)
    cluster.api.drain_seconds = 28
    return cluster, cluster.pods("hidden")[0]


def watch(cluster, seconds, name="m"):
    """Runs the cluster, and returns each wait and failure that the status has shown."""
    seen = set()
    for _ in range(seconds):
        cluster.run(1)
        status = cluster.status(name)
        seen |= {found.reason for found in (status.waiting, status.last_failure_info) if found}
    return seen - {"Fetching", "Building", "RollingOut"}


def is_done(cluster):
    return cluster.status().state == "Ready" and not cluster.status().history.roll


def rival_that_stops_in(cluster, seconds):
    pod = cluster.api.list(kinds.POD, "rival")[0]
    cluster.api.change(kinds.POD, pod, {"metadata": {"deletionTimestamp": cluster.api.stamp(seconds)}})


def test_the_wait_names_the_gpu_and_nothing_of_another_namespace():
    cluster, other = beside_another_model()
    cluster.delete("hidden", "elsewhere")
    cluster.run(1)
    cluster.edit(**fate("fine"))
    assert watch(cluster, 20) == {WAIT}
    status = cluster.status()
    place = f"a GPU ({A100.gpu_class}) on {other['spec']['nodeName']}"
    assert status.waiting.message == f"{place} is coming free: another namespace's pod is stopping"
    assert status.state == "RollingOut"
    assert status.condition("Stalled") is None
    assert cluster.alerts() == set()
    assert not any(word in status.model_dump_json() for word in ("hidden", "elsewhere"))
    assert watch(cluster, 20) == {WAIT}
    cluster.until(lambda: is_done(cluster))
    assert cluster.fewest_serving["m"] == 1


def test_a_pod_of_the_same_namespace_is_named():
    cluster, other = beside_another_model(namespace="team")
    cluster.edit("hidden", replicas=0)
    cluster.edit(**fate("fine"))
    cluster.run(10)
    assert cluster.status().waiting.message.endswith(f"the pod {other['metadata']['name']} is stopping")


@pytest.mark.parametrize(
    "spec",
    [
        {"rollout": {"allowDowntime": True}},
        {"replicas": 2},
        pytest.param({"replicas": 3, "priorityClassName": "high"}, marks=pytest.mark.long),
    ],
)
def test_no_pod_stops_for_a_gpu_that_is_coming_free(spec):
    cluster, _ = beside_another_model(**spec)
    cluster.delete("hidden", "elsewhere")
    cluster.run(1)
    cluster.edit(**fate("fine"))
    cluster.run(1)
    cluster.until(lambda: is_done(cluster))
    assert cluster.fewest_serving["m"] == spec.get("replicas", 1)


@pytest.mark.long
def test_no_pod_stops_for_a_gpu_coming_free_on_a_node_that_has_no_engine_yet():
    cluster = Cluster(alike(12)).serve("first", "elsewhere", replicas=9).serve("hidden", "elsewhere")
    cluster.serve(replicas=2, placement={"spareNodes": 0})
    assert cluster.pods("hidden")[0]["spec"]["nodeName"] not in cluster.holding()
    cluster.api.drain_seconds = 28
    cluster.delete("hidden", "elsewhere")
    cluster.run(1)
    cluster.edit(**fate("fine"))
    cluster.run(1)
    cluster.until(lambda: is_done(cluster))
    assert cluster.fewest_serving["m"] == 2


def test_no_pod_stops_for_quota_that_is_coming_free():
    cluster, other = beside_another_model(namespace="team", rollout={"allowDowntime": True})
    cluster.set_quota(2)
    cluster.delete("hidden")
    cluster.run(1)
    cluster.edit(**fate("fine"))
    assert watch(cluster, 20) == {WAIT}
    assert other["metadata"]["name"] in cluster.status().waiting.message
    cluster.until(lambda: is_done(cluster))
    assert cluster.fewest_serving["m"] == 1


@pytest.mark.parametrize(("replicas", "seen"), [(1, {WAIT}), (2, {"Unschedulable"})])
def test_a_new_model_waits_too_unless_it_needs_more_than_is_coming(replicas, seen):
    cluster = Cluster(alike(1)).serve("hidden", "elsewhere")
    cluster.api.drain_seconds = 60
    cluster.delete("hidden", "elsewhere")
    cluster.run(1)
    cluster.edit(replicas=replicas)
    assert watch(cluster, 50) - {"WaitingForSource"} == seen


@pytest.mark.long
@pytest.mark.parametrize(("seconds", "reason"), [(200, WAIT), (3600, "WaitingForDowntime")])
def test_any_teams_pod_is_waited_for_unless_it_may_take_very_long(seconds, reason):
    cluster = Cluster(alike(2)).serve()
    cluster.add_rival()
    cluster.run(5)
    rival_that_stops_in(cluster, seconds)
    cluster.edit(**fate("fine"))
    cluster.run(190)
    assert cluster.reason() == reason
    assert cluster.alerts() == {("model_rollout_blocked", reason)}


def test_a_pod_that_is_stuck_terminating_is_given_up_on(monkeypatch):
    cluster, other = beside_another_model(replicas=2)
    remove = cluster.api.remove
    is_stuck = lambda raw: raw["metadata"]["uid"] == other["metadata"]["uid"]  # noqa: E731
    monkeypatch.setattr(cluster.api, "remove", lambda kind, raw: is_stuck(raw) or remove(kind, raw))
    cluster.delete("hidden", "elsewhere")
    cluster.run(1)
    cluster.edit(**fate("fine"))
    assert watch(cluster, 50) == {WAIT}
    cluster.until(lambda: is_done(cluster), 300)
    assert cluster.fewest_serving["m"] == 1


@pytest.mark.long
def test_a_gpu_that_is_promised_to_another_models_successor_is_not_waited_for():
    cluster, _ = beside_another_model()
    cluster.edit("hidden", "elsewhere", rollout={"allowDowntime": True}, **fate("fine"))
    cluster.until(lambda: not cluster.serving("hidden"))
    cluster.edit(**fate("fine"))
    assert watch(cluster, 40) == {"WaitingForDowntime"}


@pytest.mark.long
def test_a_queue_of_other_teams_jobs_does_not_starve_a_rollout():
    cluster = Cluster(alike(3)).serve(replicas=2)
    for _ in range(30):
        cluster.add_rival()
    cluster.run(5)
    cluster.edit(**fate("fine"))
    for _ in range(25):
        rival_that_stops_in(cluster, 15)
        cluster.run(15)
    assert is_done(cluster)
