"""Four replicas on the cluster's four GPUs. No change may cost more than one of them."""

import time

import pytest

from e2e.cluster.shell import wait_until
from e2e.disruptions import policies
from e2e.harness.changes import BAD_ENV, harmless_env
from e2e.harness.fleet import is_serving, reason_of
from e2e.harness.routers import await_pods
from e2e.harness.watches import keeps_serving, statuses
from e2e.models import tiny
from e2e.simulation import gpus


def deploy(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()], two=[gpus.l4(), gpus.l4()])
    lab.serve("model", tiny.times(2), replicas=4)


def test_each_freed_gpu_goes_to_the_successor_and_not_to_an_older_pending_pod(served):
    with served.other_tenant() as other:
        other.serve("waiting", tiny.times(3), replicas=2)
        other.wait_failure("waiting", "Unschedulable")
        old = served.pod_names("model")

        with keeps_serving(served, "model", at_least=3):
            served.edit("model", env=harmless_env())
            assert served.wait_ready("model", 180).available_replicas == 4

        assert not old & served.pod_names("model")
        assert [pod["spec"].get("nodeName") for pod in other.pods("waiting")] == [None, None]


@pytest.mark.long
def test_failing_edits_in_a_row_cost_one_replica_between_them(served):
    def has_run_with(limit):
        """With so little memory, it is either killed or never gets anywhere."""
        started = (pod["spec"]["containers"][0] for pod in served.pods("model") if pod["status"]["phase"] == "Running")
        return any(container["resources"]["limits"].get("memory") == limit for container in started)

    with keeps_serving(served, "model", at_least=3), policies.competing_pod(served, "pending"):
        for limit in ("14Mi", "17Mi", "19Mi"):
            served.edit("model", resources={"limits": {"memory": limit}})
            wait_until(f"a pod with {limit} to start", lambda limit=limit: has_run_with(limit))
        survivors = {pod["metadata"]["name"] for pod in served.pods("model") if is_serving(pod)}

        served.edit("model", resources=None)
        served.wait_ready("model")
    assert len(survivors & served.pod_names("model")) == 3


@pytest.mark.long
def test_a_bad_edit_during_a_scale_up_stops_one_pod_even_with_downtime_allowed(served):
    served.edit("model", replicas=1)
    await_pods(served, "server", 1)

    with statuses(served, "model") as seen:
        served.edit("model", replicas=4)
        time.sleep(1)  # the new pods exist, and do not serve yet
        served.edit("model", env=BAD_ENV)
        served.wait("model", lambda s: s.available_replicas >= 3)
        with keeps_serving(served, "model", at_least=3):
            served.edit("model", rollout={"allowDowntime": True})
            served.wait_failure("model", "DriverNotVisible")
            served.edit("model", rollout={"progressDeadlineSeconds": 1})
            served.wait("model", lambda s: s.condition("Stalled") and s.available_replicas == 4)
    assert "WaitingForDowntime" not in {reason_of(status) for status in seen if status.available_replicas > 1}

    served.edit("model", env=None, rollout={"allowDowntime": None, "progressDeadlineSeconds": None})
