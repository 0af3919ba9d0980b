"""Tokens and TLS: nothing leads round the routers that check them, and the status claims no more than is true."""

import pytest

from enginefleet.api.names import ROLE_LABEL
from enginefleet.controller.manifests.common import TLS_LABEL, TOKENS_LABEL
from enginefleet.controller.settings import AccessSettings
from enginefleet.kube import kinds
from tests.unit.controller.decide.traffic.test_access import SHOP, refuse_policies
from tests.unit.controller.decide.traffic.test_plan import QUICK, lose_routers, refuse_routers, with_canary
from tests.unit.controller.manifests.test_network_policy import ports_reached
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.toy.kubernetes import condition
from tests.unit.controller.world import SETTINGS, alike

TOKENS, TLS = {"tokenSecretName": "tokens"}, {"tlsSecretName": "certificate"}
GARBLED = {"problem": "malformed", "detail": "the key shop holds no token"}


def with_secrets(nodes=2, settings=SETTINGS):
    cluster = Cluster(alike(nodes), settings)
    for name in ("tokens", "certificate"):
        cluster.set_secret(name)
    return cluster


def service(cluster):
    return cluster.api.get(kinds.SERVICE, NAMESPACE, "m")


def ways_round(cluster, label=TOKENS_LABEL, namespace=NAMESPACE):
    """Where a pod of the namespace gets an answer without the check, through the Service or at a pod's own address."""
    policies, ways = cluster.api.all(kinds.NETWORK_POLICY), []
    if (found := service(cluster)) and any(label not in p["metadata"]["labels"] for p in cluster.endpoints(found)):
        ways.append("the Service")
    for pod in cluster.api.list(kinds.POD, NAMESPACE):
        labels = pod["metadata"]["labels"]
        answers = labels[ROLE_LABEL] != "source" and condition(pod, "Ready") and label not in labels
        if answers and ports_reached(policies, namespace, {}, labels) & {8000, 8001}:
            ways.append(pod["metadata"]["name"])
    return ways


def is_ready(cluster):
    return (ready := cluster.status().condition("Ready")) is not None and ready.status == "True"


def never_open(cluster):
    def check():
        assert ways_round(cluster) == []
        assert not service(cluster) or service(cluster)["spec"]["selector"][TOKENS_LABEL]

    cluster.after_each_change = check


def always_honest(cluster, *, and_answering=True):
    def check():
        access = cluster.status().access
        assert not (access.tokens and ways_round(cluster))
        assert not (access.tls and ways_round(cluster, TLS_LABEL))
        assert cluster.behind_service() or not and_answering

    cluster.after_each_change = check


def settle(cluster, **spec):
    cluster.edit(**spec)
    cluster.run(1)
    cluster.until(lambda: is_ready(cluster))
    return cluster.status()


def test_without_tls_a_gateway_is_told_that_the_grpc_port_speaks_http2():
    cluster = with_secrets(1)
    cluster.serve(access=TOKENS, **QUICK)
    assert [port.get("appProtocol") for port in service(cluster)["spec"]["ports"]] == [None, "kubernetes.io/h2c", None]


def test_a_model_is_closed_from_its_first_pod_to_its_last_through_a_canary_and_sleep():
    cluster = with_secrets(3)
    never_open(cluster)
    cluster.serve(access=TOKENS | TLS, sleepAfterSeconds=200, **QUICK)
    status, version = cluster.status(), cluster.api.version
    assert (status.access.tokens, status.access.tls, status.access.callers) == (True, True, ["namespace team"])
    assert status.url == "https://m.team.svc:8000/v2/models/m"
    assert [port.get("appProtocol") for port in service(cluster)["spec"]["ports"]] == ["https", "https", None]
    cluster.run(100)
    assert cluster.api.version == version
    with_canary(cluster, 10)
    cluster.until(lambda: cluster.status().state == "Sleeping")
    cluster.request()
    cluster.until(cluster.behind_service)
    cluster.delete()
    cluster.run(600)
    assert cluster.api.all(kinds.NETWORK_POLICY) == []


@pytest.mark.parametrize(
    ("obstacle", "reason", "words"),
    [
        ("no image", "RouterUnavailable", "pulling image"),
        ("never ready", "WaitingForRouter", "nobody can call"),
        (kinds.POD, "RouterUnavailable", "trusted-images"),
        (kinds.DEPLOYMENT, "RouterUnavailable", "trusted-images"),
    ],
    ids=str,
)
def test_where_routers_cannot_start_the_model_stays_closed_and_says_so(obstacle, reason, words):
    cluster = with_secrets()
    admit, cluster.kubernetes.router_fate = refuse_routers(cluster, obstacle), isinstance(obstacle, str) and obstacle
    never_open(cluster)
    cluster.edit(access=TOKENS)
    cluster.run(300)
    assert cluster.serving()
    assert not is_ready(cluster)
    assert cluster.reason() == reason
    assert words in cluster.status().last_failure_info.message
    assert reason in dict(cluster.alerts()).values()
    cluster.api.admit, cluster.kubernetes.router_fate = admit, None
    assert cluster.serve().behind_service()
    assert cluster.alerts() == set()


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_model_that_loses_its_routers_is_neither_opened_nor_woken(sleeps):
    cluster = with_secrets().serve(access=TOKENS, sleepAfterSeconds=100 if sleeps else None)
    cluster.run(200)
    never_open(cluster)
    lose_routers(cluster)
    cluster.run(120)
    assert (cluster.status().state, cluster.reason(), is_ready(cluster)) == ("Failed", "RouterUnavailable", False)
    assert bool(cluster.pods()) != sleeps


