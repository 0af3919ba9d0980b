"""A model's state, failures, warnings and events."""

import json

from enginefleet.api.problem import Problem
from enginefleet.api.termination import TerminationMessage
from enginefleet.controller.decide.status.events import events_between
from enginefleet.controller.metrics import GAUGES, samples_of
from enginefleet.diagnosis import Reason
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, L4, PERMANENT, TRANSIENT, World, alike, serving


def test_a_new_model_reports_each_state_and_event_until_it_is_ready():
    world, reported = World(alike(1), router={"enabled": False}), []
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
        reported.append((world.status.state, world.status.gpu_classes[0].progress, events))
    assert reported == [
        ("Building", 10, ["Compiling"]),
        ("Building", 60, []),
        ("RollingOut", None, ["EngineVerified", "RollingOut"]),
        ("Ready", None, ["Ready"]),
        ("Ready", None, []),
    ]


def test_a_failed_class_warns_once_while_the_other_serves_and_clears_when_fixed():
    world = serving({"a": [A100], "l": [L4]}, ["a"], router={"enabled": False})
    before = world.status
    world.fail("l", PERMANENT)
    failed = world.status
    assert world.verdict == ("Degraded", "Ready", "Serving")
    assert failed.engines == "1/2"
    assert failed.last_failure_info.gpu_class == "l4-sm89"
    assert failed.last_failure_info.node == "l"
    assert [(event.type, event.reason) for event in events_between(before, failed)] == [("Warning", "AccuracyLoss")]
    world.step(3600)
    assert world.status == failed
    world.report("l")
    assert world.status.state == "Ready"
    assert world.status.last_failure_info is None


def test_what_needs_a_person_comes_before_what_is_retried():
    world = World({"a": [A100], "l": [L4]})
    world.fail("a", TRANSIENT)
    world.fail("l", PERMANENT)
    assert [failure.reason for failure in world.plan.failures] == ["AccuracyLoss", "GPUOutOfMemory"]


def test_no_fitting_node_is_pending_since_one_may_come():
    world = World({"a": [A100]}, acceleratorSelector={"products": ["L4"]})
    assert world.verdict == ("Pending", "Reconciling", "NoEligibleNodes")


def test_a_model_with_a_refused_object_is_not_ready():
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


def test_a_revision_is_reported_once_however_many_classes_build_it_and_whatever_follows_it():
    cluster = Cluster({"a": [A100], "l": [L4]}).serve(replicas=2)
    for uri in ("https://models.test/next.onnx", "https://models.test/last.onnx"):
        cluster.origin.put(uri, content=uri)
        cluster.edit(storageUri=uri)
        cluster.run(200)
    reported = [(event["reason"], event["message"]) for event in cluster.api.all(kinds.EVENT)]
    verified = [message for reason, message in reported if reason == "EngineVerified"]
    assert len(verified) == 3
    assert len(reported) == len(set(reported))
    assert all("a100-sm80, l4-sm89" in message for message in verified)


def test_a_crash_that_a_restart_has_hidden_is_reported_for_an_hour():
    cluster = Cluster({"a": [A100]}).serve()
    (pod,) = cluster.pods()
    message = TerminationMessage(
        stage="Load", reason="IllegalMemoryAccess", message="Triton was stopped", evidence=["error 700"]
    )
    ended = {"exitCode": 1, "message": message.line(), "finishedAt": cluster.api.stamp()}
    container = {"name": "triton", "ready": True, "lastState": {"terminated": ended}}
    cluster.api.change(kinds.POD, pod, {"status": {"containerStatuses": [container]}})
    cluster.run(3500)
    (warning,) = cluster.status().warnings
    assert warning.reason == "IllegalMemoryAccess"
    assert cluster.status().state == "Ready"
    assert all(part in warning.message for part in (pod["metadata"]["name"], "error 700", "dmesg"))
    assert [event["reason"] for event in cluster.api.all(kinds.EVENT)].count("IllegalMemoryAccess") == 1
    assert cluster.alerts() == {("model_restarted", "IllegalMemoryAccess")}
    cluster.run(200)
    assert cluster.status().warnings is None
    assert cluster.alerts() == set()
