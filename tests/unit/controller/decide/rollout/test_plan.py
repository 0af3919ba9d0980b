"""No change costs more than one serving replica, on a cluster whose GPUs are all taken."""

import pytest

from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.controller.decide.rollout.restarts import RESTART_ANNOTATION
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, alike

DEADLINE = {"progressDeadlineSeconds": 60}
ONE_A_NODE = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {"topologyKey": "host", "labelSelector": {"matchLabels": {"enginefleet.dev/role": "server"}}}
        ]
    }
}


def full(replicas, **spec):
    """Returns a cluster with no free GPU, where another team's pod waits for the first that comes free."""
    cluster = Cluster(alike(replicas)).serve(replicas=replicas, **spec)
    cluster.rival = cluster.add_rival()["metadata"]["name"]
    cluster.run(2)
    return cluster


def rolls_out(cluster):
    """Runs until the rollout ends, and returns the fewest pods that served meanwhile."""
    old, events_before = cluster.serving(), len(cluster.api.all(kinds.EVENT))
    cluster.run(1)
    set_status = cluster.api.set_status

    def only_ready_once_the_old_pods_have_gone(kind, metadata, status):
        releases = {pod["metadata"]["labels"]["enginefleet.dev/release"] for pod in cluster.pods()}
        assert status["state"] != "Ready" or len(releases) == 1
        return set_status(kind, metadata, status)

    cluster.api.set_status = only_ready_once_the_old_pods_have_gone
    cluster.until(lambda: cluster.status().state == "Ready")
    assert len(cluster.serving() - old) == len(old)
    assert [
        event["message"] for event in cluster.api.all(kinds.EVENT)[events_before:] if event["type"] == "Warning"
    ] == []
    return cluster.fewest_serving["m"]


def rival_node(cluster):
    return cluster.api.get(kinds.POD, "rival", cluster.rival)["spec"].get("nodeName")


@pytest.mark.parametrize("scheduler_clears_nominations", [False, True])
def test_each_freed_gpu_goes_to_the_successor(scheduler_clears_nominations):
    cluster = full(4)
    cluster.kubernetes.clears_nominations = scheduler_clears_nominations
    cluster.edit(**fate("fine"))
    assert rolls_out(cluster) == 3
    assert rival_node(cluster) is None
    assert len(cluster.deployments()) == 1


def test_no_pod_stops_early_while_a_gpu_is_free_anywhere():
    cluster = Cluster(alike(3)).serve(replicas=2, placement={"spareNodes": 0})
    cluster.edit(build={"precision": "fp16"})
    assert rolls_out(cluster) == 2


def test_a_pod_of_higher_priority_that_takes_the_gpu_is_named_and_no_second_pod_stops():
    cluster = full(4, rollout=DEADLINE)
    urgent = cluster.add_rival(priority=1000)
    cluster.edit(**fate("fine"))
    cluster.run(300)
    assert cluster.reason() == "GPUTaken"
    assert cluster.fewest_serving["m"] == 3
    assert "of higher priority (1000 against 0)" in cluster.status().last_failure_info.message
    assert urgent["metadata"]["name"] not in cluster.status().model_dump_json()
    cluster.edit(**fate("fine", 2))
    cluster.run(300)
    assert cluster.reason() == "WaitingForReplica"
    assert cluster.fewest_serving["m"] == 3
    cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "rival", cluster.rival))
    cluster.api.remove(kinds.POD, urgent)
    cluster.until(lambda: cluster.status().state == "Ready")
    assert cluster.fewest_serving["m"] == 3


@pytest.mark.parametrize("pause", [2, 25, 100])
@pytest.mark.parametrize("failure", ["crash", "die", "hang"])
def test_failing_edits_in_a_row_cost_one_replica_in_all(failure, pause):
    cluster = full(4, rollout=DEADLINE)
    for number in range(3):
        cluster.edit(**fate(failure, number))
        cluster.run(pause)
    cluster.run(200)
    assert cluster.fewest_serving["m"] == 3
    assert cluster.status().state == "Degraded"
    assert len(cluster.serving()) == 4


