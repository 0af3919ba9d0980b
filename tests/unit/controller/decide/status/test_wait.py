"""Every wait has a name, and gets a remedy and an alert once it has lasted too long."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, L4


def cordoned(cluster):
    for node in ("a", "l"):
        cluster.cordon(node)
    cluster.edit(**fate("fine"))


def agents_down(cluster):
    for node in ("a", "l"):
        cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "system", f"agent-{node}"))
    cluster.edit(triton={"warmup": True})


@pytest.mark.parametrize(
    ("happen", "reason", "seconds"),
    [
        (cordoned, "WaitingForCapacity", 20),
        (lambda cluster: cluster.edit(acceleratorSelector={"products": ["L4"]}), "WaitingForCapacity", 20),
        (agents_down, "WaitingForAgent", 310),
    ],
)
def test_a_change_that_cannot_start_waits_and_then_fails_with_an_alert(happen, reason, seconds):
    cluster = Cluster({"a": [A100], "l": [L4]}).serve(replicas=2)
    happen(cluster)
    cluster.run(10)
    assert cluster.status().waiting.reason == reason
    assert cluster.reason() is None
    cluster.run(seconds - 10)
    assert cluster.reason() == reason
    assert [found for _, found in cluster.alerts()] == [reason]
    assert len(cluster.serving()) == 2
