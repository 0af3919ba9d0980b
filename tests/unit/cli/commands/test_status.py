"""The text and JSON of `enginefleet status`."""

import json
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from rich.console import Console

from enginefleet.api.calibration import Loss
from enginefleet.api.capacity import CapacityStatus, ClassUsage, ScalingStep
from enginefleet.api.interface import Speed
from enginefleet.api.model import ModelFormat
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.api.spec.tuning import Tuning
from enginefleet.api.tuning import ClassTuning, SearchLimits, SearchProgress, Setting, Trial
from enginefleet.cli.commands.explain import build_report
from enginefleet.cli.commands.status import render, status
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World, gpu, serving


def lines(*models, width=160, **options):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(render(models, **options))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_each_class_has_a_row_and_users_text_stays_text():
    world = World({"a": [A100], "l": [L4], "m": [TOO_OLD], "t": [gpu("Tesla T4", 75)]})
    world.report(
        "a",
        build_seconds=41.5,
        relative_error=0.0012,
        latency_milliseconds=2.5,
        speed={"requestsPerSecond": 400, "basis": "Brief"},
    )
    world.report("l", "Building", progress=47, message="[/red] timing")
    world.fail("t", PERMANENT)
    assert lines(world.model) == [
        "team/m Building 1 of 3 nodes hold the revision; 0 of 1 replicas are available",
        "GPU CLASS STATE NODES BUILD ERROR LATENCY SPEED NOTE",
        "a100-sm80 Ready 1/1 41.5 s 1.2e-03 2.5 ms 400 req/s",
        "l4-sm89 Building 0/1 ####...... 47% [/red] timing",
        "m60-sm52 Skipped 0/0 UnsupportedSM",
        "t4-sm75 Failed 0/1 AccuracyLoss",
        "GPU CLASS PODS CAPACITY COST/HOUR",
        "a100-sm80 0 0 req/s 0",
        "Costs are in GPU hours, since no GPU has a price.",
        "May be called by: namespace team",
        "AccuracyLoss: see `enginefleet explain m -n team`",
    ]


def test_it_says_what_the_engines_were_compared_with_and_what_was_not_checked():
    world = World({"a": [A100], "l": [L4]})
    world.report("a", compared_with="The [b]original[/b]", real_samples=False)
    world.report("l", compared_with="The [b]original[/b]", real_samples=False, not_checked="The max shapes")
    assert lines(world.model)[-3:-1] == [
        "Compared with: The [b]original[/b] (on no real samples)",
        "Not checked, on l4-sm89: The max shapes",
    ]


def test_a_cosine_and_an_agreement_reach_the_status_only_where_they_were_measured():
    world = World({"a": [A100], "l": [L4]})
    world.report("a", compared_with="The original", relative_error=0.001)
    world.report("l", compared_with="The original", relative_error=0.17, cosine=0.985, top_class_agreement=0.97)
    assert "Loss, on l4-sm89: relative error 0.17, cosine 0.985, top class agreement 0.97" in lines(world.model)
    assert ["cosine" in entry.to_json() for entry in world.status.gpu_classes] == [False, True]


def test_each_class_has_its_speed_and_a_doubtful_one_is_marked():
    world = World({"a": [A100], "l": [L4]})
    world.report("a", speed=Speed(requests_per_second=1250, basis="Steady"))
    assert not any("*" in line for line in lines(world.model))
    world.report("l", speed=Speed(requests_per_second=0.5, basis="BusyGpu"))
    assert lines(world.model)[2:5] == [
        "a100-sm80 Ready 1/1 1250 req/s",
        "l4-sm89 Ready 1/1 0.5 req/s*",
        "* Timed on a GPU that was serving, so perhaps too low",
    ]


def with_status(model, **fields):
    return model.replace(status=model.status.replace(**fields))


def test_it_says_which_request_was_timed():
    model = serving({"a": [A100], "l": [L4]}, ["a"]).model

    def shapes(*timed):
        speeds = [Speed(requests_per_second=9, basis="Steady", shape=shape) for shape in timed]
        classes = [entry.replace(speed=speed) for entry, speed in zip(model.status.gpu_classes, speeds, strict=True)]
        return [line for line in lines(with_status(model, gpu_classes=classes)) if line.startswith("Speed")]

    assert shapes("ids 1x128", "ids 1x128") == ["Speed measured with: ids 1x128"]
    assert shapes("ids 1x128", "ids 1x64")[1] == "Speed measured with, on l4-sm89: ids 1x64"


