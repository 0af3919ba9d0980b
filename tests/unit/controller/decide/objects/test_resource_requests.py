"""The CPU and memory that a Triton pod requests by default."""

import pytest

from enginefleet.controller.decide.objects.resource_requests import estimate
from enginefleet.controller.views.demands import Demands
from enginefleet.kube import kinds
from enginefleet.kube.quantity import amounts
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import A100, World, alike

OURS = {"cpu": "200m", "memory": "1024Mi"}


def policy(cluster, kind, **spec):
    cluster.api.put(kind, {"metadata": {"namespace": NAMESPACE, "name": "policy"}, "spec": spec})


def requests_in(cluster, **spec):
    cluster.edit(**spec)
    cluster.until(cluster.deployments)
    return cluster.deployments()[0]["spec"]["template"]["spec"]["containers"][0]["resources"].get("requests")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({}, OURS),
        ({"triton": {"instanceCount": 4}}, OURS | {"cpu": "500m"}),
        ({"resources": {"requests": {"cpu": "0"}}}, OURS | {"cpu": "0"}),
        ({"resources": {"limits": {"memory": "300Mi"}}}, {"cpu": "200m"}),
        ({"resources": {"limits": {"cpu": "50m", "memory": "9Gi"}}}, None),
    ],
)
def test_the_owners_values_win(spec, expected):
    assert requests_in(Cluster(alike(1)), **spec) == expected


def test_the_estimate_grows_with_the_model():
    revision = World().plan.placements[0].release.revision
    assert estimate(revision, 3 << 30) == amounts({"cpu": "200m", "memory": "4Gi"})
    sharded = revision.engine.replace(llm=revision.engine.llm.replace(tensor_parallelism=2))
    llm = revision.replace(format="tensorrt-llm", engine=sharded)
    assert estimate(llm, 16 << 30) == amounts({"cpu": "2", "memory": "16Gi"})


@pytest.mark.parametrize(
    ("kind", "spec", "expected"),
    [
        (kinds.LIMIT_RANGE, {"limits": [{"type": "Container", "defaultRequest": {"memory": "64Mi"}}]}, {"cpu": "200m"}),
        (kinds.LIMIT_RANGE, {"limits": [{"type": "Pod", "min": {"cpu": "255m"}}]}, OURS | {"cpu": "255m"}),
        (kinds.QUOTA, {"hard": {"memory": "1536Mi", "requests.cpu": "9"}}, OURS | {"memory": "512Mi"}),
        (kinds.QUOTA, {"hard": {"limits.memory": "9Gi"}, "scopes": ["NotBestEffort"]}, None),
    ],
)
def test_requests_fit_the_namespace(kind, spec, expected):
    cluster = Cluster(alike(1))
    cluster.api.admit = lambda *_: None  # the toy's quotas count only GPUs
    policy(cluster, kind, **spec)
    assert requests_in(cluster, replicas=2) == expected


def test_every_gpu_of_a_small_node_can_be_used():
    cluster = Cluster()
    cluster.add_node("small", [A100] * 4, memory="2Gi")
    assert requests_in(cluster, replicas=4) == OURS | {"memory": "256Mi"}
    cluster.until(lambda: len(cluster.serving()) == 4, seconds=60)


def test_a_new_node_or_policy_restarts_nothing_and_retries_nothing():
    cluster = Cluster(alike(2)).serve(rollout={"progressDeadlineSeconds": 20})
    serving, templates = cluster.serving(), [found["spec"]["template"] for found in cluster.deployments()]
    cluster.edit(**fate("crash"))
    cluster.until(lambda: cluster.status().history.failed_rollout and not cluster.status().history.roll)
    cluster.add_node("small", [A100], memory="1Gi")
    policy(cluster, kinds.LIMIT_RANGE, limits=[{"type": "Pod", "min": {"cpu": "1"}}])
    cluster.run(20)
    assert [found["spec"]["template"] for found in cluster.deployments()] == templates
    cluster.edit(env=None)
    cluster.run(20)
    assert cluster.serving() == serving
    assert [found["spec"]["template"] for found in cluster.deployments()] == templates


@pytest.mark.parametrize(
    ("resources", "expected"),
    [(None, OURS), ({"requests": {"cpu": 6}, "limits": {"memory": "40Gi"}}, {"cpu": 6, "memory": "40Gi"})],
)
def test_a_placeholder_asks_for_as_much_as_the_real_pod(resources, expected):
    asked = Demands.parse(World(resources=resources).placeholders()["spec"]["template"]["spec"], "")
    assert asked.requests == amounts(expected | {"nvidia.com/gpu": 1, "pods": 1})
    assert all(asked.requests[name] <= limit for name, limit in asked.limits.items())


def test_placeholders_ask_for_no_more_memory_than_the_quota_has():
    cluster = Cluster(alike(1))
    cluster.api.admit = lambda *_: None
    policy(cluster, kinds.QUOTA, hard={"requests.memory": "250Gi"})
    cluster.edit(replicas=5, acceleratorSelector={"products": ["H100"]}, resources={"requests": {"memory": "100Gi"}})
    cluster.run(10)
    assert cluster.status().placeholders == 2
