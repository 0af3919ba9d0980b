"""Two replicas on three GPUs, among other teams' pods, quotas, webhooks and people with kubectl."""

from contextlib import contextmanager
from itertools import groupby

import pytest

from e2e.cluster.shell import wait_until
from e2e.disruptions import policies
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import is_ready, reason_of
from e2e.harness.watches import keeps_serving, statuses
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError

NAMED_WITHIN_SECONDS = 30


def deploy(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()], two=[gpus.l4()])
    lab.serve("model", tiny.times(2), replicas=2)


@contextmanager
def replacing_every_pod(lab, at_least):
    old = lab.pod_names("model")
    with keeps_serving(lab, "model", at_least):
        yield
        lab.wait("model", lambda s: is_ready(s) and s.available_replicas == 2 and not old & lab.pod_names("model"))


def node_of_rival(lab, name):
    return lab.kube.get(kinds.POD, "default", name)["spec"].get("nodeName")


def test_under_a_gpu_quota_with_no_room_one_pod_stops_at_a_time(served):
    with policies.quota(served, {"requests.nvidia.com/gpu": "2"}), replacing_every_pod(served, at_least=1):
        served.edit("model", env=harmless_env())


def test_the_release_that_serves_still_scales_after_a_refused_edit(served):
    with keeps_serving(served, "model", at_least=2):
        served.edit("model", podLabels={"team": "ML Platform"})
        failure = served.wait("model", reason_of, NAMED_WITHIN_SECONDS).last_failure_info
        assert "ML Platform" in failure.message

        served.kubectl("scale", "imodel/model", "--replicas=3")
        assert reason_of(served.wait("model", lambda s: s.available_replicas == 3)) == failure.reason
    served.edit("model", podLabels=None, replicas=2)


def test_a_slow_webhook_holds_up_only_its_own_namespace(served):
    with served.other_tenant() as other, policies.slow_webhook(other) as webhook:
        for number in range(20):
            other.serve(f"held-{number}", served.host(b""))
        wait_until("the operator to run into the webhook", lambda: webhook.waiting)

        # Behind any of those writes, this one would wait for 30 s.
        served.kubectl("delete", "pdb/model")
        wait_until("the repair", lambda: served.kube.get(kinds.DISRUPTION_BUDGET, served.namespace, "model"), 10)
        other.kubectl("delete", "imodel", "--all", "--wait=false")


@pytest.mark.long
def test_a_webhook_that_is_down_is_named_and_the_change_goes_on_without_it(served):
    with replacing_every_pod(served, at_least=2), policies.dead_webhook(served):
        served.edit("model", env=harmless_env())
        assert "guard.e2e.test" in served.wait_failure("model", "WriteFailed", NAMED_WITHIN_SECONDS).message


@pytest.mark.long
@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("resources", {"limits": {"memory": "3GB"}}, "memory"),
        ("env", [{"name": "HOME", "value": "/tmp/home"}], "HOME"),
        ("rollout", {"progressDeadlineSeconds": 888888888888}, "progressDeadlineSeconds"),
    ],
    ids=["3GB", "HOME", "endless deadline"],
)
def test_a_doubtful_value_is_refused_or_named_or_rolled_out(served, field, value, named):
    before = served.model("model").spec.to_json().get(field)
    try:
        served.edit("model", **{field: value})
    except ApiError as refusal:
        told = str(refusal)
    else:
        status = served.wait("model", lambda s: is_ready(s) or reason_of(s), NAMED_WITHIN_SECONDS * 2)
        if is_ready(status):
            (variable,) = value  # the one value that can work
            assert all(variable in pod["spec"]["containers"][0]["env"] for pod in served.pods("model"))
            return
        told = status.last_failure_info.message
        served.edit("model", **{field: before})
    assert named in told


