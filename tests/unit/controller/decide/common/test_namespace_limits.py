"""What the operator makes in a namespace obeys its LimitRanges, quotas and label policies."""

import pytest

from enginefleet.api.spec.pod import Resources
from enginefleet.controller.decide.common.namespace_limits import fit_resources, pvc_size
from enginefleet.controller.views.policy import Limit, Quota
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import alike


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


def test_a_pvc_is_as_small_as_the_namespace_allows():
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
