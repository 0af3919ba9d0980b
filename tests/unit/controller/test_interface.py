"""A change that would break clients is warned of, or held."""

import pytest

from enginefleet.api.network import Interface
from enginefleet.controller.decide.interface import losses
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, alike

X = {"name": "x", "datatype": "FP32", "shape": [-1, 4]}
Y = X | {"name": "y"}


def interface(inputs=(X,), outputs=(Y,), batches=((1, 8),)):
    dynamic = [tensor["name"] for tensor in inputs if -1 in tensor["shape"]]
    profiles = [{name: {"min": [a, 4], "opt": [a, 4], "max": [b, 4]} for name in dynamic} for a, b in batches]
    return Interface(inputs=inputs, outputs=outputs, accepted_shapes=profiles)


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (interface(inputs=[X | {"name": "z"}]), ["the input x is gone", "the input z is now required"]),
        (interface(inputs=[X | {"datatype": "FP16"}]), ["the input x is now FP16, not FP32"]),
        (interface(outputs=[]), ["the output y is gone"]),
        (interface(outputs=[Y | {"shape": [-1, 5]}]), ["the output y now has the shape [-1, 5], not [-1, 4]"]),
        (interface(batches=[(1, 4)]), ["the input x no longer takes the shape [8, 4]"]),
        (interface(batches=[(2, 8)]), ["the input x no longer takes the shape [1, 4]"]),
        (interface(batches=[(1, 2), (6, 8)]), ["the input x no longer takes the shape [3, 4]"]),
        (interface(inputs=[X | {"shape": [1, 4]}]), ["the input x no longer takes the shape [8, 4]"]),
        (interface(batches=[(1, 2), (3, 16)]), []),
        (interface(inputs=[X, X | {"name": "z", "optional": True}], outputs=[Y, Y | {"name": "more"}]), []),
    ],
)
def test_what_clients_lose(after, lost):
    assert list(losses(interface(), after)) == lost


def warnings(cluster):
    return [event["reason"] for event in cluster.api.all(kinds.EVENT) if event["type"] == "Warning"]


def test_a_loss_rolls_out_with_one_warning_that_stays_until_the_next_revision():
    cluster = Cluster(alike(2)).serve().serve(build={"maxBatchSize": 4})
    assert cluster.status().interface_change.losses == ["the input x no longer takes the shape [8, 4]"]
    assert (warnings(cluster), cluster.reason()) == (["InterfaceChanged"], None)
    assert cluster.serve(build={"maxBatchSize": 16}).status().interface_change is None


def test_a_held_change_stops_no_pod_until_it_is_let_through():
    cluster = Cluster(alike(2)).serve(rollout={"holdOnInterfaceChange": True})
    pods = cluster.serving()
    cluster.edit(build={"maxBatchSize": 4})
    cluster.run(100)
    assert (cluster.serving(), cluster.reason(), warnings(cluster)) == (pods, "InterfaceChanged", ["InterfaceChanged"])
    assert cluster.status().condition("Stalled")
    assert ("model_failure", "InterfaceChanged") in cluster.alerts()
    assert not cluster.serve(rollout={"holdOnInterfaceChange": False}).serving() & pods


def test_a_preferred_class_that_does_not_exist_is_warned_of_with_those_that_do():
    cluster = Cluster(alike(1)).serve(acceleratorSelector={"preferredClasses": ["h100"]})
    assert A100.gpu_class in cluster.status().warnings[0].message
    assert warnings(cluster) == ["UnknownPreferredClass"]
