"""The router's place behind the Service, canaries and sleep."""

from collections import Counter

import pytest

from enginefleet.api.interface import BatchingStatus, Interface
from enginefleet.api.names import GPU_CLASS_LABEL, RELEASE_LABEL, RETRY_ANNOTATION
from enginefleet.controller.decide.rollout.canary import is_clearly_worse
from enginefleet.controller.decide.traffic.routes import requests_at_once
from enginefleet.controller.views.router import ReleaseCounters
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.toy.routers import routes_of
from tests.unit.controller.world import A100, L4, World, alike

ROUTER = {"router": {"replicas": 1, "wakeTimeoutSeconds": 20}}
QUICK = {"rollout": {"progressDeadlineSeconds": 60, "minReadySeconds": 5}}


@pytest.fixture
def routed():
    return lambda nodes, **spec: Cluster(nodes).serve(**ROUTER | QUICK | spec)


def reaches(cluster, state):
    cluster.run(1)
    cluster.until(lambda: cluster.status().state == state, 120)
    return cluster.status()


def with_canary(cluster, percent, number=0):
    cluster.edit(canaryTrafficPercent=percent, **fate("fine", number))
    return reaches(cluster, "Canary").history.deployed.id


def ages_connections(cluster):
    return {"max-connection-age" in str(pod["spec"]["containers"][0]["args"]) for pod in cluster.pods()}


def test_by_default_no_client_ever_reaches_a_triton_pod_itself():
    cluster, ways = Cluster({"a": [A100], "l": [L4]}), set()
    cluster.after_each_change = lambda: cluster.serving() and ways.add(cluster.service_leads_to())
    cluster.serve(replicas=2)
    assert ways == {"router"}
    assert len(cluster.pods(role="router")) == 2
    assert ages_connections(cluster) == {False}
    classes = {pod["metadata"]["labels"][GPU_CLASS_LABEL] for pod in cluster.behind_service()}
    assert classes == {A100.gpu_class, L4.gpu_class}


def test_the_router_goes_and_comes_and_no_triton_pod_restarts():
    cluster = Cluster(alike(3)).serve(replicas=2)
    pods = cluster.serving()

    def never_leads_nowhere():
        assert len(cluster.behind_service()) >= 2

    cluster.after_each_change = never_leads_nowhere
    cluster.serve(router={"enabled": False}).run(400)
    assert cluster.serving() == pods
    assert cluster.pods(role="router") == []
    assert len(cluster.api.all(kinds.SERVICE)) == 1
    assert cluster.serve(router=None).service_leads_to() == "router"
    assert cluster.serving() == pods
    cluster.after_each_change = lambda: None
    cluster.edit(router={"enabled": False}, **fate("fine"))
    cluster.run(150)
    assert ages_connections(cluster) == {True}


def test_replicas_weights_releases_and_shares_change_no_router_pod():
    cluster = Cluster({f"n{number}": [L4] * 8 for number in range(3)}).serve(replicas=16, **QUICK)
    before = [pod["metadata"]["uid"] for pod in cluster.pods(role="router")]
    with_canary(cluster, 5)
    cluster.edit(replicas=17)
    cluster.run(60)
    assert len(cluster.serve(canaryTrafficPercent=None).behind_service()) == 17
    assert [pod["metadata"]["uid"] for pod in cluster.pods(role="router")] == before


