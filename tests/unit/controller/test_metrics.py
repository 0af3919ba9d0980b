"""The metrics of load and cost, and which alert's metric reports pods that autoscaling cannot have."""

from dataclasses import replace

import pytest

from enginefleet.api.capacity import CapacityStatus, ClassUsage, ScalingStep
from enginefleet.api.model_status import FailureInfo
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.metrics import GAUGES, samples_of
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, World, alike, serving

MODEL, CLASS = ("team", "m"), ("team", "m", "l4")
ALERTING = ("model_replicas_missing", "model_rollout_blocked", "model_wait_overdue")
PENDING = Problem.of(Reason.UNSCHEDULABLE, "no node fits", Stage.SCHEDULE)


def samples(least=2, problems=(), **status):
    """The samples of a model that is not ready and has two pods, while autoscaling wants five."""
    index = serving(alike(2), ["n000", "n001"]).index
    ((key, plan),) = index.plans.items()
    spec = plan.model.spec.replace(autoscaling=Autoscaling(min_replicas=least, max_replicas=9, target_latency_ms=250))
    index.plans[key] = replace(
        plan,
        model=plan.model.replace(spec=spec),
        status=plan.status.replace(conditions=[plan.status.conditions[0].replace(status="False")], **status),
        failures=[FailureInfo(**dict(problem)) for problem in problems],
        wanted_replicas=5,
    )
    return {(name, labels): value for name, labels, value in samples_of(index)}


def test_the_figures_are_in_base_units_and_what_was_not_measured_is_absent():
    used = {"capacity_per_second": 400, "requests_per_second": 100, "p99_ms": 80, "cost_per_hour": 1.8}
    used |= {"pods": 2, "cost_per_million_requests": 5}
    classes = [ClassUsage(name="l4", price_per_hour=0.9, **used), ClassUsage(name="t4", price_per_hour=1)]
    step = ScalingStep(time="1970-01-01T00:01:00Z", reason="ScaledUp", message="free text")
    found = samples(capacity=CapacityStatus(classes=classes, priced=True, slowdown=1.5, last_step=step, **used))
    figures = {"capacity_requests_per_second": 400, "load_requests_per_second": 100, "latency_p99_seconds": 0.08}
    figures |= {"cost_per_second": 0.0005, "cost_per_request": 5e-6}
    for prefix, labels in (("model", MODEL), ("class", CLASS)):
        assert {name: found[f"{prefix}_{name}", labels] for name in figures} == pytest.approx(figures)
    assert [found[f"model_{name}", MODEL] for name in ("latency_target_seconds", "slowdown_ratio", "priced")] == [
        0.25,
        1.5,
        1,
    ]
    assert found["model_last_scaling_timestamp_seconds", (*MODEL, "ScaledUp")] == 60
    assert found["class_pods", CLASS] == 2
    idle = {name for name, labels in found if labels == (*MODEL, "t4")}
    assert idle == {"class_pods", "class_capacity_requests_per_second", "class_cost_per_second"}
    assert all(len(labels) == len(GAUGES[name][0]) for name, labels in found)


@pytest.mark.parametrize(
    ("given", "alerting"),
    [
        ({}, {}),
        ({"least": 3, "problems": [PENDING]}, {"model_replicas_missing": 1}),
        ({"problems": [PENDING]}, {"model_rollout_blocked": 1}),
    ],
)
def test_only_the_minimum_of_an_autoscaled_model_must_be_there(given, alerting):
    assert {name: value for (name, _), value in samples(**given).items() if name in ALERTING} == alerting


def test_a_target_that_cannot_be_met_feeds_one_alert():
    world = World({"a": [A100]}, autoscaling={"maxReplicas": 9, "targetLatencyMs": 5})
    world.report("a", speed={"requestsPerSecond": 100, "basis": "Steady"})
    world.serve_from("a")
    world.step(30)
    alerting = [
        (name, labels[-2:]) for name, labels, _ in samples_of(world.index) if name in (*ALERTING, "model_failure")
    ]
    assert alerting == [("model_failure", ("Scale", "TooSlowForTarget"))]
