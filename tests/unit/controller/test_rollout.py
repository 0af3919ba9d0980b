from dataclasses import replace

import pytest

from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.model import hold_model
from enginefleet.controller.metrics import samples_of
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, L4, NO_GPU, PERMANENT, RUNTIME, World, alike, serving

FP16 = {"precision": "fp16"}
CRASH = ("enginefleet: EngineVersionMismatch: this image has another TensorRT",)


def deployed(world):
    return world.object("Deployment", "m")["spec"]["template"]["metadata"]["labels"]["enginefleet.dev/revision"]


def max_unavailable(world):
    return world.object("Deployment", "m")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"]


def rolling(nodes, pods_on, **spec):
    world = serving(nodes, pods_on, **spec)
    world.edit(build=FP16)
    world.verify_everywhere()
    return world


def test_the_first_pods_start_with_the_first_engine():
    world = World(alike(3), replicas=3)
    assert world.object("Deployment", "m") is None
    world.report("n000")
    assert deployed(world) == world.status.target_revision


def test_a_roll_starts_when_the_new_nodes_can_carry_the_replicas():
    world = serving(alike(3), ["n000", "n001"])
    old = deployed(world)
    world.edit(build=FP16)
    world.report("n002")
    assert (deployed(world), world.labelled(old)) == (old, ["n000", "n001", "n002"])
    world.report("n001")
    assert (deployed(world), max_unavailable(world)) == (world.status.target_revision, 0)
    assert world.status.serving_revision == old


@pytest.mark.parametrize(("fails_on", "holds"), [("a", True), ("idle", False)])
def test_a_failure_holds_the_roll_only_on_a_class_that_serves(fails_on, holds):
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
    before = world.object("Deployment", "m")
    world.edit(**edit)
    assert (world.object("Deployment", "m"), world.labelled(deployed(world))) == (before, ["n000"])


@pytest.mark.parametrize(
    ("replicas", "allow_downtime", "expected", "reason"),
    [(3, False, 1, "RollingOut"), (1, False, 0, "WaitingForDowntime"), (1, True, 1, "RollingOut")],
)
def test_without_a_spare_gpu(replicas, allow_downtime, expected, reason):
    world = rolling(alike(replicas), list(alike(replicas)), rollout={"allowDowntime": allow_downtime})
    world.add_pod(unschedulable=NO_GPU)
    assert max_unavailable(world) == 0
    world.step(10)
    assert (max_unavailable(world), world.verdict[2]) == (expected, reason)


def test_a_fix_replaces_the_broken_pod_without_asking_for_downtime():
    world = rolling(alike(2), ["n000", "n001"])
    del world.pods[1]
    world.add_pod("n001", ready=False, complaints=CRASH)
    world.edit(env=[{"name": "FIXED", "value": "1"}])
    world.add_pod(unschedulable=NO_GPU)
    world.step(10)
    assert max_unavailable(world) == 1


def test_a_roll_that_the_scheduler_cannot_place_says_so_at_the_deadline():
    world = rolling(alike(2), ["n000"])
    world.add_pod(unschedulable="0/2 nodes are available: 2 Insufficient memory.")
    world.step(599)
    assert world.status.last_failure_info is None
    world.step(1)
    assert (world.verdict, max_unavailable(world)) == (("Degraded", "Reconciling", "Unschedulable"), 0)


def test_failing_pods_are_replaced_by_the_last_good_release_until_a_retry():
    world = rolling(alike(2), ["n000"])
    good, bad = world.status.serving_revision, deployed(world)
    world.add_pod("n001", ready=False, complaints=CRASH)
    world.step(600)
    assert deployed(world) == bad
    world.step(1)
    assert deployed(world) == good
    world.serve_from("n000")
    world.edit(replicas=2)
    assert (deployed(world), world.verdict) == (good, ("Degraded", "Stalled", "EngineVersionMismatch"))
    world.annotate(RETRY_ANNOTATION, "1")
    assert deployed(world) == bad