@pytest.mark.parametrize("edit", ["fine", "crash"])
def test_a_change_of_a_model_with_priority_preempts_no_other_model(edit):
    cluster = Cluster(alike(4)).serve("humble", "others", replicas=2)
    cluster.serve(replicas=2, priorityClassName="high", rollout=DEADLINE)
    before, theirs = cluster.serving(), cluster.serving("humble")
    cluster.edit(**fate(edit))
    cluster.run(200)
    assert cluster.serving("humble") == theirs
    assert cluster.fewest_serving["m"] == 1
    assert len(cluster.serving()) == 2
    assert len(cluster.serving() - before) == {"fine": 2, "crash": 1}[edit]


def test_the_next_edit_gets_the_failed_ones_gpu_without_a_detour():
    cluster = full(3)
    cluster.edit(**fate("crash"))
    cluster.run(30)
    started = set()
    cluster.after_each_change = lambda: started.update(
        p["metadata"]["name"] for p in cluster.pods() if "nodeName" in p["spec"]
    )
    cluster.edit(**fate("crash", 2))
    cluster.run(30)
    assert len(started) == 4


def test_a_bad_edit_just_after_scaling_up_stops_one_pod():
    cluster = Cluster(alike(4)).serve(rollout={"allowDowntime": True})
    cluster.edit(replicas=4)
    cluster.run(1)
    cluster.edit(**fate("crash"))
    cluster.run(15)
    cluster.fewest_serving.clear()
    cluster.run(300)
    assert cluster.fewest_serving["m"] == 3
    assert cluster.reason() == "HostOutOfMemory"


@pytest.mark.parametrize("gpus", [2, 3])
def test_pods_that_die_soon_after_they_are_ready_give_a_rollback_and_one_steady_failure(gpus):
    cluster, seen = Cluster(alike(gpus)).serve(replicas=2, rollout=DEADLINE), []
    good = cluster.status().history.last_good
    cluster.edit(**fate("die"))
    cluster.until(cluster.reason)
    cluster.after_each_change = lambda: seen.append((cluster.status().state, cluster.reason()))
    cluster.run(300)
    history = cluster.status().history
    assert history.deployed == good
    assert history.last_good == good
    assert len(cluster.serving()) == 2
    assert len(set(seen)) == 1
    assert cluster.fewest_serving["m"] == gpus - 1


def test_a_last_pod_that_fails_rolls_the_release_back_too():
    cluster = Cluster(alike(2)).serve(replicas=2, rollout=DEADLINE)
    good = cluster.status().history.last_good
    cluster.edit(**fate("fine"))
    cluster.until(lambda: cluster.status().history.roll and cluster.status().history.roll.proven)
    (last,) = (pod for pod in cluster.pods() if "FATE" in str(pod) and "nodeName" not in pod["spec"])
    cluster.api.change(kinds.POD, last, {"spec": {"containers": [last["spec"]["containers"][0] | fate("crash")]}})
    cluster.run(300)
    assert cluster.status().history.deployed == good
    assert len(cluster.serving()) == 2
    assert cluster.fewest_serving["m"] == 1
    assert "FATE" not in str(cluster.pods())


def test_a_deployment_that_was_restored_without_its_owner_is_retired_like_any_other():
    cluster = full(2)
    cluster.api.change(kinds.DEPLOYMENT, cluster.deployments()[0], {"metadata": {"ownerReferences": None}})
    cluster.edit(**fate("fine"))
    assert rolls_out(cluster) == 1
    assert len(cluster.deployments()) == 1


def test_a_failed_release_is_tried_again_only_when_asked():
    cluster = full(2, rollout=DEADLINE)
    cluster.edit(**fate("crash"))
    cluster.run(200)
    restored = cluster.serving()
    cluster.run(2000)
    assert cluster.serving() == restored
    assert cluster.status().condition("Stalled").reason == "HostOutOfMemory"
    cluster.edit(annotations={RETRY_ANNOTATION: "1"})
    cluster.run(20)
    assert len(cluster.serving()) == 1


