"""The text and JSON of `enginefleet status`."""

import json
from unittest.mock import Mock

import pytest
from click.testing import CliRunner
from rich.console import Console

from enginefleet.api.interface import Speed
from enginefleet.api.model_status import ModelStatus
from enginefleet.cli.commands.explain import build_report
from enginefleet.cli.commands.status import render, status
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World, gpu


def lines(*models):
    console = Console(width=160, color_system=None)
    with console.capture() as capture:
        console.print(render(models))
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


def test_each_class_has_its_speed_and_a_doubtful_one_is_marked():
    world = World({"a": [A100], "l": [L4]})
    world.report("a", speed=Speed(requests_per_second=1250, basis="Steady"))
    assert not any("*" in line for line in lines(world.model))
    world.report("l", speed=Speed(requests_per_second=0.5, basis="BusyGpu"))
    assert lines(world.model)[2:-1] == [
        "a100-sm80 Ready 1/1 1250 req/s",
        "l4-sm89 Ready 1/1 0.5 req/s*",
        "* Timed on a GPU that was serving, so perhaps too low",
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"canary": {"revision": "m-2", "trafficPercent": 10, "replicas": 2, "availableReplicas": 1}},
            "The canary is revision m-2",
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