@pytest.mark.long
def test_an_event_without_a_message_stops_nobody(served):
    restarts = served.operator_restarts()
    with served.other_tenant() as other:
        other.serve("stuck", tiny.times(2), secretName="absent")
        wait_until("the source pod", lambda: other.pods("stuck", "source"))
        metadata = other.pods("stuck", "source")[0]["metadata"]
        about = {"kind": "Pod", **{key: metadata[key] for key in ("namespace", "name", "uid")}}
        silent = kinds.EVENT.manifest({"namespace": other.namespace, "name": "silent"}, involvedObject=about)
        other.kube.create(kinds.EVENT, silent | {"type": "Warning"})

        # Only the pod's events tell of the Secret, so the operator has read them.
        assert "absent" in other.wait("stuck", reason_of).last_failure_info.message
    assert served.operator_restarts() == restarts


@pytest.mark.long
def test_a_pod_of_higher_priority_that_takes_the_freed_gpu_is_named(served, monitor):
    with replacing_every_pod(served, at_least=1), policies.competing_pod(served, "steady"):
        wait_until("the cluster to be full", lambda: node_of_rival(served, "steady"))
        with policies.competing_pod(served, "urgent", priority=1000):
            served.edit("model", env=harmless_env())
            served.wait_failure("model", "GPUTaken")
            assert node_of_rival(served, "urgent")
            monitor.await_alert("ModelReplicasMissing", model="model", reason="GPUTaken")


@pytest.mark.long
def test_kubectl_rollout_pause_is_named_and_restart_is_a_rollout_like_any(served, monitor):
    (deployment,) = served.deployments("model")
    with policies.competing_pod(served, "steady"):
        wait_until("the cluster to be full", lambda: node_of_rival(served, "steady"))
        with replacing_every_pod(served, at_least=1):
            served.kubectl("rollout", "restart", deployment)

    wait_until("the old release to go", lambda: len(served.deployments("model")) == 1)
    (deployment,), pods = served.deployments("model"), served.pod_names("model")
    with replacing_every_pod(served, at_least=2):
        served.kubectl("rollout", "pause", deployment)
        served.edit("model", env=harmless_env())
        served.wait_failure("model", "RolloutPaused", NAMED_WITHIN_SECONDS)
        monitor.await_alert("RolloutBlocked", model="model", reason="RolloutPaused")
        assert served.pod_names("model") == pods
        served.kubectl("rollout", "resume", deployment)


@pytest.mark.long
def test_a_selector_that_leaves_too_few_gpus_is_named(served, monitor):
    with keeps_serving(served, "model", at_least=2):
        served.edit("model", nodeSelector={"kubernetes.io/hostname": "two"})
        served.wait_failure("model", "WaitingForCapacity")
        monitor.await_alert("RolloutBlocked", model="model", reason="WaitingForCapacity")
        served.edit("model", nodeSelector=None)
        served.wait_ready("model")


@pytest.mark.long
def test_new_pods_start_after_the_claim_is_deleted(served):
    with keeps_serving(served, "model", at_least=2):
        served.kubectl("delete", "pvc", "--all", "--wait=false")
        served.kubectl("scale", "imodel/model", "--replicas=3")
        served.wait("model", lambda s: is_ready(s) and s.available_replicas == 3)
    served.edit("model", replicas=2)


@pytest.mark.long
def test_pods_that_die_soon_after_they_are_ready_are_rolled_back_once(served):
    good = served.pod_names("model")
    with keeps_serving(served, "model", at_least=2), statuses(served, "model") as seen:
        rollout = {"minReadySeconds": None, "progressDeadlineSeconds": 45}
        served.edit("model", resources={"limits": {"ephemeral-storage": "1Ki"}}, rollout=rollout)
        status = served.wait("model", lambda s: s.condition("Stalled") and served.pod_names("model") == good)

    assert status.state == "Degraded"
    assert reason_of(status) == "DiskFull"
    assert status.available_replicas == 2
    assert "ephemeral" in " ".join([status.last_failure_info.message, *status.last_failure_info.evidence])
    assert [state for state, _ in groupby(s.state for s in seen)] == ["Ready", "RollingOut", "Degraded"]
    assert "RolledBack" in [event["reason"] for event in served.events("model")]
    served.edit("model", resources=None, rollout={"minReadySeconds": 1, "progressDeadlineSeconds": None})
