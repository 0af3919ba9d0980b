"""The chart's part in who may call a model, and who may read metrics."""

import pytest

from enginefleet.controller.settings import MonitoringSettings
from tests.chart.helm import RefusedError, find, render
from tests.chart.test_templates import settings_of

GATEWAY = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}


def metrics_readers(manifests):
    (rule,) = (r for r in find(manifests, "NetworkPolicy", "enginefleet-operator")["spec"]["ingress"] if "from" in r)
    assert rule["ports"] == [{"protocol": "TCP", "port": 8080}]
    assert rule["from"] == [peer.to_json() for peer in settings_of(manifests).prometheus_peers]
    return rule["from"]


@pytest.mark.parametrize("values", [{}, {"access": None, "monitoring": {"from": None}}], ids=["new", "reused"])
def test_the_defaults_are_closed_and_are_those_that_doctor_assumes_before_an_upgrade(values):
    manifests = render(values=values)
    found = settings_of(manifests)
    assert found.access.network_policies is True
    assert found.access.from_ == []
    assumed = found.replace(monitoring=MonitoringSettings()).prometheus_peers
    assert metrics_readers(manifests) == [peer.to_json() for peer in assumed]


def test_peers_reach_the_operator_as_they_were_given():
    everyone, office = {"namespaceSelector": {}}, {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1.0.0/16"]}}
    manifests = render(values={"access": {"from": [everyone, office]}, "monitoring": {"from": [GATEWAY]}})
    assert [peer.to_json() for peer in settings_of(manifests).access.from_] == [everyone, office]
    assert metrics_readers(manifests) == [GATEWAY]


def test_the_policies_can_be_turned_off():
    manifests = render("--set=access.networkPolicies=false")
    assert not settings_of(manifests).access.network_policies
    assert "NetworkPolicy" not in {manifest["kind"] for manifest in manifests}


@pytest.mark.parametrize(
    "peer",
    [
        {},
        {"namespaceSelector": {"matchLabel": {"team": "a"}}},
        {"ipBlock": {"cidr": "10.0.0.7"}},
        {"ipBlock": {"cidr": "10.0.0.0/8"}} | GATEWAY,
        {"podSelector": {"matchExpressions": [{"key": "a", "operator": "NotIn"}]}},
    ],
)
def test_a_wrong_peer_is_refused(peer):
    with pytest.raises(RefusedError, match="/access/from/0"):
        render(values={"access": {"from": [peer]}})