@pytest.mark.parametrize(
    "before",
    [{}, {"router": {"enabled": False}}, {"router": {"replicas": 1}}, {"access": TLS}],
    ids=["routers", "no router", "one router", "TLS"],
)
@pytest.mark.parametrize("suspend", [False, True])
def test_turning_tokens_on_and_off_loses_no_request_and_restarts_no_triton_pod(before, suspend):
    cluster = with_secrets().serve(**before)
    pods = cluster.serving()
    always_honest(cluster)
    assert settle(cluster, access=TOKENS, router={"enabled": None}, suspend=suspend).access.tokens
    assert ways_round(cluster) == []
    assert cluster.status().history.closing_since is None
    assert not settle(cluster, **before | {"access": {"tokenSecretName": None}}).access.tokens
    assert not any(TOKENS_LABEL in pod["metadata"]["labels"] for pod in cluster.endpoints(service(cluster)))
    assert len(cluster.api.all(kinds.NETWORK_POLICY)) == 1 + ("access" in before)
    assert cluster.serving() == pods


def test_tokens_are_turned_on_under_a_quota_with_no_room_for_another_router():
    cluster = with_secrets().serve()
    hard = {"pods": str(len(cluster.api.list(kinds.POD, NAMESPACE)))}
    cluster.api.put(kinds.QUOTA, {"metadata": {"namespace": NAMESPACE, "name": "pods"}, "spec": {"hard": hard}})
    always_honest(cluster)
    assert settle(cluster, access=TOKENS).access.tokens


@pytest.mark.parametrize(
    ("access", "state", "reason", "label"),
    [
        ({"tokenSecretName": "other"}, None, "TokenSecretMissing", TOKENS_LABEL),
        ({"tokenSecretName": "other"}, GARBLED, "TokenSecretMalformed", TOKENS_LABEL),
        ({"tlsSecretName": "other"}, None, "TlsSecretMissing", TLS_LABEL),
        ({"tlsSecretName": "other"}, GARBLED, "TlsSecretMalformed", TLS_LABEL),
    ],
)
@pytest.mark.parametrize("was_serving", [False, True])
def test_a_bad_secret_closes_the_model_by_name_until_it_is_fixed(access, state, reason, label, was_serving):
    cluster = with_secrets().serve() if was_serving else with_secrets()
    if state:
        cluster.set_secret("other", usable=False, **state)
    cluster.edit(access=access)
    cluster.until(cluster.reason, 10 if was_serving else 120)
    cluster.run(60)
    failure = cluster.status().last_failure_info
    assert (cluster.status().state, failure.reason, is_ready(cluster)) == ("Failed", reason, False)
    assert "the Secret other" in failure.message
    assert failure.evidence[0].startswith("m-router-")
    assert cluster.alerts() == {("model_failure", reason)}
    assert ways_round(cluster, label) == []
    cluster.set_secret("other")
    cluster.until(lambda: is_ready(cluster), 30)
    assert cluster.reason() is None


def test_a_model_is_closed_within_a_minute_though_no_new_router_starts_and_the_operator_restarts():
    cluster = with_secrets().serve()
    refuse_routers(cluster, kinds.POD)
    always_honest(cluster, and_answering=False)
    cluster.edit(access=TOKENS)
    cluster.run(40)
    assert cluster.behind_service()
    assert not is_ready(cluster)
    assert "not demanded yet" in cluster.status().waiting.message
    cluster.restart_operator()
    cluster.run(21)
    assert cluster.behind_service() == []
    assert cluster.pods(role="router") == []


def test_a_change_to_a_missing_secret_keeps_the_earlier_tokens_in_force():
    cluster = with_secrets().serve(access=TOKENS)
    always_honest(cluster)
    cluster.edit(access={"tokenSecretName": "other"})
    cluster.run(300)
    status = cluster.status()
    assert (status.state, cluster.reason(), status.access.tokens) == ("Degraded", "TokenSecretMissing", True)
    assert not is_ready(cluster)
    cluster.set_secret("other")
    cluster.until(lambda: is_ready(cluster), 120)


@pytest.mark.parametrize(("usable", "state"), [(True, "Degraded"), (False, "Failed")])
def test_a_secret_that_goes_bad_under_running_routers_is_noticed(usable, state):
    cluster = with_secrets().serve(access=TOKENS)
    cluster.set_secret("tokens", usable=usable, **GARBLED)
    cluster.run(61)
    assert (cluster.status().state, cluster.reason(), is_ready(cluster)) == (state, "TokenSecretMalformed", usable)
    assert "the key shop" in cluster.status().last_failure_info.message
    cluster.set_secret("tokens")
    cluster.run(11)
    assert cluster.status().state == "Ready"