def test_a_slow_roll_that_makes_progress_is_not_undone():
    world = rolling(alike(4), ["n000", "n001"])
    world.step(500)
    world.add_pod("n002")
    world.add_pod("n003", ready=False)
    world.step(500)
    assert deployed(world) == world.status.target_revision


def test_the_previous_revision_is_retained_and_going_back_builds_nothing():
    world = rolling(alike(2), ["n000"])
    old = world.status.serving_revision
    world.serve_from("n001")
    world.step()
    assert (world.gpu_nodes["n000"].spec.retain, world.labelled(old)) == ([old], [])
    world.edit(build={})
    assert (deployed(world), world.compilers(), world.object("Pod")) == (old, [], None)


def test_suspend_holds_back_everything_but_replicas():
    world = serving(alike(2), ["n000"])
    old = deployed(world)
    world.edit(suspend=True, build=FP16, replicas=2)
    assert (world.status.state, world.status.target_revision, world.compilers()) == ("Suspended", old, [])
    assert world.object("Deployment", "m")["spec"]["replicas"] == 2


def test_a_last_pod_that_fails_undoes_the_roll_too():
    world = rolling(alike(2), ["n000", "n001"])
    good = world.status.serving_revision
    world.add_pod("n000")
    stopping = world.pods[1].metadata.replace(deletion_timestamp=world.now)
    world.pods[:2] = [replace(world.pods[1], metadata=stopping)]
    world.add_pod(unschedulable=NO_GPU)
    assert world.status.serving_revision == good
    world.pods = [world.pods[1]]
    world.add_pod("n001", ready=False, complaints=CRASH)
    world.step(601)
    assert (deployed(world), world.status.serving_revision) == (good, good)


def test_a_runtime_that_the_driver_cannot_run_leaves_the_serving_revision_its_nodes():
    world = serving(alike(2), ["n000"])
    old, newer = deployed(world), RUNTIME.replace(tensorrt_version="11.1.0.106")
    world.settings = world.settings.replace(runtimes={"default": newer})
    for node in world.nodes:
        gpus = [found.replace(problem=Problem.of(Reason.DRIVER_TOO_OLD, "old")) for found in world.agent(node).gpus]
        world.change_agent(node, runtime=newer, gpus=gpus)
    world.step()
    world.step()
    assert (deployed(world), world.labelled(old), world.labelled()) == (old, ["n000", "n001"], [])
    assert world.assignment("n001").revision.name == old
    assert world.verdict == ("Degraded", "Stalled", "DriverTooOld")


def test_a_blocked_roll_is_measured_though_every_replica_answers():
    def blocked():
        return [labels for name, labels, _ in samples_of(world.snapshot(), [world.plan]) if "blocked" in name]

    world = rolling(alike(1), ["n000"])
    assert blocked() == []
    world.add_pod(unschedulable=NO_GPU)
    world.step(10)
    assert blocked() == [("team", "m", "WaitingForDowntime")]


def test_a_spec_that_cannot_be_planned_keeps_its_pods_and_says_so():
    world = serving(alike(1), ["n000"])
    plan = hold_model(world.model, Problem.of(Reason.UNKNOWN, "cannot act"), world.snapshot())
    assert plan.objects == world.plan.objects
    assert (plan.status.state, plan.status.condition("Ready").message) == ("Degraded", "cannot act")


def test_a_pod_that_failed_long_ago_keeps_no_revision_and_hides_no_shortage():
    world = serving({"a": [A100]}, ["a"])
    first = world.status.serving_revision
    world.add_pod("a", phase="Failed", ready=False)
    leftover = world.pods[-1]
    for size in (4, 5):
        world.edit(build={"maxBatchSize": size})
        world.verify_everywhere()
        world.serve_from("a")
    world.pods.append(leftover)
    world.edit(replicas=2)
    world.add_pod(unschedulable=NO_GPU)
    world.step(10)
    assert first not in world.plan.revisions
    assert world.status.last_failure_info.reason == "Unschedulable"