def test_load_and_cost_fit_80_columns():
    used = {"pods": 12, "capacity_per_second": 14400.4, "requests_per_second": 11250, "p99_ms": 41.26}
    used |= {"cost_per_hour": 44.04, "cost_per_million_requests": 1.0874}
    classes = [
        ClassUsage(name="a100-sxm4-40gb-sm80", price_per_hour=3.67, **used),
        ClassUsage(name="t4-sm75", price_per_hour=0.35, not_chosen="[b]too slow[/b]"),
    ]
    step = ScalingStep(time="2026-01-15T12:00:00Z", reason="ScaledUp", message="from 9 to 12 pods")
    capacity = CapacityStatus(classes=classes, priced=True, slowdown=1.42, last_step=step, **used)
    _, *shown, last_step = lines(World().model.replace(status=ModelStatus(capacity=capacity)), width=80)
    assert shown == [
        "GPU CLASS PODS LOAD/CAPACITY P99 COST/HOUR COST/MILLION",
        "a100-sxm4-40gb-sm80 12 11250/14400 req/s 41.3 ms 44 1.09",
        "t4-sm75 0 0 req/s 0",
        "total 12 11250/14400 req/s 41.3 ms 44 1.09",
        "Capacity allows for requests that take 1.42 times as long as those timed.",
        "t4-sm75 is not chosen: [b]too slow[/b]",
    ]
    assert last_step.startswith("Last step, at 2026-01-1")
    assert last_step.endswith("ScaledUp: from 9 to 12 pods")


def test_without_load_or_prices_there_is_capacity_and_gpu_hours():
    used = {"pods": 2, "capacity_per_second": 0.5, "cost_per_hour": 2}
    capacity = CapacityStatus(classes=[ClassUsage(name="l4-sm89", price_per_hour=1, **used)], **used)
    assert lines(World().model.replace(status=ModelStatus(capacity=capacity)))[1:] == [
        "GPU CLASS PODS CAPACITY COST/HOUR",
        "l4-sm89 2 0.5 req/s 2",
        "Costs are in GPU hours, since no GPU has a price.",
    ]


@pytest.mark.parametrize(
    ("replicas", "note"),
    [
        (1, "Autoscaling wants 7 pods (2 to 9), for a p99 within 100 ms"),
        (0, "Autoscaling starts no pod while `replicas` is 0"),
    ],
)
def test_the_pods_of_an_autoscaled_model_are_the_operators_choice(replicas, note):
    model = with_status(World().model, desired_replicas=7)
    autoscaling = Autoscaling(min_replicas=2, max_replicas=9, target_latency_ms=100)
    model = model.replace(spec=model.spec.replace(replicas=replicas, autoscaling=autoscaling))
    assert note in lines(model)
    assert note in build_report(model, [], None, None).notes


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {
                "canary": {
                    "release": "b2",
                    "revision": "m-2",
                    "trafficPercent": 9,
                    "replicas": 2,
                    "availableReplicas": 1,
                }
            },
            "The canary is release b2",
        ),
        ({"interfaceChange": {"revision": "m-2", "losses": ["[b]x[/b] is gone"]}}, "may break: [b]x[/b] is gone"),
        ({"warnings": [{"reason": "UnknownPreferredClass", "message": "no h100"}]}, "Warning: no h100"),
        ({"observedGeneration": -1}, "has not yet seen the latest change"),
    ],
)
def test_what_status_and_explain_both_say(fields, words):
    model = World().model
    assert words not in "".join(lines(model))
    model = model.replace(status=ModelStatus.model_validate(model.status.to_json() | fields))
    account = build_report(model, [], None, None)
    assert words in "".join(lines(model))
    assert words.removeprefix("Warning: ") in "".join(account.warnings + account.notes)


