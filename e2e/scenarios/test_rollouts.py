"""Changes made while clients send requests, with no spare GPU."""

import pytest

from e2e.cluster.shell import wait_until
from e2e.harness.changes import BAD_ENV, change_everything, harmless_env
from e2e.harness.watches import keeps_serving, statuses
from e2e.models import tiny
from e2e.simulation import gpus


@pytest.mark.long
def test_no_request_fails_over_a_change_a_failed_change_and_a_runtime_upgrade(lab, reinstall):
    tallies = change_everything(lab)
    for protocol, tally in tallies.items():
        assert tally.failures == [], protocol
        assert set(tally.factors) == {2, 3}, protocol


@pytest.mark.long
def test_pods_that_fail_to_load_are_replaced_by_the_last_good_release(lab):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    lab.serve("double", tiny.times(2), replicas=2, rollout={"progressDeadlineSeconds": 8})
    good = lab.wait_ready("double").serving_revision

    lab.edit("double", env=BAD_ENV)

    def is_restored(status):
        assert status.available_replicas >= 1
        return status.condition("Stalled") and status.history.failed_rollout and status.available_replicas == 2

    status = lab.wait("double", is_restored)
    assert status.state == "Degraded"
    assert status.serving_revision == good
    assert status.last_failure_info.reason == "DriverNotVisible"
    assert "RolledBack" in [event["reason"] for event in lab.events("double")]

    lab.edit("double", env=None)
    lab.wait("double", lambda s: s.state == "Ready")


@pytest.mark.long
def test_the_only_pod_is_not_stopped_for_a_gpu_that_another_tenant_is_giving_up(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    lab.serve("double", tiny.times(2), rollout={"allowDowntime": True})
    with lab.other_tenant() as other:
        # Without a router, a pod takes its whole drain to stop.
        other.serve("leaving", tiny.times(3), rollout={"drainSeconds": 25}, router={"enabled": False})
        other.wait_ready("leaving")
        lab.wait("double", lambda status: status.state == "Ready" and not status.history.roll)
    with keeps_serving(lab, "double", at_least=1), statuses(lab, "double") as seen:
        lab.edit("double", env=harmless_env())
        waiting = lab.wait("double", lambda s: s.waiting and s.waiting.reason == "WaitingForStoppingPod").waiting
        lab.wait("double", lambda status: status.state == "Ready" and not status.history.roll)
    assert waiting.message == "a GPU (l4-sm89) on one is coming free: another namespace's pod is stopping"
    assert not any(status.last_failure_info or status.history.handover for status in seen)


@pytest.mark.long
def test_kubectl_scale_and_an_autoscaler_are_not_fought(lab):
    lab.hardware(one=[gpus.a100()], two=[gpus.l4(), gpus.l4()])
    lab.serve("double", tiny.times(2), replicas=0, acceleratorSelector={"preferredClasses": ["a100-sxm4-40gb-sm80"]})
    lab.wait("double", lambda s: s.engines == "2/2")
    engines = lab.engines("one") + lab.engines("two")

    lab.kubectl("scale", "imodel/double", "--replicas=1")
    lab.wait_ready("double")
    assert [pod["spec"]["nodeName"] for pod in lab.pods("double")] == ["one"]

    # The real HPA controller raises a target to its minimum without any metric.
    lab.kubectl("autoscale", "imodel/double", "--min=3", "--max=4")
    lab.wait("double", lambda s: s.available_replicas == 3)
    assert lab.model("double").spec.replicas == 3
    assert lab.engines("one") + lab.engines("two") == engines
    allowed = ("get", "pdb/double", "-o=jsonpath={.status.disruptionsAllowed}")
    wait_until("the budget to allow one eviction", lambda: lab.kubectl(*allowed) == "1")


@pytest.mark.long
def test_a_model_whose_routers_cannot_start_serves_without_them(lab, reinstall):
    reinstall({"router": {"image": "localhost/missing:1"}})
    lab.hardware(one=[gpus.l4()])
    lab.serve("alone", tiny.times(2))
    assert "straight to the Triton pods" in lab.wait_ready("alone").condition("Ready").message
    assert lab.infer("alone", tiny.X).tolist() == [[2, 4, 6, 8]]
    reinstall()
    lab.wait("alone", lambda status: status.condition("Ready").message == "1 of 1 replicas are available")
    assert lab.kubectl("get", "service/alone", "-o=jsonpath={.spec.selector.enginefleet\\.dev/role}") == "router"
