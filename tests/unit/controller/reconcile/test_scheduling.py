"""Which changes may wait in the queue, and that a plan neither blocks the watches nor misses what they deliver."""

import threading

import pytest

from enginefleet.controller.lookups import QuotasOf
from enginefleet.controller.reconcile import reconciler
from enginefleet.controller.snapshot import ModelKey, NodeKey
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.world import alike

MODEL = ModelKey(NAMESPACE, "m")


def status(cluster, **fields):
    cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", {"status": fields}, "/status")


def report(cluster, state):
    raw = next(iter(cluster.api.all(kinds.GPU_NODE)))
    (engine,) = raw["status"]["runtimes"]["default"]["engines"]
    patch = {"status": {"runtimes": {"default": {"engines": [engine | {"state": state}]}}}}
    cluster.api.merge(kinds.GPU_NODE, "", raw["metadata"]["name"], patch, "/status")


@pytest.mark.parametrize(
    ("change", "can_wait"),
    [
        (lambda cluster: status(cluster, engines="7/9"), [True]),
        (lambda cluster: status(cluster, history={"previousRevision": "m-other"}), [False]),
        (lambda cluster: cluster.edit(replicas=2), [False]),
        (lambda cluster: [report(cluster, state) for state in ("Fetching", "Verifying", "Ready")], [False, True, True]),
    ],
    ids=["its own counts", "a decision", "an edit", "an engine that is lost and comes back"],
)
def test_only_progress_can_wait(change, can_wait):
    cluster, changes = Cluster(alike(3)).serve(placement={"everywhere": True}), []
    cluster.cache.on_change = changes.append
    change(cluster)
    assert [affected[MODEL] > 0 for affected in changes if MODEL in affected] == can_wait


def spy_on_queue(cluster):
    """Returns a dict that gets the seconds that each key may wait, as the reconciler queues it."""
    queued = {}
    cluster.reconciler._enqueue = queued.__setitem__
    return queued


def test_a_label_is_removed_at_once_and_added_with_others():
    cluster = Cluster(alike(3)).serve(placement={"everywhere": True})
    queued = spy_on_queue(cluster)
    report(cluster, "Fetching")
    cluster.reconciler.reconcile(MODEL)
    assert queued[NodeKey("n000")] == 0
    report(cluster, "Ready")
    cluster.reconciler.reconcile(MODEL)
    assert queued[NodeKey("n000")] > 0


def summary(cluster):
    return cluster.api.get(kinds.GPU_NODE, "", "n000")["status"]["summary"]["engines"]


def with_a_stale_summary():
    cluster = Cluster(alike(10)).serve(placement={"everywhere": True})
    cluster.api.merge(kinds.GPU_NODE, "", "n000", {"status": {"summary": {"engines": "0/0"}}}, "/status")
    return cluster


def test_a_summary_is_written_once_nothing_else_waits():
    cluster = with_a_stale_summary()
    cluster.settle()
    assert summary(cluster) == "1/1"


def test_a_summary_queues_behind_the_work_of_a_model_that_is_on_every_node():
    cluster = with_a_stale_summary()
    queued = spy_on_queue(cluster)
    cluster.reconciler.reconcile(NodeKey("n000"))
    assert summary(cluster) == "0/0"
    assert queued[NodeKey("n000", housekeeping=True)] > cluster.cache.index.plans[MODEL].slack_seconds


def during_the_next_plan(monkeypatch, change):
    """Makes the change on another thread, as a watch would, after the snapshot is taken."""
    plan_model = reconciler.plan_model

    def interrupted(snapshot):
        monkeypatch.setattr(reconciler, "plan_model", plan_model)
        before = repr(snapshot.fleet)
        watch = threading.Thread(target=change, daemon=True)
        watch.start()
        watch.join(30)
        seen.update(was_blocked=watch.is_alive(), snapshot_changed=repr(snapshot.fleet) != before)
        return plan_model(snapshot)

    seen = {}
    monkeypatch.setattr(reconciler, "plan_model", interrupted)
    return seen


def test_a_watch_neither_waits_for_a_plan_nor_changes_its_snapshot(monkeypatch):
    cluster = Cluster(alike(3)).serve()
    node = cluster.pods()[0]["spec"]["nodeName"]
    seen = during_the_next_plan(monkeypatch, lambda: cluster.remove_node(node))
    cluster.reconciler.reconcile(MODEL)
    assert seen == {"was_blocked": False, "snapshot_changed": False}


@pytest.mark.parametrize(("node", "is_replanned"), [("n000", True), ("no-gpus", False)])
def test_a_change_during_a_plan_is_matched_against_that_plan(monkeypatch, node, is_replanned):
    cluster = Cluster(alike(1) | {"no-gpus": []}).serve()
    cluster.restart_operator()  # so that there is no earlier plan for the change to match
    queued = spy_on_queue(cluster)
    plan_model = reconciler.plan_model

    def interrupted(snapshot):
        plan = plan_model(snapshot)
        if not plan.pending_lookups:
            cluster.cordon(node)
        return plan

    monkeypatch.setattr(reconciler, "plan_model", interrupted)
    cluster.reconciler.reconcile(MODEL)
    assert (MODEL in queued) == is_replanned


def test_a_model_is_planned_once_if_it_needs_the_same_namespace_policy_as_last_time(monkeypatch):
    cluster, plans, plan_model = Cluster(alike(1)), [], reconciler.plan_model
    cluster.agents.step = lambda: None  # until it is deployed, a release needs the quotas for its requests
    cluster.edit()
    cluster.run(10)
    monkeypatch.setattr(reconciler, "plan_model", lambda snapshot: plans.append(plan_model(snapshot)) or plans[-1])
    cluster.api.now += 5
    cluster.reconciler.reconcile(MODEL)
    (plan,) = plans
    assert QuotasOf(NAMESPACE) in plan.used_lookups
