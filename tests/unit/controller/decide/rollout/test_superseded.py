"""Only the weights that the spec names, or the last good ones, gain pods and requests."""

import pytest

from enginefleet.api.names import RELEASE_LABEL
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.toy.kubernetes import START_SECONDS, is_ready
from tests.unit.controller.toy.origin import digest_of
from tests.unit.controller.world import alike

A, B, C = (f"https://models.test/{name}.onnx" for name in "abc")
ROUTER = {"enabled": True, "replicas": 1}
QUICK = {"progressDeadlineSeconds": 60, "minReadySeconds": 5}


def with_origin(cluster):
    for uri, content in ((A, "a"), (B, "b"), (C, "c")):
        cluster.origin.put(uri, content)
    return cluster


def weights(cluster):
    """Returns the weights that a request could get now."""
    return {content for content in "abc" if digest_of(content) in map(cluster.weights_of, cluster.behind_service())}


def record_weights(cluster):
    """Collects all weights that a request could get from now on."""
    seen = set()
    cluster.after_each_change = lambda: seen.update(weights(cluster))
    return seen


@pytest.fixture
def canary(monkeypatch):
    cluster = with_origin(Cluster(alike(4)))
    cluster.serve(storageUri=A, replicas=3, router=ROUTER, rollout=QUICK)
    cluster.edit(storageUri=B, canaryTrafficPercent=10)
    cluster.run(60)
    assert cluster.status().state == "Canary"
    assert weights(cluster) == {"a", "b"}
    return cluster


@pytest.mark.parametrize("is_gone", [False, True])
def test_reverting_a_canary_does_not_promote_it(canary, is_gone):
    good = {pod for pod in canary.serving() if canary.status().history.last_good.id in pod}
    if is_gone:
        canary.origin.remove(A)
    seen = record_weights(canary)
    canary.edit(storageUri=A, canaryTrafficPercent=None)
    canary.run(300)
    assert seen == {"a"}
    assert canary.serving() == good
    assert canary.status().canary is None


@pytest.mark.parametrize(
    "edit",
    [
        {"storageUri": C},
        {"storageUri": C, "canaryTrafficPercent": 90},
        {"storageUri": "https://models.test/missing.onnx", "canaryTrafficPercent": 100},
        {"runtime": "unknown", "canaryTrafficPercent": None},
        {"validation": {"maxRelativeError": 1e-9}, "canaryTrafficPercent": None},
    ],
)
def test_a_canary_leaves_traffic_as_soon_as_the_spec_names_another_release(canary, edit):
    canary.origin.remove("https://models.test/missing.onnx")
    seen = record_weights(canary)
    canary.edit(**edit)
    canary.run(300)
    assert seen - {"c"} == {"a"}
    assert canary.fewest_serving["m"] == 3
    assert ("c" in seen) == (edit.get("storageUri") == C)


def half_rolled_out(nodes, **edit):
    cluster = with_origin(Cluster(alike(nodes))).serve(storageUri=A, replicas=4, rollout=QUICK)
    cluster.edit(**edit)
    cluster.until(lambda: (roll := cluster.status().history.roll) and roll.proven == 2)
    new = cluster.status().history.deployed.id
    return cluster, lambda: {
        pod["metadata"]["name"]
        for pod in cluster.pods()
        if pod["metadata"]["labels"][RELEASE_LABEL] == new and pod["spec"].get("nodeName")
    }


@pytest.mark.parametrize("nodes", [4, 6])
def test_a_rollout_of_weights_that_the_spec_no_longer_names_is_rolled_back(nodes):
    cluster, new_pods = half_rolled_out(nodes, storageUri=B)
    cluster.origin.remove(C)
    had, seen = new_pods(), set()
    cluster.after_each_change = lambda: seen.update(new_pods())
    cluster.edit(storageUri=C)
    cluster.run(300)
    assert seen <= had
    assert weights(cluster) == {"a"}
    assert len(cluster.serving()) == 4
    assert cluster.fewest_serving["m"] >= 3


@pytest.mark.parametrize("edit", [{"validation": {"maxRelativeError": 1e-9}}, {"suspend": True}])
def test_a_rollout_of_the_same_weights_stops_where_it_is_and_can_go_on(edit):
    cluster, new_pods = half_rolled_out(6, **fate("fine"))
    had = new_pods()
    cluster.edit(**edit)
    cluster.run(900)
    assert new_pods() == had
    assert len(cluster.serving()) == 4
    assert cluster.fewest_serving["m"] == 4
    assert cluster.reason() == (None if "suspend" in edit else "AccuracyLoss")
    cluster.edit(replicas=6)
    cluster.run(30)
    assert new_pods() == had
    assert len(cluster.serving()) == 6
    cluster.serve(validation=None, suspend=False, replicas=4)
    assert len(new_pods()) == 4