def test_tokens_are_not_claimed_while_the_policy_still_admits_callers_to_triton():
    cluster = with_secrets().serve()
    allow = refuse_policies(cluster)
    always_honest(cluster)
    cluster.edit(access=TOKENS)
    cluster.run(120)
    assert not cluster.status().access.tokens
    assert not is_ready(cluster)
    allow()
    cluster.until(lambda: cluster.status().access.tokens, 60)


def test_where_the_chart_turns_policies_off_only_the_triton_pods_get_one():
    cluster = with_secrets(settings=SETTINGS.replace(access=AccessSettings(network_policies=False)))
    never_open(cluster)
    access = cluster.serve(access=TOKENS).status().access
    assert (access.tokens, access.open) == (True, False)
    router = cluster.pods(role="router")[0]["metadata"]["labels"]
    assert ports_reached(cluster.api.all(kinds.NETWORK_POLICY), "stranger", {}, router) >= {8000, 8001}
    always_honest(cluster)
    assert settle(cluster, access=None).access.open
    assert cluster.api.all(kinds.NETWORK_POLICY) == []


def test_a_load_balancer_offers_no_metrics_and_is_open_only_to_those_with_a_token():
    cluster = with_secrets()
    never_open(cluster)
    access = cluster.serve(access=TOKENS, service={"type": "LoadBalancer"}).status().access
    assert (access.open, access.tokens) == (False, True)
    assert [port["port"] for port in service(cluster)["spec"]["ports"]] == [8000, 8001]


def test_a_service_that_is_pointed_at_the_triton_pods_by_hand_is_put_back():
    cluster = with_secrets().serve(access=TOKENS)
    selector = {ROLE_LABEL: "server", TOKENS_LABEL: None}
    cluster.api.change(kinds.SERVICE, service(cluster), {"spec": {"selector": selector}})
    cluster.run(1)
    assert ways_round(cluster) == []


@pytest.mark.parametrize(
    ("pods", "rule", "warns"),
    [
        ({}, {"from": [{"podSelector": {}}]}, True),
        ({}, {"ports": [{"port": "grpc"}]}, True),
        ({}, {"ports": [{"port": 7000, "endPort": 9000}]}, True),
        ({}, {"ports": [{"port": 8002}, {"port": 8000, "protocol": "UDP"}]}, False),
        ({}, {"from": [{"podSelector": {"matchLabels": {ROLE_LABEL: "router"}}}]}, False),
        ({"matchExpressions": [{"key": ROLE_LABEL, "operator": "NotIn", "values": ["server"]}]}, {}, False),
    ],
)
def test_a_users_policy_that_leads_round_the_routers_is_named(pods, rule, warns):
    cluster = with_secrets().serve(access=TOKENS)
    spec = {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [rule]}
    cluster.api.put(kinds.NETWORK_POLICY, {"metadata": {"namespace": NAMESPACE, "name": "mine"}, "spec": spec})
    cluster.run(125)
    assert ["NetworkPolicy mine" in notice.message for notice in cluster.status().warnings or []] == [True] * warns


@pytest.mark.parametrize("wider", [{"access": TOKENS | {"from": [SHOP]}}, {"service": {"type": "LoadBalancer"}}])
def test_callers_that_are_admitted_together_with_the_tokens_never_get_in_without_one(wider):
    cluster = with_secrets().serve()

    def check():
        assert service(cluster)["spec"]["type"] == "ClusterIP" or TOKENS_LABEL in service(cluster)["spec"]["selector"]
        assert [way for way in ways_round(cluster, namespace="shop") if way != "the Service"] == []

    cluster.after_each_change = check
    settle(cluster, **{"access": TOKENS} | wider)
    router = cluster.pods(role="router")[0]["metadata"]["labels"]
    assert ports_reached(cluster.api.all(kinds.NETWORK_POLICY), "shop", {}, router) >= {8000, 8001}


@pytest.mark.parametrize("before", [{}, {"router": {"enabled": False}}, {"access": TLS}])
def test_callers_still_reach_the_earlier_pods_while_their_nodes_learn_of_the_new_routers(before):
    cluster = with_secrets().serve(**before)
    earlier = cluster.endpoints(service(cluster))[0]["metadata"]["labels"]
    cluster.edit(access=TOKENS, router=None)
    cluster.until(lambda: TOKENS_LABEL in service(cluster)["spec"]["selector"])
    cluster.run(3)
    assert 8000 in ports_reached(cluster.api.all(kinds.NETWORK_POLICY), NAMESPACE, {}, earlier)
    cluster.until(lambda: is_ready(cluster))
    assert 8000 not in ports_reached(cluster.api.all(kinds.NETWORK_POLICY), NAMESPACE, {}, earlier)
