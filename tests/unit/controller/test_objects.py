from copy import deepcopy
from dataclasses import replace

import pytest

from enginefleet.controller.decide.objects import has_drifted, must_be_replaced, stamped, surplus
from enginefleet.controller.views import Child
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
    live = deepcopy(stamped(desired))
    edit(live)
    assert has_drifted(desired, Child.parse(live)) == drifted


@pytest.mark.parametrize(
    ("asked", "stored", "drifted"),
    [("0.5", "500m", False), ("1024Mi", "1Gi", False), (2000, "2k", False), ("1e3", "1k", False), ("1G", "1Gi", True)],
)
def test_a_respelled_amount_is_no_drift(asked, stored, drifted):
    desired = wanted(serving(alike(1), ["n000"], resources={"requests": {"cpu": asked}}), "Deployment")
    live = deepcopy(stamped(desired))
    live["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] = stored
    assert has_drifted(desired, Child.parse(live)) == drifted


@pytest.mark.parametrize(("phase", "spent"), [("Bound", False), ("Released", True)])
def test_a_released_volume_is_replaced(world, phase, spent):
    desired = wanted(world, "PersistentVolume")
    assert must_be_replaced(desired, Child.parse(desired.body | {"status": {"phase": phase}})) == spent


@pytest.mark.parametrize(
    ("model_exists", "pods_exist", "kinds"),
    [
        (True, True, {"Service", "Deployment", "PodDisruptionBudget"}),
        (True, False, {"Service", "Deployment", "PodDisruptionBudget", "PersistentVolume", "PersistentVolumeClaim"}),
        (False, True, set()),
        (False, False, {"PersistentVolume"}),
    ],
)
def test_surplus_spares_what_is_mounted_and_what_is_not_ours(world, model_exists, pods_exist, kinds):
    live = {desired.key: Child.parse(desired.body) for desired in world.plan.objects}
    snapshot = replace(world.snapshot(), pods=world.pods if pods_exist else [])
    plans = [world.plan] if model_exists else []
    assert {kind.name for kind, *_ in surplus(live, (), plans, snapshot)} == kinds
    assert surplus(live, live.keys(), plans, snapshot) == []