@pytest.mark.parametrize(
    ("difference", "cell", "words"),
    [
        ({"relativeError": 0.5, "output": "[b]y", "example": "3 in place of 2"}, "0.5", "0.5 in output '[b]y' (3 in"),
        ({"relativeError": 0.5, "notCompared": "model.py changed"}, "0.5+", "0.5; not compared: model.py changed"),
        ({"mismatch": "output 'y' has NaN"}, "mismatch", "output 'y' has NaN"),
        ({"notCompared": "no request fits"}, "unknown", "not compared: no request fits"),
    ],
)
def test_a_canary_stands_beside_the_serving_release(difference, cell, words):
    releases = [
        {"release": "a1", "pods": 4, "trafficPercent": 90, "requests": 9000, "errors": 0, "p50Ms": 2.5, "p99Ms": 11},
        {"release": "b2", "pods": 1, "trafficPercent": 10, "requests": 3, "errors": 1},
    ]
    canary = {"release": "b2", "revision": "m-2", "trafficPercent": 10, "replicas": 1, "availableReplicas": 1}
    canary |= {"releases": releases, "difference": {"release": "b2", "baseline": "a1", **difference}}
    model = World().model
    model = model.replace(status=ModelStatus.model_validate(model.status.to_json() | {"canary": canary}))
    shown = lines(model)
    table = shown[shown.index("RELEASE ROLE PODS SHARE REQUESTS ERRORS P50 P99 DIFFERENCE") :]
    assert table[1:3] == ["a1 serving 4 90% 9000 0 2.5 ms 11 ms", f"b2 canary 1 10% 3 1 (33.3%) - - {cell}"]
    assert words in "".join(shown)
    assert words in "".join(build_report(model, [], None, None).notes)
    assert "m-2" not in "".join(shown)


def test_a_watch_in_json_prints_a_line_for_each_change(monkeypatch):
    world = World({"a": [A100]})
    before = world.model.to_json()
    world.report("a")
    kube = Mock(get=Mock(side_effect=[before, before, world.model.to_json(), KeyboardInterrupt]))
    monkeypatch.setattr("enginefleet.cli.cluster.Kube", lambda *_: kube)
    monkeypatch.setattr("time.sleep", lambda _: None)
    printed = CliRunner().invoke(status, ["m", "--watch", "-o", "json"]).stdout.splitlines()
    assert [json.loads(line)["models"][0]["engines"] for line in printed] == ["0/1", "1/1"]


def test_before_there_is_anything_to_show():
    model = World().model
    assert lines() == ["No models found."]
    assert lines(model.replace(status=type(model.status)())) == ["team/m Pending the operator has not seen it yet"]


def test_the_trials_of_each_class_are_shown_on_request():
    ordinary = Setting(max_batch_size=8, instance_count=1, max_queue_delay_microseconds=0)
    faster = ordinary.replace(precision="int8", instance_count=2, max_queue_delay_microseconds=500)
    loss = Loss(relative_error=0.02, cosine=0.99951, top_class_agreement=0.985)
    trials = [
        Trial(setting=faster, requests_per_second=1234.5, p99_ms=9.87, loss=loss, memory_mib=900, verdict="won"),
        Trial(setting=ordinary.replace(precision="fp8"), verdict="output '[red]' is wrong"),
    ]
    record = ClassTuning(
        name="l4-sm89",
        state="Tuned",
        message="twice as fast",
        progress=SearchProgress(trials=trials),
        limits=SearchLimits(),
        subject="s",
    )
    model = World({"l": [L4]}).model
    model = model.replace(status=model.status.replace(tuning=[record]))
    assert lines(model)[-1] == "Tuning of l4-sm89: Tuned: twice as fast"
    assert lines(model, with_trials=True)[-3:] == [
        "SETTING SPEED P99 ERROR MEMORY VERDICT",
        "int8, batch 8, 2 instances, delay 0.5 ms 1234 req/s 9.87 ms"
        " 2.0e-02, cosine 0.9995, top class 98.5% 900 MiB won",
        "fp8, batch 8, 1 instance output '[red]' is wrong",
    ]


@pytest.mark.parametrize(
    ("changes", "is_hinted"),
    [({}, True), ({"tuning": Tuning()}, False), ({"model_format": ModelFormat(name="triton")}, False)],
)
def test_explain_points_an_untuned_onnx_model_to_tuning(changes, is_hinted):
    model = World({"l": [L4]}).model
    notes = build_report(model.replace(spec=model.spec.replace(**changes)), [], {}, None).notes
    assert sum("precision: auto" in note for note in notes) == is_hinted
