"""The objects that a model gets, and how they are repaired and removed."""

from copy import deepcopy

import pytest

from enginefleet.controller.decide.objects.drift import has_drifted, must_be_replaced, with_applied_hash
from enginefleet.controller.views import OwnedObject
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import alike, serving


@pytest.fixture
def world():
    return serving(alike(1), ["n000"])


def wanted(world, kind):
    return next(desired for desired in world.plan.objects if desired.kind.name == kind)


@pytest.mark.parametrize(
    ("edit", "drifted"),
    [
        (lambda live: None, False),
        (lambda live: live["spec"].update(progressDeadlineSeconds=600), False),
        (lambda live: live["metadata"]["labels"].update(theirs="x"), False),
        (lambda live: live["spec"].update(replicas=0), True),
        (lambda live: live["spec"]["template"]["spec"].pop("affinity"), True),
        (lambda live: live["spec"]["template"]["spec"]["containers"].append({"name": "extra"}), True),
        (lambda live: live["metadata"]["labels"].popitem(), True),
        (lambda live: live["metadata"]["annotations"].clear(), True),
    ],
)
def test_drift(world, edit, drifted):
    desired = wanted(world, "Deployment")
    live = deepcopy(with_applied_hash(desired))
    edit(live)
    assert has_drifted(desired, OwnedObject.parse(live)) == drifted


@pytest.mark.parametrize(
    ("asked", "stored", "drifted"),
    [("0.5", "500m", False), ("1024Mi", "1Gi", False), (2000, "2k", False), ("1e3", "1k", False), ("1G", "1Gi", True)],
)
def test_a_normalised_quantity_is_no_drift(asked, stored, drifted):
    desired = wanted(serving(alike(1), ["n000"], resources={"requests": {"cpu": asked}}), "Deployment")
    live = deepcopy(with_applied_hash(desired))
    live["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] = stored
    assert has_drifted(desired, OwnedObject.parse(live)) == drifted


@pytest.mark.parametrize(("phase", "spent"), [("Bound", False), ("Released", True)])
def test_a_released_volume_is_replaced(world, phase, spent):
    desired = wanted(world, "PersistentVolume")
    assert must_be_replaced(desired, OwnedObject.parse(desired.body | {"status": {"phase": phase}})) == spent


def test_a_deleted_models_volume_and_files_stay_until_its_pods_have_gone():
    cluster = Cluster(alike(1)).serve()
    cluster.api.delete(kinds.INFERENCE_MODEL, "team", "m")
    cluster.run(1)
    assert cluster.holding() == {"n000"}
    cluster.run(10)
    assert cluster.holding() == set()
    assert cluster.api.all(kinds.VOLUME) == []


@pytest.mark.parametrize("labels", [{}, {"enginefleet.dev/model": "m"}])
def test_a_pod_that_borrows_our_labels_stops_no_clean_up_and_is_no_replica(labels):
    cluster = Cluster(alike(2)).serve()
    metadata = {"namespace": "team", "name": "impostor", "labels": {"enginefleet.dev/role": "server"} | labels}
    cluster.api.create(kinds.POD, {"metadata": metadata, "spec": {"containers": [{}]}})
    for count in (1, None):
        reservation = count and {"resource": "nvidia.com/gpu", "count": count}
        cluster.api.merge(
            kinds.GPU_NODE, "", "n001", {"status": {"runtimes": {"default": {"reservation": reservation}}}}
        )
        cluster.run(10)
        assert len(cluster.api.list(kinds.POD, label_selector="enginefleet.dev/role in (holder)")) == (count or 0)
    assert cluster.status().replicas == 1
    assert cluster.api.get(kinds.POD, "team", "impostor")


def test_new_pods_start_after_the_pvc_was_deleted():
    cluster = Cluster(alike(2)).serve()
    before = cluster.serving()
    cluster.api.delete(kinds.CLAIM, "team", cluster.status().serving_revision)
    cluster.edit(replicas=2)
    cluster.run(10)
    assert before < cluster.serving()


def test_a_variable_given_twice_or_named_home_is_applied_once():
    env = [{"name": "HOME", "value": "/tmp/mine"}, {"name": "A", "value": "1"}, {"name": "A", "value": "2"}]
    template = serving(alike(1), ["n000"], env=env).deployment()["spec"]["template"]
    assert template["spec"]["containers"][0]["env"][::3] == [env[0], env[2]]