def refuse_routers(cluster, kind):
    admit = cluster.api.admit

    def admit_others(asked, body):
        if asked == kind and body["metadata"].get("labels", {}).get("enginefleet.dev/role") == "router":
            raise ApiError(403, "denied by the policy trusted-images")
        admit(asked, body)

    cluster.api.admit = admit_others
    return admit


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("no image", "pulling image"),
        ("never ready", "reaches a Triton pod"),
        (kinds.POD, "trusted-images"),
        (kinds.DEPLOYMENT, "trusted-images"),
    ],
    ids=str,
)
def test_where_routers_cannot_start_the_model_serves_without_them_and_says_so(obstacle, words):
    cluster = Cluster(alike(2))
    admit, cluster.kubernetes.router_fate = refuse_routers(cluster, obstacle), isinstance(obstacle, str) and obstacle
    cluster.serve().run(70)
    ready = cluster.status().condition("Ready")
    assert ready.status == "True"
    assert cluster.service_leads_to() == "server"
    assert cluster.reason() == "WaitingForRouter"
    assert words in ready.message
    assert "straight to the Triton pods" in ready.message
    assert cluster.alerts()
    cluster.api.admit, cluster.kubernetes.router_fate = admit, None
    assert cluster.serve().service_leads_to() == "router"
    assert cluster.alerts() == set()


def lose_routers(cluster):
    cluster.kubernetes.router_fate = "no image"
    for pod in cluster.pods(role="router"):
        cluster.api.remove(kinds.POD, pod)


def test_without_routers_a_canary_gets_nothing_and_a_sleeping_model_wakes(routed):
    cluster = routed(alike(3), replicas=2, sleepAfterSeconds=100)
    old = cluster.status().history.deployed.id
    with_canary(cluster, 10)
    reaches(cluster, "Sleeping")
    lose_routers(cluster)
    cluster.run(400)
    assert cluster.service_leads_to() == "server"
    assert len(cluster.behind_service()) == 2
    assert cluster.releases_reached() == {old}


def test_behind_a_strict_mesh_the_router_goes_in_front_and_no_model_stays_asleep(routed):
    cluster = Cluster(alike(1))
    cluster.routers.are_reachable = False
    assert cluster.serve().service_leads_to() == "router"
    assert cluster.reason() is None
    (pod, _) = cluster.pods(role="router")
    assert "8404" in pod["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeInboundPorts"].split(",")

    cluster = routed(alike(1), sleepAfterSeconds=30)
    reaches(cluster, "Sleeping")
    cluster.routers.are_reachable = False
    cluster.until(cluster.serving, 70)


@pytest.mark.parametrize(
    ("hard", "routers"), [({"limits.cpu": "8"}, 2), ({"limits.cpu": "2500m"}, 1), ({"pods": "2"}, 0)], ids=str
)
def test_routers_fit_the_quota_and_leave_room_for_a_rollout(hard, routers):
    cluster = Cluster(alike(2))
    cluster.api.put(kinds.QUOTA, {"metadata": {"namespace": NAMESPACE, "name": "team"}, "spec": {"hard": hard}})
    cluster.serve(resources={"limits": {"cpu": "1"}})
    before = cluster.pods(role="router")
    assert [pod["spec"]["containers"][0]["resources"]["limits"].get("cpu") for pod in before] == ["500m"] * routers
    assert ("quota has no room" in cluster.status().condition("Ready").message) == (not routers)
    cluster.edit(**fate("fine"))
    cluster.run(120)
    assert cluster.status().history.roll is None
    assert cluster.fewest_serving["m"] == 1
    assert [pod["metadata"]["uid"] for pod in cluster.pods(role="router")] == [p["metadata"]["uid"] for p in before]


def test_a_model_too_large_for_the_router_serves_without(monkeypatch):
    monkeypatch.setattr("enginefleet.controller.decide.traffic.plan.MAX_ROUTED_PODS", 2)
    cluster = Cluster(alike(3)).serve(replicas=2)
    assert cluster.serve(replicas=3).service_leads_to() == "server"
    assert len(cluster.behind_service()) == 3
    assert "2 replicas at most" in cluster.status().condition("Ready").message


def test_the_kubelet_is_reminded_of_new_routes_and_then_nothing_is_written():
    cluster = Cluster(alike(2)).serve()
    cluster.edit(replicas=2)
    cluster.until(lambda: len(cluster.behind_service()) == 2)
    (pod, _), written = cluster.pods(role="router"), cluster.api.version
    cluster.run(5)
    (later, _), reminded = cluster.pods(role="router"), cluster.api.version
    assert later["metadata"]["annotations"] != pod["metadata"]["annotations"]
    assert routes_of(later) == routes_of(pod)
    cluster.run(600)
    assert cluster.api.version == reminded > written