@pytest.mark.parametrize("spare_gpus", [0, 2])
def test_under_a_full_quota_one_pod_stops_at_a_time(spare_gpus):
    cluster = Cluster(alike(3 + spare_gpus)).serve(replicas=3)
    cluster.set_quota(3)
    if not spare_gpus:
        cluster.add_rival()
    cluster.edit(**fate("fine"))
    assert rolls_out(cluster) == 2
    assert cluster.pods(role="holder") == []


def test_under_a_full_quota_a_bad_edit_is_rolled_back():
    cluster = full(3, rollout=DEADLINE)
    cluster.set_quota(3)
    cluster.edit(**fate("crash"))
    cluster.run(300)
    assert cluster.fewest_serving["m"] == 2
    assert len(cluster.serving()) == 3
    assert rival_node(cluster) is None


@pytest.mark.parametrize("spec", [{"affinity": ONE_A_NODE}, {"resources": {"requests": {"memory": "40Gi"}}}])
def test_an_old_pod_stops_if_its_affinity_or_memory_blocks_the_new_one(spec):
    cluster = Cluster({"a": [A100] * 2, "b": [A100] * 2}).serve(replicas=2, **spec)
    cluster.edit(**fate("fine"))
    assert rolls_out(cluster) == 1


@pytest.mark.parametrize("quota", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        {"resources": {"requests": {"memory": "900Gi"}}},
        {
            "affinity": {
                "podAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": [
                        {"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "absent"}}}
                    ]
                }
            }
        },
    ],
    ids=["memory", "affinity"],
)
def test_no_pod_stops_for_one_that_would_not_fit_anyway(edit, quota):
    cluster = full(1, rollout={"allowDowntime": True})
    if quota:
        cluster.set_quota(1)
    cluster.edit(**edit)
    cluster.run(2000)
    failure = cluster.status().last_failure_info
    assert cluster.fewest_serving["m"] == 1
    assert failure.reason == ("PodRejected" if quota else "Unschedulable")
    assert quota or "nodes are available" in failure.evidence[0]
    assert cluster.alerts()


def test_the_only_pod_waits_for_allow_downtime_and_the_deadline_waits_with_it():
    cluster = full(1, rollout=DEADLINE)
    cluster.edit(**fate("fine"))
    cluster.run(1000)
    assert cluster.reason() == "WaitingForDowntime"
    assert cluster.fewest_serving["m"] == 1
    assert cluster.alerts() == {("model_rollout_blocked", "WaitingForDowntime")}
    cluster.edit(rollout={"allowDowntime": True})
    assert rolls_out(cluster) == 0


@pytest.mark.parametrize(
    "edit",
    [
        {"podLabels": {"team": "ML Platform"}},
        {"runtime": "absent"},
        {"validation": {"maxRelativeError": 1e-9}},
        fate("hang"),
        {"suspend": True, **fate("crash")},
    ],
    ids=["refused", "invalid", "inaccurate", "hanging", "suspended"],
)
def test_whatever_a_change_waits_for_the_release_that_serves_scales_and_replaces_lost_pods(edit):
    cluster = Cluster(alike(4)).serve()
    cluster.edit(**edit)
    cluster.run(30)
    cluster.edit(replicas=3)
    cluster.api.delete(kinds.POD, "team", cluster.serving().pop())
    cluster.api.delete(kinds.SERVICE, "team", "m")
    cluster.run(30)
    assert len(cluster.serving()) == 3
    assert cluster.api.get(kinds.SERVICE, "team", "m")


def test_kubectl_rollout_restart_follows_the_same_rules():
    cluster = full(3)
    (deployment,) = cluster.deployments()
    annotations = {"annotations": {RESTART_ANNOTATION: cluster.api.stamp()}}
    cluster.api.change(kinds.DEPLOYMENT, deployment, {"spec": {"template": {"metadata": annotations}}})
    assert rolls_out(cluster) == 2
    assert rival_node(cluster) is None
    assert len(cluster.agents.compiled) == 1


