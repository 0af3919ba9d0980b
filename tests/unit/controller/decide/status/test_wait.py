"""Promise 4: a wait has a name, and in time a remedy and an alert."""

import pytest

from enginefleet.api.spec.pod import Resources
from enginefleet.controller.decide.common.namespace_limits import fit_resources, pvc_size
from enginefleet.controller.views.policy import Limit, Quota
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, L4, TOO_OLD, alike


def cordoned(cluster):
    for node in ("a", "l"):
        cluster.cordon(node)
    cluster.edit(**fate("fine"))


def agents_down(cluster):
    for node in ("a", "l"):
        cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "system", f"agent-{node}"))
    cluster.edit(triton={"warmup": True})


@pytest.mark.parametrize(
    ("happen", "reason", "seconds"),
    [
        (cordoned, "WaitingForCapacity", 20),
        (lambda cluster: cluster.edit(acceleratorSelector={"products": ["L4"]}), "WaitingForCapacity", 20),
        (agents_down, "WaitingForAgent", 310),
    ],
)
def test_a_change_that_cannot_begin(happen, reason, seconds):
    cluster = Cluster({"a": [A100], "l": [L4]}).serve(replicas=2)
    happen(cluster)
    cluster.run(10)
    assert cluster.status().waiting.reason == reason
    assert cluster.reason() is None
    cluster.run(seconds - 10)
    assert cluster.reason() == reason
    assert [found for _, found in cluster.alerts()] == [reason]
    assert len(cluster.serving()) == 2


def placeholder_nodes(cluster):
    return [pod["spec"].get("nodeName") for pod in cluster.pods(role="placeholder")]


def test_placeholders_stay_off_gpus_that_are_not_selected_and_out_of_the_quota():
    cluster = Cluster(alike(2))
    cluster.set_quota(2)
    cluster.edit(replicas=9, acceleratorSelector={"products": ["H100"]})
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None, None]
    assert cluster.status().placeholders == 2
    assert "a100-sm80" in cluster.status().last_failure_info.message
    cluster.serve("sound", replicas=2)


@pytest.mark.parametrize("gpus", [[L4], [A100, TOO_OLD]])
def test_a_placeholder_leaves_a_new_node_that_turns_out_not_to_fit(gpus):
    cluster = Cluster({"without-gpus": []})
    cluster.edit(acceleratorSelector={"products": ["A100", "M60"]})
    cluster.run(30)
    cluster.add_node("new", gpus)
    cluster.api.change(kinds.POD, cluster.pods(role="placeholder")[0], {"spec": {"nodeName": "new"}})
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None]


def test_a_deleted_model_leaves_no_placeholder():
    cluster = Cluster({"without-gpus": []})
    cluster.edit()
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None]
    cluster.api.delete(kinds.INFERENCE_MODEL, "team", "m")
    cluster.run(5)
    assert cluster.api.all(kinds.DEPLOYMENT) == []


@pytest.mark.parametrize(
    ("limit", "hard", "requests", "limits"),
    [
        ({}, {"pods": "9"}, {}, None),
        ({}, {"limits.memory": "1Gi", "limits.cpu": "8"}, {}, {"memory": "1024Mi", "cpu": "1"}),
        ({"default": {"memory": "200Mi"}}, {}, {}, {"memory": "2048Mi"}),
        ({"max": {"memory": "200Mi"}}, {}, {"memory": "200Mi"}, {"memory": "200Mi"}),
        ({"min": {"cpu": "500m"}}, {}, {"cpu": "500m"}, None),
        ({"maxLimitRequestRatio": {"memory": "2"}}, {}, {"memory": "1024Mi"}, {"memory": "2048Mi"}),
        ({"maxLimitRequestRatio": {"cpu": "4"}}, {}, {"cpu": "250m"}, {"cpu": "1"}),
    ],
)
def test_the_source_pod_is_fitted_to_the_namespaces_policies(limit, hard, requests, limits):
    asked = {"cpu": "100m", "memory": "256Mi"}
    quota = Quota.parse({"metadata": {"name": "q"}, "spec": {"hard": hard}})
    found = fit_resources(Resources(requests=asked), [Limit.parse({"type": "Container"} | limit)], [quota])
    assert found == Resources(requests=asked | requests, limits=limits)


def test_a_claim_is_as_small_as_the_namespace_allows():
    least = Limit.parse({"type": "PersistentVolumeClaim", "min": {"storage": "1Gi"}})
    assert pvc_size([]) == "1Mi"
    assert pvc_size([least]) == "1024Mi"


def test_all_that_is_made_in_the_namespace_carries_the_pod_labels():
    cluster, made = Cluster(alike(1)), {}
    cluster.api.admit = lambda kind, body: made.setdefault(kind.name, []).append(body["metadata"])
    cluster.serve(podLabels={"team": "ml"})
    inside = {
        kind: [m for m in found if m.get("namespace") == "team"] for kind, found in made.items() if kind != "Event"
    }
    assert {kind for kind, found in inside.items() if found} == {
        "Pod",
        "Service",
        "Deployment",
        "PersistentVolumeClaim",
        "PodDisruptionBudget",
        "NetworkPolicy",
    }
    assert all(metadata["labels"]["team"] == "ml" for found in inside.values() for metadata in found)