def test_a_canary_stays_beside_all_old_pods_until_it_is_promoted(routed):
    cluster = routed(alike(6), replicas=4)
    old, revision = cluster.serving(), cluster.status().serving_revision
    with_canary(cluster, 30)
    cluster.run(300)
    status = cluster.status()
    assert status.state == "Canary"
    assert status.condition("Ready").status == "True"
    assert status.serving_revision == revision
    assert status.canary.traffic_percent == 30
    assert status.canary.available_replicas == 2
    assert old < cluster.serving()
    assert len(cluster.releases_reached()) == 2
    cluster.edit(canaryTrafficPercent=0)
    assert reaches(cluster, "Canary").canary.available_replicas == 1
    assert len(cluster.releases_reached()) == 1
    assert not cluster.serve(canaryTrafficPercent=100).serving() & old
    assert cluster.status().canary is None
    assert cluster.alerts() == set()


@pytest.mark.parametrize("limit", ["rival", "quota"])
def test_on_a_full_cluster_canaries_take_one_gpu_in_all(routed, limit):
    cluster = routed(alike(4), replicas=4)
    cluster.add_rival() if limit == "rival" else cluster.set_quota(4)
    old = cluster.status().history.deployed.id

    def releases():
        return Counter(pod["metadata"]["labels"][RELEASE_LABEL] for pod in cluster.behind_service())

    for number in range(2):
        canary = with_canary(cluster, 75, number)
        cluster.run(100)
        assert releases() == {old: 3, canary: 1}
        assert cluster.status().canary.available_replicas == 1
    cluster.edit(canaryTrafficPercent=None)
    reaches(cluster, "Ready")
    assert cluster.fewest_serving["m"] == 3
    assert releases() == {canary: 4}


def test_a_canary_never_stops_the_only_pod(routed):
    cluster = routed(alike(1), rollout={"allowDowntime": True})
    cluster.edit(canaryTrafficPercent=10, **fate("fine"))
    cluster.run(100)
    assert cluster.fewest_serving["m"] == 1
    assert cluster.reason() == "WaitingForCapacity"


def test_a_canary_with_too_many_errors_is_withdrawn_at_once_and_tried_again_on_request(routed):
    cluster = routed(alike(4), replicas=4)
    cluster.add_rival()
    canary = with_canary(cluster, 50)
    cluster.routers.errors[canary] = 200
    cluster.until(cluster.reason, 5)
    assert cluster.reason() == "CanaryFailed"
    assert canary not in cluster.releases_reached()
    cluster.run(60)
    assert len(cluster.behind_service()) == 4
    assert cluster.fewest_serving["m"] == 3
    assert cluster.status().state == "Degraded"
    assert cluster.status().history.withdrawn == []
    assert cluster.alerts() == {("model_failure", "CanaryFailed")}
    cluster.routers.errors.clear()
    cluster.edit(annotations={RETRY_ANNOTATION: "1"})
    assert reaches(cluster, "Canary").history.deployed.id == canary


def test_a_canary_that_cannot_load_is_rolled_back(routed):
    cluster = routed(alike(2), replicas=2)
    cluster.edit(canaryTrafficPercent=50, **fate("crash"))
    cluster.run(150)
    assert cluster.status().canary is None
    assert len(cluster.behind_service()) == 2
    assert cluster.fewest_serving["m"] == 1
    assert cluster.reason() == "HostOutOfMemory"


@pytest.mark.parametrize(
    ("canary", "last_good", "is_worse"),
    [
        ((10, 10), (0, 90), True),
        ((100, 1000), (10, 1000), True),
        ((2, 2), (0, 1000), False),
        ((12, 100), (90, 900), False),
        ((50, 100_000), (0, 100_000), False),
        ((10, 10), (0, 0), False),
    ],
)
def test_only_a_clear_excess_of_errors_counts(canary, last_good, is_worse):
    new, old = (ReleaseCounters(errors=errors, requests=requests) for errors, requests in (canary, last_good))
    assert is_clearly_worse(new, old) == is_worse