def test_a_pause_is_named_and_holds_the_change():
    cluster = full(2)
    before, (deployment,) = cluster.serving(), cluster.deployments()
    cluster.api.change(kinds.DEPLOYMENT, deployment, {"spec": {"paused": True}})
    cluster.edit(**fate("fine"))
    cluster.run(100)
    assert cluster.serving() == before
    assert cluster.alerts() == {("model_rollout_blocked", "RolloutPaused")}
    cluster.api.change(kinds.DEPLOYMENT, deployment, {"spec": {"paused": None}})
    assert rolls_out(cluster) == 1


def test_with_fewer_gpus_than_replicas_a_change_still_goes_through():
    cluster = full(3)
    cluster.edit(replicas=5, **fate("fine"))
    old = cluster.serving()
    cluster.run(400)
    assert len(cluster.serving() - old) == 3
    assert cluster.fewest_serving["m"] == 2
    assert cluster.reason() == "Unschedulable"
    assert cluster.status().history.roll is None


def test_a_first_release_that_has_only_just_begun_to_serve_is_still_rolled_back_to():
    cluster = Cluster(alike(2))
    cluster.edit(replicas=2, rollout=DEADLINE)
    cluster.until(lambda: cluster.status().state == "Ready")
    cluster.fewest_serving.clear()
    cluster.edit(**fate("crash"))
    cluster.run(300)
    assert cluster.fewest_serving["m"] == 1
    assert len(cluster.serving()) == 2


def test_a_release_that_never_had_a_pod_is_not_good():
    cluster = Cluster(alike(2)).serve(rollout=DEADLINE)
    cluster.edit(replicas=0, **fate("crash"))
    cluster.run(1000)
    assert cluster.status().state == "Ready"
    cluster.edit(replicas=2)
    cluster.run(200)
    assert len(cluster.serving()) == 2
    assert cluster.reason() == "HostOutOfMemory"


def test_a_fixed_first_release_gets_the_gpus_of_the_broken_one():
    cluster = Cluster(alike(3))
    cluster.edit(replicas=3, **fate("crash"))
    cluster.run(60)
    cluster.add_rival()
    cluster.edit(**fate("fine"))
    cluster.until(lambda: cluster.status().state == "Ready", 30)


def test_a_deadline_too_large_for_a_date_does_not_overflow():
    cluster = full(2, rollout={"progressDeadlineSeconds": 888888888888})
    cluster.edit(**fate("crash"))
    cluster.run(5000)
    assert cluster.reason() == "HostOutOfMemory"
    assert cluster.metrics.errors == 0
    assert len(cluster.serving()) == 1


def test_a_first_release_that_is_restored_is_named_before_it_has_proven_itself():
    cluster = Cluster(alike(2))
    cluster.edit(replicas=2, rollout=DEADLINE | {"minReadySeconds": 300})
    cluster.until(lambda: cluster.status().state == "Ready")
    first = cluster.status().serving_revision
    cluster.edit(**fate("crash"))
    cluster.until(lambda: cluster.status().history.failed_rollout)
    assert cluster.status().history.last_good is None
    assert cluster.status().serving_revision == first


def test_a_successor_that_is_bound_just_before_its_nomination_is_no_failure():
    cluster = Cluster(alike(2)).serve(replicas=2)
    merge, lost = cluster.api.merge, []

    def lose_the_first_race(kind, namespace, name, patch, subresource=""):
        if "nominatedNodeName" in patch.get("status", {}) and not lost:
            lost.append(name)
            raise ApiError(422, "status.nominatedNodeName: Forbidden: may not be set on pods that are already bound")
        return merge(kind, namespace, name, patch, subresource)

    cluster.api.merge = lose_the_first_race
    cluster.edit(**fate("fine"))
    assert rolls_out(cluster) == 1
    assert len(lost) == 1
    assert "InvalidSpec" not in [event["reason"] for event in cluster.api.all(kinds.EVENT)]
