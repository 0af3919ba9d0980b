"""When a change is deployed, and what keeps serving meanwhile."""

import pytest

from enginefleet.api.problem import Problem
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, L4, NO_GPU, PERMANENT, RUNTIME, World, alike, serving

FP16 = {"precision": "fp16"}


def deployed(world):
    return world.deployment()["spec"]["template"]["metadata"]["labels"]["enginefleet.dev/revision"]


def rolling(nodes, pods_on, **spec):
    world = serving(nodes, pods_on, **spec)
    world.edit(build=FP16)
    world.verify_everywhere()
    return world


def test_the_first_pods_start_with_the_first_engine():
    world = World(alike(3), replicas=3)
    assert world.deployment() is None
    world.report("n000")
    assert deployed(world) == world.status.target_revision


def test_a_rollout_starts_when_the_new_nodes_have_room_for_the_replicas():
    world = serving(alike(3), ["n000", "n001"])
    old = deployed(world)
    world.edit(build=FP16)
    world.report("n002")
    assert deployed(world) == old
    assert world.labelled(old) == ["n000", "n001", "n002"]
    world.report("n001")
    assert deployed(world) == world.status.target_revision
    assert world.status.serving_revision == old


@pytest.mark.parametrize(("fails_on", "holds"), [("a", True), ("idle", False)])
def test_a_failure_holds_the_rollout_only_on_a_class_that_serves(fails_on, holds):
    world = serving({"a": [A100] * 2, "idle": [L4] * 2}, ["a"])
    old = deployed(world)
    world.edit(build=FP16)
    world.fail(fails_on, PERMANENT)
    world.report("idle" if fails_on == "a" else "a")
    assert (deployed(world) == old) == holds
    assert world.verdict[1] == ("Stalled" if holds else "Reconciling")


@pytest.mark.parametrize("edit", [{"runtime": "absent"}, {"storageUri": "https://models.test/2.onnx"}])
def test_a_change_without_a_revision_leaves_pods_and_labels_alone(edit):
    world = serving(alike(1), ["n000"])
    before = world.deployment()
    world.edit(**edit)
    assert world.deployment() == before
    assert world.labelled(deployed(world)) == ["n000"]


def test_the_previous_revision_is_retained_and_going_back_builds_nothing():
    world = rolling(alike(2), ["n000"])
    old = world.status.serving_revision
    world.serve_from("n001")
    world.step(60)
    world.step()
    assert world.gpu_nodes["n000"].spec.retain == [old]
    assert world.labelled(old) == []
    world.edit(build={})
    assert deployed(world) == old
    assert world.compilers() == []
    assert world.object("Pod") is None


def test_suspend_holds_back_everything_but_replicas():
    world = serving(alike(2), ["n000"])
    old = deployed(world)
    world.edit(suspend=True, build=FP16, replicas=2)
    assert world.status.state == "Suspended"
    assert world.status.target_revision == old
    assert world.compilers() == []
    assert world.deployment()["spec"]["replicas"] == 2


def test_a_runtime_that_the_driver_cannot_run_leaves_the_serving_revision_its_nodes():
    world = serving(alike(2), ["n000"])
    old, newer = deployed(world), RUNTIME.replace(tensorrt_version="11.1.0.106")
    world.settings = world.settings.replace(runtimes={"default": newer})
    for node in world.nodes:
        gpus = [found.replace(problem=Problem.of(Reason.DRIVER_TOO_OLD, "old")) for found in world.agent(node).gpus]
        world.change_agent(node, runtime=newer, gpus=gpus)
    world.step()
    world.step()
    assert deployed(world) == old
    assert world.labelled(old) == ["n000", "n001"]
    assert world.labelled() == []
    assert world.assignment("n001").revision.name == old
    assert world.verdict == ("Degraded", "Stalled", "DriverTooOld")


def test_a_pod_that_failed_long_ago_keeps_no_revision_and_hides_no_shortage():
    world = serving({"a": [A100]}, ["a"])
    first = world.status.serving_revision
    world.add_pod("a", phase="Failed", ready=False)
    leftover = world.pods[-1]
    for size in (4, 5):
        world.edit(build={"maxBatchSize": size})
        world.verify_everywhere()
        world.serve_from("a")
        world.step(60)
    world.pods.append(leftover)
    world.edit(replicas=2)
    world.add_pod(unschedulable=NO_GPU)
    world.step(10)
    assert first not in world.plan.revisions
    assert world.status.last_failure_info.reason == "Unschedulable"
