"""The number of pods that a model should have comes from the scaling package."""

from e2e.cluster.shell import REPOSITORY
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import alike


def test_only_scaling_reads_the_specs_replicas():
    sources = (REPOSITORY / "operator/enginefleet/controller").rglob("*.py")
    assert {path.parent.name for path in sources if "spec.replicas" in path.read_text()} == {"scaling"}


def test_pods_status_and_alerts_follow_autoscaling_and_not_the_specs_replicas():
    autoscaling = {"minReplicas": 2, "maxReplicas": 3, "targetLatencyMs": 1000}
    cluster = Cluster(alike(3)).serve(replicas=5, autoscaling=autoscaling)
    assert len(cluster.pods()) == 2
    assert cluster.status().condition("Ready").message == "2 of 2 replicas are available"
    assert cluster.alerts() == set()
