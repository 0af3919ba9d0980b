"""Placeholder pods ask an autoscaler only for nodes that the model can use."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, L4, TOO_OLD, alike


def placeholder_nodes(cluster):
    return [pod["spec"].get("nodeName") for pod in cluster.pods(role="placeholder")]


def test_placeholders_stay_off_gpus_that_are_not_selected_and_out_of_the_quota():
    cluster = Cluster(alike(2))
    cluster.set_quota(2)
    cluster.edit(replicas=9, acceleratorSelector={"products": ["H100"]})
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None, None]
    assert cluster.status().placeholders == 2
    assert "a100-sm80" in cluster.status().last_failure_info.message
    cluster.serve("sound", replicas=2)


@pytest.mark.parametrize("gpus", [[L4], [A100, TOO_OLD]])
def test_a_placeholder_leaves_a_new_node_that_turns_out_not_to_fit(gpus):
    cluster = Cluster({"without-gpus": []})
    cluster.edit(acceleratorSelector={"products": ["A100", "M60"]})
    cluster.run(30)
    cluster.add_node("new", gpus)
    cluster.api.change(kinds.POD, cluster.pods(role="placeholder")[0], {"spec": {"nodeName": "new"}})
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None]


def test_a_deleted_model_leaves_no_placeholder():
    cluster = Cluster({"without-gpus": []})
    cluster.edit()
    cluster.run(30)
    assert placeholder_nodes(cluster) == [None]
    cluster.api.delete(kinds.INFERENCE_MODEL, "team", "m")
    cluster.run(5)
    assert cluster.api.all(kinds.DEPLOYMENT) == []