def test_first_weights_that_never_served_get_no_pod_once_the_spec_names_others():
    cluster = with_origin(Cluster(alike(1)))
    rival = cluster.add_rival()
    cluster.edit(storageUri=A)
    cluster.until(lambda: cluster.pods())
    cluster.origin.remove(B)
    seen = record_weights(cluster)
    cluster.edit(storageUri=B)
    cluster.run(10)
    cluster.api.remove(kinds.POD, rival)
    cluster.run(100)
    assert seen == set()


@pytest.mark.parametrize("router", [None, ROUTER])
@pytest.mark.parametrize("is_orphaned", [False, True])
def test_the_pods_of_a_deleted_model_never_answer_for_the_next_of_its_name(monkeypatch, router, is_orphaned):
    cluster = with_origin(Cluster(alike(4))).serve(storageUri=A, replicas=2, router=router)
    cluster.api.drain_seconds = 50
    cluster.delete(orphan=is_orphaned)
    cluster.edit(storageUri=B, replicas=2, router=router)
    seen = record_weights(cluster)
    cluster.run(30)
    assert seen == {"b"}
    assert cluster.status().available_replicas == 2
    # They still answer on the connections that they have.
    assert "deleted model" in cluster.status().waiting.message
    cluster.until(lambda: cluster.status().state == "Ready", 30)
    assert seen == {"b"}
    assert cluster.kubernetes.gpus_used(NAMESPACE) == 2


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        ({}, {"router": ROUTER, "sleepAfterSeconds": 30}),
        ({"router": ROUTER}, {"sleepAfterSeconds": 30}),
        ({"router": ROUTER}, {"router": None}),
        ({"router": ROUTER}, {"router": {"replicas": 3}, "rollout": {"drainSeconds": 99}}),
        ({}, {"placement": {"spareNodes": 0}}),
    ],
)
def test_suspend_holds_back_the_router_sleep_and_placement(monkeypatch, before, edit):
    cluster = Cluster(alike(4)).serve(**before)

    def state():
        pods = [pod["metadata"]["name"] for role in ("server", "router") for pod in cluster.pods(role=role)]
        return pods, cluster.service_leads_to(), cluster.holding()

    held = state()
    cluster.edit(suspend=True, **edit)
    cluster.restart_operator()
    cluster.run(200)
    assert state() == held
    cluster.edit(suspend=False)
    cluster.run(200)
    assert state() != held


def test_a_suspended_model_sleeps_and_wakes_as_it_did_before(monkeypatch):
    cluster = Cluster(alike(2)).serve(router=ROUTER, sleepAfterSeconds=100)
    cluster.edit(suspend=True, router=None, sleepAfterSeconds=None)
    cluster.run(200)
    assert cluster.serving() == set()
    cluster.request()
    cluster.run(10)
    assert len(cluster.serving()) == 1


@pytest.mark.parametrize("seconds", range(1, 4))
def test_a_pod_that_is_still_starting_at_a_revert_gets_no_request_and_its_gpu_goes_back(seconds):
    cluster = with_origin(Cluster(alike(2))).serve(storageUri=A, replicas=2, rollout=QUICK)
    cluster.add_rival()
    cluster.edit(storageUri=B)
    cluster.until(lambda: any(pod["spec"].get("nodeName") and not is_ready(pod) for pod in cluster.pods()))
    cluster.run(START_SECONDS - seconds)
    seen = record_weights(cluster)
    cluster.edit(storageUri=A)
    cluster.run(100)
    assert seen == {"a"}
    assert len(cluster.serving()) == 2


@pytest.mark.parametrize("mistake", [{"runtime": "unknown"}, {"storageUri": B}])
def test_a_mistake_that_is_undone_costs_a_model_without_pods_no_build(mistake):
    cluster = with_origin(Cluster(alike(1)))
    cluster.origin.remove(B)
    for edit in ({"replicas": 0}, mistake, {"runtime": "default"}):
        cluster.edit(**{"storageUri": A} | edit)
        cluster.run(30)
    assert cluster.status().state == "Ready"
    assert cluster.agents.compiled == ["n000"]
