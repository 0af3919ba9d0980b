"""Old GPUs beside new ones: one model, with a Deployment for each runtime."""

from collections import Counter

import pytest

from enginefleet.api.names import RELEASE_LABEL
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, TWO_RUNTIMES, V100, gpu

T4 = gpu("Tesla T4", 75)
SPEC = {"fallbackRuntimes": ["old"], "rollout": {"progressDeadlineSeconds": 60}}


def images(cluster):
    """The nodes that serve, by the tag of their pods' image."""
    pods = (pod["spec"] for pod in cluster.pods() if pod["metadata"]["name"] in cluster.serving())
    return Counter((spec["nodeName"], spec["containers"][0]["image"][-5:]) for spec in pods)


def full():
    return Cluster({"new": [A100] * 2, "old": [V100] * 2}, TWO_RUNTIMES).serve(replicas=4, **SPEC)


def test_each_class_takes_the_first_runtime_that_can_serve_it():
    cluster = Cluster({"new": [A100], "both": [T4], "old": [V100]}, TWO_RUNTIMES).serve(replicas=3, **SPEC)
    assert images(cluster) == {("new", "25.08"): 1, ("both", "25.08"): 1, ("old", "24.09"): 1}
    status = cluster.status()
    assert {c.product: c.runtime for c in status.gpu_classes} == {
        "NVIDIA A100": "default",
        "Tesla T4": "default",
        "Tesla V100": "old",
    }
    assert status.engines == "3/3"
    assert len(cluster.api.all(kinds.SERVICE)) == 2
    assert sorted(cluster.agents.compiled) == ["both", "new", "old"]


def test_the_pods_of_every_runtime_have_the_releases_one_name():
    cluster = full()
    assert cluster.releases_reached() == {cluster.status().serving_release}
    assert len(cluster.behind_service()) == 4
    for deployment in cluster.deployments():
        assert deployment["metadata"]["labels"][RELEASE_LABEL] == cluster.status().serving_release
        own = deployment["spec"]["selector"]["matchLabels"].items()
        assert sum(own <= pod["metadata"]["labels"].items() for pod in cluster.pods()) == 2


def test_a_cluster_of_old_gpus_alone_serves():
    assert images(Cluster({"old": [V100] * 2}, TWO_RUNTIMES).serve(replicas=2, **SPEC)) == {("old", "24.09"): 2}


def test_replicas_follow_the_gpus_that_there_are():
    cluster = Cluster({"new": [A100] * 2, "old": [V100] * 2}, TWO_RUNTIMES).serve(replicas=2, **SPEC)
    assert images(cluster.serve(replicas=4)) == {("new", "25.08"): 2, ("old", "24.09"): 2}
    assert images(cluster.serve(replicas=2)) == {("new", "25.08"): 2}
    cluster.remove_node("new")
    cluster.run(30)
    assert images(cluster) == {("old", "24.09"): 2}
    assert cluster.status().state == "Ready"


def test_a_free_gpu_on_a_node_without_memory_does_not_keep_a_pod_from_the_other_runtime():
    cluster = Cluster({"old": [V100]}, TWO_RUNTIMES)
    cluster.add_node("new", [A100], memory="1Gi")
    assert images(cluster.serve(resources={"requests": {"memory": "8Gi"}}, **SPEC)) == {("old", "24.09"): 1}


@pytest.mark.parametrize("limit", ["rival", "quota"])
def test_a_rollout_on_a_full_cluster_costs_one_replica_across_both_runtimes(limit):
    cluster = full()
    cluster.add_rival() if limit == "rival" else cluster.set_quota(4)
    old = cluster.serving()
    cluster.edit(**fate("fine"))
    cluster.until(lambda: not cluster.serving() & old and cluster.status().state == "Ready")
    assert cluster.fewest_serving["m"] == 3
    assert images(cluster) == {("new", "25.08"): 2, ("old", "24.09"): 2}
    assert len(cluster.deployments()) == 2


def test_a_failing_change_is_rolled_back_in_both_runtimes():
    cluster = full()
    cluster.edit(**fate("crash"))
    cluster.run(200)
    assert cluster.fewest_serving["m"] == 3
    assert len(cluster.serving()) == 4
    assert cluster.status().state == "Degraded"


def test_adding_a_fallback_compiles_only_for_the_old_gpus():
    cluster = Cluster({"new": [A100] * 2, "old": [V100]}, TWO_RUNTIMES).serve(replicas=2)
    assert len(cluster.serve(replicas=3, **SPEC).serving()) == 3
    assert cluster.agents.compiled == ["new", "old"]


def test_an_unknown_fallback_is_named():
    cluster = Cluster({"new": [A100]}, TWO_RUNTIMES)
    cluster.edit(fallbackRuntimes=["older"])
    cluster.run(5)
    assert cluster.status().last_failure_info.message == "there is no runtime 'older', only: default, old"
