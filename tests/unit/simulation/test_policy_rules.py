"""The test cluster's enforcer reads a NetworkPolicy as Kubernetes defines it."""

import pytest
import yaml

from e2e.cluster.policy_rules import Objects, rules_for


def pod(namespace, app, host, http, phase="Running", **spec):
    containers = [{"ports": [{"name": "http", "containerPort": http}]}]
    return {
        "metadata": {"namespace": namespace, "labels": {"app": app}},
        "spec": {"nodeName": "n", "containers": containers, **spec},
        "status": {"podIP": f"10.0.0.{host}", "phase": phase},
    }


PODS = [
    pod("a", "subject", 1, 80),
    pod("a", "web", 2, 81),
    pod("b", "web", 3, 82),
    pod("b", "web", 4, 83, "Succeeded"),
    pod("b", "web", 5, 84, hostNetwork=True),
]
NAMESPACES = [{"metadata": {"name": "a"}}, {"metadata": {"name": "b", "labels": {"tier": "x"}}}]


@pytest.mark.parametrize(
    ("direction", "rules", "allowed"),
    [
        ("Ingress", "", []),
        ("Ingress", "{from: []}", ["-s 0.0.0.0/0"]),
        ("Ingress", "{from: [{podSelector: {}}]}", ["-s 10.0.0.2"]),
        (
            "Ingress",
            "{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: web}}}]}",
            ["-s 10.0.0.2", "-s 10.0.0.3"],
        ),
        (
            "Ingress",
            "{from: [{namespaceSelector: {matchExpressions: [{key: tier, operator: Exists}]}}]}",
            ["-s 10.0.0.3"],
        ),
        (
            "Ingress",
            "{from: [{namespaceSelector: {matchExpressions: [{key: tier, operator: NotIn, values: [x]}]}}]}",
            ["-s 10.0.0.2"],
        ),
        ("Ingress", "{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/9]}}]}", ["-s 10.128.0.0/9"]),
        ("Ingress", "{ports: [{port: http}, {port: absent}]}", ["-s 0.0.0.0/0 -p tcp --dport 80"]),
        ("Egress", "{ports: [{protocol: UDP, port: 53, endPort: 54}]}", ["-d 0.0.0.0/0 -p udp --dport 53:54"]),
        (
            "Egress",
            "{to: [{namespaceSelector: {matchLabels: {tier: x}}}], ports: [{port: http}]}",
            ["-d 10.0.0.3 -p tcp --dport 82"],
        ),
    ],
)
def test_what_a_policy_lets_through(direction, rules, allowed):
    spec = {"podSelector": {"matchLabels": {"app": "subject"}}, "policyTypes": [direction]}
    policy = {"metadata": {"namespace": "a"}, "spec": spec | {direction.lower(): yaml.safe_load(f"[{rules}]")}}
    lines = rules_for("n", Objects(PODS, NAMESPACES, [policy])).splitlines()
    chain = f"{direction}-10.0.0.1"
    assert [line.split()[0] for line in lines if line.startswith(":")] == [f":{chain}"]
    *admitting, last = (line.removeprefix(f"-A {chain} ") for line in lines if line.startswith(f"-A {chain}"))
    matches = [line.removesuffix(" -j RETURN") for line in admitting]
    assert [match for match in matches if not match.endswith(" 10.0.0.1")] == allowed
    assert last == "-j DROP"
