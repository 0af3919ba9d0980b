"""A model's NetworkPolicy: whom it admits, and that it is there for as long as any pod answers."""

import pytest

from enginefleet.api.names import MODEL_LABEL, ROLE_LABEL
from enginefleet.controller.settings import AccessSettings
from enginefleet.kube.client import ApiError
from enginefleet.kube.kinds import NETWORK_POLICY, POD
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import SETTINGS, alike

NAME = "kubernetes.io/metadata.name"
SHOP = {"namespaceSelector": {"matchLabels": {NAME: "shop"}}}


def policy(cluster):
    return cluster.api.get(NETWORK_POLICY, "team", "enginefleet-model-m")


def refuse_policies(cluster):
    """Returns the function that ends it."""
    admit = cluster.api.admit

    def refuse(kind, body):
        if kind == NETWORK_POLICY:
            raise ApiError(403, "exceeded quota: policies")
        admit(kind, body)

    cluster.api.admit = refuse
    return lambda: setattr(cluster.api, "admit", admit)


def test_no_pod_is_ever_without_the_policy_and_it_goes_after_the_last():
    cluster, watch = Cluster(alike(2)), None

    def check(kind, raw, deleted):
        assert policy(cluster) or not cluster.api.list(POD, "team")
        watch(kind, raw, deleted)

    watch, cluster.api.watch = cluster.api.watch, check
    cluster.serve(replicas=2)
    version = cluster.api.version
    cluster.run(600)
    assert cluster.api.version == version
    cluster.delete()
    cluster.run(1)
    assert cluster.api.list(POD, "team")
    cluster.run(60)
    assert cluster.api.all(NETWORK_POLICY) == []


def test_the_policy_of_a_model_that_was_deleted_unseen_goes_but_a_users_copy_stays():
    cluster = Cluster(alike(1)).serve()
    copy = {"namespace": "team", "name": "mine", "labels": {MODEL_LABEL: "m", ROLE_LABEL: "server"}}
    cluster.api.put(NETWORK_POLICY, {"metadata": copy, "spec": policy(cluster)["spec"]})
    cluster.run(5)
    cluster.api.watch = lambda *_: None
    cluster.delete()
    cluster.run(60)
    cluster.restart_operator()
    cluster.run(5)
    assert [found["metadata"]["name"] for found in cluster.api.all(NETWORK_POLICY)] == ["mine"]


@pytest.mark.parametrize("suspend", [False, True])
def test_an_edit_applies_at_once_and_restarts_nothing(suspend):
    cluster = Cluster(alike(1)).serve()
    pods = cluster.api.list(POD, "team")
    for peers, callers in (([SHOP], ["namespace team", "namespace shop"]), ([], ["namespace team"])):
        cluster.edit(access={"from": peers}, suspend=suspend)
        cluster.run(1)
        assert policy(cluster)["spec"]["ingress"][0]["from"] == [{"podSelector": {}}, *peers]
        assert cluster.status().access.open is False
        assert cluster.status().access.callers == callers
    assert cluster.api.list(POD, "team") == pods


def widen_a_peer(spec):
    callers, *others = spec["ingress"]
    return {"ingress": [callers | {"from": [{"podSelector": {}, "namespaceSelector": {}}]}, *others]}


@pytest.mark.parametrize(
    "change", [widen_a_peer, lambda _: {"podSelector": {"matchLabels": {"no": "pod"}}}, lambda _: {"ingress": [{}]}]
)
def test_a_policy_that_is_opened_by_hand_is_repaired(change):
    cluster = Cluster(alike(1)).serve()
    right = policy(cluster)["spec"]
    for _ in range(2):
        cluster.api.change(NETWORK_POLICY, policy(cluster), {"spec": change(right)})
        cluster.run(1)
        assert policy(cluster)["spec"] == right


def test_a_new_model_gets_no_pod_while_its_policy_is_refused():
    cluster = Cluster(alike(1))
    allow = refuse_policies(cluster)
    cluster.edit()
    cluster.run(120)
    assert cluster.api.list(POD, "team") == []
    assert cluster.status().access.callers == []
    assert "NetworkPolicy enginefleet-model-m: exceeded quota" in cluster.status().last_failure_info.message
    allow()
    cluster.until(lambda: cluster.status().state == "Ready", 120)


def test_a_model_that_serves_without_its_refused_policy_still_scales_and_says_that_it_is_open():
    cluster = Cluster(alike(2)).serve()
    refuse_policies(cluster)
    cluster.api.remove(NETWORK_POLICY, policy(cluster))
    cluster.edit(replicas=2)
    cluster.run(60)
    status = cluster.status()
    assert len(cluster.serving()) == 2
    assert status.state == "Degraded"
    assert status.access.open is True
    assert "model_failure" in dict(cluster.alerts())


def test_the_status_names_a_caller_until_its_removal_is_written():
    cluster = Cluster(alike(1)).serve(access={"from": [SHOP]})
    allow = refuse_policies(cluster)
    cluster.edit(access={"from": []})
    cluster.run(30)
    assert cluster.status().access.callers == ["namespace team", "namespace shop"]
    allow()
    cluster.run(30)
    assert cluster.status().access.callers == ["namespace team"]


def test_the_chart_admits_more_to_every_model_or_turns_the_policies_off():
    peers = [
        {"namespaceSelector": {"matchExpressions": [{"key": "tier", "operator": "In", "values": ["a", "b"]}]}},
        SHOP | {"podSelector": {"matchLabels": {"app": "web"}}},
        {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}},
    ]
    settings = SETTINGS.replace(access=AccessSettings.model_validate({"from": peers}))
    cluster = Cluster(alike(1), settings).serve()
    assert cluster.status().access.callers == [
        "namespace team",
        "namespaces with tier in (a,b)",
        "pods with app=web in namespace shop",
        "addresses 10.0.0.0/8 except 10.1.0.0/16",
    ]
    cluster.settings = SETTINGS.replace(access=AccessSettings(network_policies=False))
    cluster.restart_operator()
    cluster.run(5)
    assert policy(cluster) is None
    assert cluster.status().access.open is True
