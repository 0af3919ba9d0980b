"""A list that the API server fails to give is not an empty list."""

import pytest

from enginefleet.controller.lookups import LimitsOf, PodsOn, QuotasOf
from enginefleet.controller.reconcile.resolver import LookupResolver
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import alike

LIMITS = [
    {"type": "Container", "defaultRequest": {"memory": "64Mi"}},
    {"type": "PersistentVolumeClaim", "min": {"storage": "5Gi"}},
]


@pytest.fixture
def failing(monkeypatch):
    """Holds the kinds of lookup that the API server answers with an error."""
    lookups, look_up = set(), LookupResolver._look_up

    def refuse(self, lookup):
        if type(lookup) in lookups:
            raise ApiError(500, "etcdserver: request timed out")
        return look_up(self, lookup)

    monkeypatch.setattr(LookupResolver, "_look_up", refuse)
    return lookups


def limited(nodes):
    cluster = Cluster(alike(nodes))
    policy = {"metadata": {"namespace": NAMESPACE, "name": "policy"}, "spec": {"limits": LIMITS}}
    cluster.api.put(kinds.LIMIT_RANGE, policy)
    return cluster


def requests_of(cluster):
    return [pod["spec"]["containers"][0]["resources"]["requests"] for pod in cluster.pods()]


@pytest.mark.parametrize(("lookup", "named"), [(LimitsOf, "LimitRanges"), (QuotasOf, "ResourceQuotas")])
def test_a_change_waits_for_the_namespaces_policy_while_what_serves_scales(failing, lookup, named):
    cluster = limited(3).serve()
    (first,) = cluster.serving()
    failing.add(lookup)
    cluster.edit(replicas=2, triton={"warmup": True})
    cluster.run(120)
    assert first in cluster.serving()
    assert len(cluster.serving()) == 2
    assert len(cluster.deployments()) == 1
    assert cluster.reason() == "WaitingForApiServer"
    assert named in cluster.status().waiting.message
    failing.clear()
    cluster.until(lambda: cluster.status().state == "Ready")
    assert first not in cluster.serving()
    assert requests_of(cluster) == [{"cpu": "200m"}] * 2
    assert {claim["spec"]["resources"]["requests"]["storage"] for claim in cluster.api.all(kinds.CLAIM)} == {"5120Mi"}


def test_a_new_model_gets_no_pod_while_a_lookup_fails(failing):
    cluster = limited(1)
    failing.add(LimitsOf)
    cluster.edit()
    cluster.run(120)
    assert cluster.api.list(kinds.POD, NAMESPACE) == []
    assert cluster.reason() == "WaitingForApiServer"
    failing.clear()
    cluster.until(cluster.serving)
    assert requests_of(cluster) == [{"cpu": "200m"}]


def test_no_pod_is_stopped_or_blamed_while_a_nodes_pods_are_unknown(failing):
    cluster = Cluster(alike(2)).serve(replicas=2)
    before = cluster.serving()
    failing.add(PodsOn)
    cluster.edit(**fate("fine"))
    cluster.run(120)
    assert cluster.serving() == before
    assert cluster.reason() == "WaitingForApiServer"
    failing.clear()
    cluster.until(lambda: cluster.status().state == "Ready" and not cluster.serving() & before)
