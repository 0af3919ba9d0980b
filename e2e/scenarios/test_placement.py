"""Which nodes hold a model."""

from e2e.cluster.shell import wait_until
from e2e.harness.lab import NODES
from e2e.models import tiny
from e2e.simulation import gpus


def test_a_model_is_held_where_it_runs_and_on_its_spare_nodes(lab):
    lab.hardware(**{node: [gpus.l4()] for node in NODES})
    lab.serve("double", tiny.times(2), placement={"spareNodes": 0})
    revision = lab.wait_ready("double").serving_revision

    def await_holding(count):
        def agree():
            labelled = {node for node in NODES if f"ready.enginefleet.dev/{revision}" in lab.labels(node)}
            with_files = {node for node in NODES if lab.cache(node, "revisions", revision).exists()}
            running = {pod["spec"].get("nodeName") for pod in lab.pods("double")}
            return running <= labelled == with_files and len(labelled) == count

        wait_until(f"{count} nodes to hold the model", agree)

    await_holding(1)
    lab.edit("double", replicas=2)  # the second pod has nowhere to go, until the set widens
    assert lab.wait_ready("double").available_replicas == 2
    await_holding(2)

    lab.edit("double", placement={"everywhere": True})
    await_holding(3)
    assert sorted(lab.engines(node)[0].origin for node in NODES) == ["Compiled", "Peer", "Peer"]

    lab.edit("double", replicas=1, placement={"everywhere": False, "spareNodes": 1})
    await_holding(2)
    assert lab.wait_ready("double").serving_revision == revision
