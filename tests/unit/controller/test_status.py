import json

from enginefleet.api.problem import Problem
from enginefleet.controller.decide.events import events_between
from enginefleet.controller.metrics import GAUGES, samples_of
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, L4, PERMANENT, TRANSIENT, World, alike, serving


def test_the_way_to_ready_and_its_events():
    world, told = World(alike(1), router={"enabled": False}), []
    for act in (
        lambda: world.report("n000", "Building", progress=10),
        lambda: world.report("n000", "Building", progress=60),
        lambda: world.report("n000"),
        lambda: world.add_pod("n000"),
        lambda: world.step(3600),
    ):
        before = world.status
        act()
        events = [event.reason for event in events_between(before, world.status)]
        told.append((world.status.state, world.status.gpu_classes[0].progress, events))
    assert told == [
        ("Building", 10, ["Compiling"]),
        ("Building", 60, []),
        ("RollingOut", None, ["EngineVerified", "RollingOut"]),
        ("Ready", None, ["Ready"]),
        ("Ready", None, []),
    ]


def test_a_failed_class_warns_once_while_the_other_serves_and_clears_when_mended():
    world = serving({"a": [A100], "l": [L4]}, ["a"], router={"enabled": False})
    before = world.status
    world.fail("l", PERMANENT)
    failed = world.status
    assert (world.verdict, failed.engines) == (("Degraded", "Ready", "Serving"), "1/2")
    assert (failed.last_failure_info.gpu_class, failed.last_failure_info.node) == ("l4-sm89", "l")
    assert [(event.type, event.reason) for event in events_between(before, failed)] == [("Warning", "AccuracyLoss")]
    world.step(3600)
    assert world.status == failed
    world.report("l")
    assert (world.status.state, world.status.last_failure_info) == ("Ready", None)


def test_what_needs_a_person_comes_before_what_is_retried():
    world = World({"a": [A100], "l": [L4]})
    world.fail("a", TRANSIENT)
    world.fail("l", PERMANENT)
    assert [failure.reason for failure in world.plan.failures] == ["AccuracyLoss", "GPUOutOfMemory"]


def test_no_fitting_node_is_pending_since_one_may_come():
    world = World({"a": [A100]}, acceleratorSelector={"products": ["L4"]})
    assert world.verdict == ("Pending", "Reconciling", "NoEligibleNodes")


def test_a_refused_object_is_never_ready():
    world = serving(alike(1), ["n000"])
    world.refusals = [Problem.of(Reason.INVALID_SPEC, "the Service is not ours")]
    world.step()
    assert world.verdict == ("Degraded", "Stalled", "InvalidSpec")


def failing_everywhere(count):
    world = World(alike(count))
    for node in world.nodes:
        world.fail(node, PERMANENT.replace(message=f"wrong on {node}", reason="MadeUpByAnAgent"))
    return world


def test_neither_status_nor_a_models_metrics_grow_with_the_fleet():
    def sizes(world):
        samples = samples_of(world.index)
        return len(json.dumps(world.status.to_json())), sum(name != "agent_up" for name, *_ in samples)

    assert sizes(failing_everywhere(10)) == sizes(failing_everywhere(40))


def test_metric_labels_are_unique_and_hold_no_free_text():
    world = failing_everywhere(2)
    series = [(name, labels) for name, labels, _ in samples_of(world.index)]
    assert len(set(series)) == len(series)
    assert all(len(labels) == len(GAUGES[name][0]) for name, labels in series)
    assert ("model_failure", ("team", "m", "a100-sm80", "Verify", "Unknown")) in series
    assert "MadeUp" not in str(series)
