"""The mix that `enginefleet plan` finds, and what it says when there is none."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from enginefleet.api.capacity import CapacityStatus, ClassUsage
from enginefleet.api.interface import CurvePoint, Speed
from enginefleet.api.names import GPU_PRICE_LABEL
from enginefleet.cli.main import main
from enginefleet.cli.plan.gpus import PodKind, room_for
from enginefleet.cli.plan.sizing import plan_load
from enginefleet.controller.decide.scaling.policy import HEADROOM
from enginefleet.kube.client import ApiError
from enginefleet.kube.kinds import INFERENCE_MODEL
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World

FAST, SLOW = A100.gpu_class, L4.gpu_class
PASS_MS, PRICES = {FAST: 2.5, SLOW: 10}, {FAST: 5, SLOW: 1}
# With so loose a target, a pod holds 98% of its speed: 392 and 98 requests a second.
LOOSE_MS = 10_000


def speed(pass_ms):
    point = CurvePoint(in_flight=1, latency_ms=pass_ms, requests_per_second=1000 / pass_ms)
    return Speed(requests_per_second=point.requests_per_second, basis="Steady", curve=[point])


def measured(slowdown=1, **spec):
    """A model with a speed and a price for each class. The L4 gives more for its price."""
    world = World({"a": [A100], "l": [L4], "m": [TOO_OLD]}, **spec)
    world.report("a", speed=speed(PASS_MS[FAST]))
    world.report("l", speed=speed(PASS_MS[SLOW]))
    classes = [ClassUsage(name=name, price_per_hour=price) for name, price in PRICES.items()]
    capacity = CapacityStatus(classes=classes, priced=True, slowdown=slowdown)
    return world.model.replace(status=world.status.replace(capacity=capacity))


def limits(most, least=1):
    return {"autoscaling": {"minReplicas": least, "maxReplicas": most, "targetLatencyMs": LOOSE_MS}}


def mix_of(plan):
    return {(entry.gpu_class, entry.price_per_hour): entry.pods for entry in plan.mix}


@pytest.fixture
def as_tenant(monkeypatch):
    def run(model, *flags):
        refusal = ApiError(403, "forbidden")
        kube = Mock(
            get=Mock(return_value=INFERENCE_MODEL.manifest({}) | model.to_json()), list=Mock(side_effect=refusal)
        )
        monkeypatch.setattr("enginefleet.cli.cluster.Kube", lambda *_: kube)
        return CliRunner().invoke(main, ["plan", "m", "-n", "team", *flags], catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("given", "load", "mix"),
    [
        ({}, 370, {(SLOW, 1): 4}),
        ({}, 400, {(SLOW, 1): 5}),
        ({"slowdown": 2}, 370, {(SLOW, 1): 8}),
        (limits(3), 450, {(FAST, 5): 1, (SLOW, 1): 1}),
        (limits(9, least=3), 1, {(SLOW, 1): 3}),
        ({"acceleratorSelector": {"preferredClasses": [FAST]}}, 50, {(FAST, 5): 1}),
    ],
)
def test_the_cheapest_mix_with_the_operators_headroom_and_the_models_limits(given, load, mix):
    plan = plan_load(measured(**given), load / HEADROOM, LOOSE_MS, None)
    assert (mix_of(plan), plan.problem, plan.notes) == (mix, None, [])
    assert plan.cost_per_hour == sum(price * pods for (_, price), pods in mix.items())
    assert plan.cost_per_million_requests == pytest.approx(plan.cost_per_hour / 3600 / (load / HEADROOM) * 1e6)


def test_a_cluster_limits_the_mix_and_its_labelled_nodes_have_their_own_price():
    room = {PodKind(SLOW): 1, PodKind(FAST): 4, PodKind(FAST, 0.5): 1}
    plan = plan_load(measured(), 450 / HEADROOM, LOOSE_MS, room)
    assert mix_of(plan) == {(FAST, 0.5): 1, (SLOW, 1): 1}


@pytest.mark.parametrize(
    ("given", "latency_ms", "room", "reason", "words"),
    [
        ({}, 2, None, "TooSlowForTarget", "no GPU class answers within 2 ms"),
        (limits(2), LOOSE_MS, None, "MaxReplicasReached", "at most; the cheapest mix needs maxReplicas: 11"),
        (limits(2), LOOSE_MS, {PodKind(SLOW): 3}, "MaxReplicasReached", "may have 2 pods, for 196 req/s at most"),
        (limits(2), LOOSE_MS, {PodKind(SLOW): 2}, "NoGpuForLoad", "hold only 196 req/s"),
        ({}, 5, {PodKind(SLOW): 50}, "NoGpuForLoad", "hold only 0 req/s"),
    ],
)
def test_why_no_mix_holds_a_load(given, latency_ms, room, reason, words):
    problem = plan_load(measured(**given), 1000, latency_ms, room).problem
    assert problem.reason == reason
    assert words in problem.message


def test_a_mix_that_only_just_holds_the_load_says_what_it_lacks():
    plan = plan_load(measured(**limits(9, least=2)), 94, LOOSE_MS, {PodKind(SLOW): 1})
    assert plan.problem is None
    assert ["to spare" in plan.notes[0], "minReplicas, which is 2" in plan.notes[1]] == [True, True]
    assert plan.unused_classes[FAST] == "none of its nodes can take a pod"


def test_only_whole_gpus_that_the_model_may_use_are_counted():
    nodes = {name: [L4, L4] for name in ("plain", "spot", "typo", "sliced", "cordoned", "tainted", "broken")}
    world = World(nodes | {"mixed": [A100, L4], "old": [TOO_OLD]})
    world.fail("broken", PERMANENT)
    for name, fields in {
        "spot": {"labels": {GPU_PRICE_LABEL: "0.25"}},
        "typo": {"labels": {GPU_PRICE_LABEL: "cheap"}},
        "sliced": {"allocatable": {"nvidia.com/gpu": 8000}},
        "cordoned": {"schedulable": False},
        "tainted": {"taints": ({"key": "theirs", "effect": "NoSchedule"},)},
    }.items():
        world.nodes[name] = replace(world.nodes[name], **fields)
    room = room_for([world.plan.placements[0].release], world.snapshot().fleet)
    assert room == {PodKind(SLOW): 7, PodKind(SLOW, 0.25): 2, PodKind(FAST): 1}


def test_the_text_names_the_classes_that_cannot_be_used(as_tenant):
    result = as_tenant(measured(), "--rate=20", "--latency-ms=8")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert lines[:2] == [
        "team/m 20 req/s, with a p99 within 8 ms",
        "GPU CLASS PODS LOAD/CAPACITY COST/HOUR COST/MILLION",
    ]
    assert lines[2].startswith("a100-sm80 1 20/")
    assert lines[2].endswith(" req/s 5 69.4")
    assert lines[3:] == [
        "l4-sm89 cannot be used: a request takes 10 ms even on an idle pod",
        "m60-sm52 cannot be used: it has no measured speed (UnsupportedSM)",
        "You may not read nodes, so GPUs are taken as unlimited, without price labels.",
    ]


def test_a_load_that_nothing_holds_exits_1_with_the_largest_mix(as_tenant):
    result = as_tenant(measured(**limits(2)), "--rate=1e9", "-o", "json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert "no mix holds this load" in result.stderr
    assert (report["latencyMs"], report["pods"], report["problem"]["reason"]) == (LOOSE_MS, 2, "MaxReplicasReached")


def test_a_plan_needs_a_latency_and_a_speed(as_tenant):
    assert "so give --latency-ms" in as_tenant(measured(), "--rate=1").stderr
    assert "no GPU class has a measured speed" in as_tenant(World().model, "--rate=1", "--latency-ms=9").stderr


@pytest.mark.parametrize("flag", ["--rate", "--latency-ms"])
@pytest.mark.parametrize("number", ["0", "-1", "nan", "inf", "1e300", "1e-300", "1,000", ""])
def test_a_bad_number_is_refused_before_the_cluster_is_asked(flag, number, monkeypatch):
    monkeypatch.delattr("enginefleet.cli.cluster.Kube")
    result = CliRunner().invoke(main, ["plan", "m", "--rate=1", f"{flag}={number}"])
    assert result.exit_code == 2
    assert f"Invalid value for '{flag}'" in result.stderr
