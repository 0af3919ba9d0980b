"""One replica on the cluster's one GPU."""

import pytest

from e2e.harness.changes import harmless_env
from e2e.harness.watches import keeps_serving
from e2e.models import tiny
from e2e.simulation import gpus


def deploy(lab):
    lab.hardware(one=[gpus.l4()])
    lab.serve("model", tiny.times(2))


@pytest.mark.long
def test_it_stops_only_when_allowed_and_only_for_a_successor_that_fits(served, monitor):
    with keeps_serving(served, "model", at_least=1):
        served.edit("model", env=harmless_env())
        served.wait("model", lambda s: s.condition("Stalled") and s.condition("Stalled").reason == "WaitingForDowntime")
        assert "WaitingForDowntime" in served.kubectl("get", "imodel/model").split()
        monitor.await_alert("RolloutBlocked", model="model", reason="WaitingForDowntime")

        served.edit("model", resources={"requests": {"memory": "900Gi"}}, rollout={"allowDowntime": True})
        assert "Insufficient memory" in " ".join(served.wait_failure("model", "Unschedulable").evidence)

    old = served.pod_names("model")
    served.edit("model", resources=None)
    served.wait_ready("model")
    assert not old & served.pod_names("model")
    served.edit("model", rollout={"allowDowntime": None})


@pytest.mark.long
def test_an_edit_while_its_node_is_cordoned_is_named(served, monitor):
    served.kubectl("cordon", "one")
    try:
        with keeps_serving(served, "model", at_least=1):
            served.edit("model", env=harmless_env(), rollout={"allowDowntime": True})
            assert "ncordon" in served.wait_failure("model", "WaitingForCapacity").remedy
            assert served.model("model").status.waiting.reason == "WaitingForCapacity"
            monitor.await_alert("RolloutBlocked", model="model", reason="WaitingForCapacity")
    finally:
        served.kubectl("uncordon", "one")
    served.wait_ready("model")
    served.edit("model", rollout={"allowDowntime": None})


@pytest.mark.long
def test_a_suspended_change_waits_and_going_back_builds_nothing(served):
    first = served.model("model").status.serving_revision
    (verified,) = served.engines("one", first)

    served.edit("model", suspend=True, triton={"instanceCount": 2})
    assert served.wait("model", lambda s: s.state == "Suspended").target_revision == first

    served.edit("model", suspend=False)
    status = served.wait("model", lambda s: s.condition("Stalled"))
    assert status.condition("Stalled").reason == "WaitingForDowntime"
    assert status.available_replicas == 1
    assert served.engines("one", status.target_revision)[0].origin == "Cache"

    served.edit("model", rollout={"allowDowntime": True})
    assert served.wait_ready("model").serving_revision == status.target_revision

    served.edit("model", triton=None)
    served.wait("model", lambda s: s.state == "Ready" and s.serving_revision == first)
    assert served.engines("one", first) == [verified]
