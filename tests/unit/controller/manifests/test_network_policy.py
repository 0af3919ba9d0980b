"""Who reaches which port of a model's pods, as the test cluster's enforcer reads the operator's policy."""

import re
from ipaddress import ip_address, ip_network

import pytest

from e2e.cluster.policy_rules import Objects, rules_for
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, ROLE_LABEL
from enginefleet.api.protocols import OPENAI, TRITON
from enginefleet.controller.manifests.common import check_labels
from enginefleet.controller.manifests.network_policy import network_policy, router_policy
from tests.unit.controller.world import SETTINGS

PORTS = {8000, 8001, 8002, 8003, 8404, 8405, 8443}
CLIENT = {8000, 8001, 8002}
PROMETHEUS = {"app.kubernetes.io/name": "prometheus"}
SHOP = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "shop"}}}


def ours(role):
    return {MODEL_LABEL: "m", ROLE_LABEL: role}


def ports_reached(policies, namespace, labels, target):
    """The ports on which a pod with `labels` in `namespace` reaches the model's pod with the labels `target`."""

    def pod(where, own_labels, address):
        metadata = {"namespace": where, "labels": own_labels}
        return {"metadata": metadata, "spec": {"nodeName": "n"}, "status": {"podIP": address}}

    namespaces = [{"metadata": {"name": n, "labels": {"kubernetes.io/metadata.name": n}}} for n in (namespace, "team")]
    pods = [pod("team", target, "10.0.0.1"), pod(namespace, labels, "10.0.0.2")]
    rules = rules_for("n", Objects(pods, namespaces, policies))
    allowed = re.findall(r"-A Ingress-10\.0\.0\.1 -s (\S+)(?: -p tcp --dport (\d+):\d+)? -j RETURN", rules)
    ports = [port for source, port in allowed if ip_address("10.0.0.2") in ip_network(source)]
    return PORTS if "" in ports or "-A Ingress-10.0.0.1 -j DROP" not in rules else PORTS & set(map(int, ports))


def reachable(namespace, labels, role="router", *, protocol=TRITON, **spec):
    raw = {"metadata": {"namespace": "team", "name": "m"}, "spec": {"storageUri": "https://a.test/m.onnx", **spec}}
    model = InferenceModel.model_validate(raw)
    policies = [network_policy(model, {}, SETTINGS, [protocol], admits_callers=not model.spec.access.is_guarded)]
    policies += [router_policy(model, {}, SETTINGS)] * model.spec.access.is_guarded
    return ports_reached([policy.body for policy in policies], namespace, labels, ours(role) | check_labels(model))


@pytest.mark.parametrize("role", ["router", "server", "source"])
@pytest.mark.parametrize("labels", [{}, PROMETHEUS, ours("router"), ours("operator"), ours("agent")])
@pytest.mark.parametrize("access", [{}, {"from": []}, {"from": [{"podSelector": {}}]}])
def test_no_label_lets_a_stranger_in(role, labels, access):
    assert reachable("stranger", labels, role, access=access) == set()


@pytest.mark.parametrize(
    ("namespace", "labels", "spec", "ports"),
    [
        ("team", {}, {}, CLIENT),
        ("team", ours("router"), {}, PORTS),
        ("monitoring", PROMETHEUS, {}, {8002, 8404}),
        ("monitoring", PROMETHEUS, {"protocol": OPENAI}, {8000, 8002, 8404}),
        ("system", {ROLE_LABEL: "operator"}, {}, {8002, 8404, 8443}),
        ("system", {ROLE_LABEL: "agent"}, {}, {8002, 8404, 8443}),
        ("shop", {}, {"access": {"from": [SHOP]}}, CLIENT),
        ("stranger", {}, {"access": {"from": [SHOP]}}, set()),
        ("stranger", {}, {"service": {"type": "NodePort"}}, CLIENT),
        ("stranger", {}, {"service": {"type": "LoadBalancer"}}, CLIENT),
    ],
)
def test_each_caller_reaches_its_own_ports(namespace, labels, spec, ports):
    assert reachable(namespace, labels, **spec) == ports


@pytest.mark.parametrize(
    ("namespace", "labels", "spec", "of_routers", "of_triton"),
    [
        ("team", {}, {}, CLIENT, {8002}),
        ("team", ours("router"), {}, PORTS, PORTS),
        ("shop", {}, {}, CLIENT, {8002}),
        ("monitoring", PROMETHEUS, {"protocol": OPENAI}, {8002, 8404}, {8002, 8404}),
        ("stranger", ours("router"), {}, set(), set()),
        ("stranger", {}, {"service": {"type": "LoadBalancer"}}, {8000, 8001}, set()),
    ],
)
def test_with_tokens_only_the_routers_reach_tritons_client_ports(namespace, labels, spec, of_routers, of_triton):
    access = {"from": [SHOP], "tokenSecretName": "tokens"}
    assert reachable(namespace, labels, "router", access=access, **spec) == of_routers
    assert reachable(namespace, labels, "server", access=access, **spec) == of_triton