def test_an_idle_model_sleeps_with_its_engines_and_a_request_wakes_it(routed):
    cluster = routed(alike(5), replicas=4, sleepAfterSeconds=60, placement={"spareNodes": 0})
    holding, readiness = cluster.holding(), set()
    cluster.after_each_change = lambda: readiness.add(cluster.status().condition("Ready").status)
    for _ in range(4):
        cluster.request()
        cluster.run(40)
    assert cluster.fewest_serving["m"] == 4
    reaches(cluster, "Sleeping")
    cluster.restart_operator()
    cluster.run(600)
    assert cluster.kubernetes.gpus_used("team") == 0
    assert holding - cluster.holding() == set()
    assert cluster.alerts() == set()
    cluster.request()
    cluster.run(4)
    assert len(cluster.serving()) == 4
    assert cluster.status().state == "Ready"
    assert readiness == {"True"}


def test_a_wake_up_that_finds_no_gpu_says_why(routed):
    cluster = routed(alike(1), sleepAfterSeconds=30)
    rival = cluster.add_rival()
    reaches(cluster, "Sleeping")
    cluster.run(10)
    cluster.request()
    cluster.run(25)
    assert cluster.reason() == "WakeTimedOut"
    assert cluster.status().condition("Ready").status == "False"
    assert "Insufficient nvidia.com/gpu" in cluster.status().last_failure_info.message
    cluster.api.remove(kinds.POD, rival)
    assert reaches(cluster, "Ready").last_failure_info is None


@pytest.mark.parametrize(("outcome", "state"), [("fine", "Sleeping"), ("crash", "Degraded")])
def test_a_change_to_a_sleeping_model_is_tried_on_one_pod(routed, outcome, state):
    cluster = routed(alike(3), replicas=3, sleepAfterSeconds=30)
    before, most = reaches(cluster, "Sleeping").history.last_good, []
    cluster.after_each_change = lambda: most.append(len(cluster.serving()))
    cluster.edit(**fate(outcome))
    cluster.run(150)
    status = cluster.status()
    assert max(most) == 1
    assert most[-1] == 0
    assert status.state == state
    assert (status.history.last_good != before) == (outcome == "fine")


def test_a_model_whose_counters_cannot_be_read_stays_awake_and_says_so(routed):
    cluster = routed(alike(1), sleepAfterSeconds=30)
    cluster.routers.are_reachable = False
    cluster.run(200)
    assert cluster.fewest_serving["m"] == 1
    assert cluster.reason() == "WaitingForRouter"


def test_a_canary_sleeps_too_and_is_still_a_canary_on_waking(routed):
    cluster = routed(alike(2), replicas=2, sleepAfterSeconds=100)
    with_canary(cluster, 10)
    reaches(cluster, "Sleeping")
    cluster.run(200)
    assert cluster.pods() == []
    cluster.request()
    cluster.run(40)
    assert cluster.status().state == "Canary"
    assert len(cluster.releases_reached()) == 2


@pytest.mark.parametrize(
    ("batch", "is_batching", "instances", "speed", "limit"),
    [
        (8, False, 1, 0.2, 4),
        (8, False, 1, 10, 20),
        (8, False, 1, 5000, 32),
        (8, True, 1, 0.2, 16),
        (64, True, 3, 10, 384),
    ],
)
def test_a_pod_is_given_enough_to_fill_its_batches_and_no_long_queue(batch, is_batching, instances, speed, limit):
    revision = World(triton={"instanceCount": instances}).plan.placements[0].release.revision
    interface = Interface(inputs=[], outputs=[], max_batch_size=batch, joining=BatchingStatus(enabled=is_batching))
    assert requests_at_once(revision, interface, speed) == limit
