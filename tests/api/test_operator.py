"""The real operator against an API server of its own, whose audit log says who wrote what."""

import time
from unittest.mock import Mock

import pytest

from e2e.bench.scale_agent import INPUTS
from e2e.bench.scale_fleet import Fleet, model_manifest
from e2e.bench.scale_stage import NAMESPACE, SETTINGS, open_stage
from e2e.cluster.shell import wait_until
from enginefleet.api.model import InferenceModel
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.reconciler import Reconciler
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import DISRUPTION_BUDGET, GPU_NODE, INFERENCE_MODEL, NODE, SERVICE


@pytest.fixture(scope="module")
def stage():
    with open_stage() as stage:
        yield stage


@pytest.fixture(scope="module")
def fleet(stage):
    """Two nodes that serve one model, and no operator running."""
    fleet = Fleet(stage.api, 2)
    fleet.start()
    operator = stage.start_operator("first")
    # The API server rewrites 0.5 and 1.0, which must not look like drift.
    sample = {tensor["name"]: {"shape": [1, 1], "data": [1.0]} for tensor in INPUTS}
    model = model_manifest("served")
    model["spec"] |= {"resources": {"requests": {"cpu": "0.5"}}, "validation": {"samples": [sample]}}
    stage.api.create(INFERENCE_MODEL, model)
    wait_until("the model", lambda: status_of(stage, "served").state == "Ready" and fleet.is_labelled(1))
    wait_until("rest", lambda: time.time() - stage.writes()[-1].at.timestamp() > 1)
    operator.terminate()
    operator.wait()
    return fleet


def status_of(stage, name):
    return InferenceModel.model_validate(stage.api.get(INFERENCE_MODEL, NAMESPACE, name)).status


def names(stage, kind):
    return [raw["metadata"]["name"] for raw in stage.api.get(kind)["items"]]


def test_a_restarted_operator_writes_only_what_has_drifted(stage, fleet):
    earlier = len(stage.writes())
    operator = stage.start_operator("second")
    wait_until("it to lead", lambda: "now leads" in stage.log("second"))
    fleet.send_heartbeats(1)
    # A repair proves that it has been acting, and that nothing else was worth a write.
    stage.api.merge(SERVICE, NAMESPACE, "served", {"spec": {"selector": {"enginefleet.dev/role": "edited"}}})
    wait_until("the repair", lambda: "edited" not in str(stage.api.get(SERVICE, NAMESPACE, "served")["spec"]))
    fleet.send_heartbeats(1)
    operator.terminate()
    operator.wait()
    assert [write.resource for write in stage.writes()[earlier:]] == ["services"]


@pytest.fixture
def by_hand(stage, fleet):
    """The operator's reconciler with no watch at all, so that it misses every event."""
    kube, cache = Kube(kubeconfig=str(stage.kubeconfig)), ClusterCache(SETTINGS)
    cache.relist(kube)
    reconciler = Reconciler(kube, cache, Metrics(cache), lambda: True, Mock())

    def reconcile():
        for key in cache.index.everything():
            reconciler.reconcile(key)

    return reconcile, lambda: cache.relist(kube)


def test_a_deletion_that_the_watch_missed_is_repaired_by_the_relist(stage, by_hand):
    reconcile, relist = by_hand
    stage.api.delete(DISRUPTION_BUDGET, NAMESPACE, "served")
    reconcile()
    assert "served" not in names(stage, DISRUPTION_BUDGET)
    relist()
    reconcile()
    assert "served" in names(stage, DISRUPTION_BUDGET)


def test_the_gpunode_of_a_replaced_machine_is_removed(stage, by_hand):
    reconcile, relist = by_hand
    stage.api.create(NODE, NODE.manifest({"name": "replaced", "labels": {"pool": "gpu"}}))
    owner = {"apiVersion": "v1", "kind": "Node", "name": "replaced", "uid": "the-old-machine"}
    stage.api.create(GPU_NODE, GPU_NODE.manifest({"name": "replaced", "ownerReferences": [owner]}))
    relist()
    reconcile()
    assert names(stage, GPU_NODE) == ["node-0000", "node-0001"]


def test_a_foreign_service_is_not_taken_over_and_status_says_so(stage, by_hand):
    reconcile, relist = by_hand
    theirs = SERVICE.manifest({"namespace": NAMESPACE, "name": "taken"}, spec={"ports": [{"port": 80}]})
    theirs = stage.api.create(SERVICE, theirs)
    stage.api.create(INFERENCE_MODEL, model_manifest("taken"))
    relist()
    reconcile()
    reconcile()
    stalled = status_of(stage, "taken").condition("Stalled")
    assert "a Service named taken exists and is not enginefleet's" in stalled.message
    assert stage.api.get(SERVICE, NAMESPACE, "taken") == theirs
