from rich.console import Console

from enginefleet.cli.status import render
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World, gpu


def lines(*models):
    console = Console(width=160, color_system=None)
    with console.capture() as capture:
        console.print(render(models))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_each_class_has_a_row_and_users_text_stays_text():
    world = World({"a": [A100], "l": [L4], "m": [TOO_OLD], "t": [gpu("Tesla T4", 75)]})
    world.report("a", build_seconds=41.5, relative_error=0.0012, latency_milliseconds=2.5)
    world.report("l", "Building", progress=47, message="[/red] timing")
    world.fail("t", PERMANENT)
    assert lines(world.model) == [
        "team/m Building 1 of 3 nodes hold the revision; 0 of 1 replicas are available",
        "GPU CLASS STATE NODES BUILD ERROR LATENCY NOTE",
        "a100-sm80 Ready 1/1 41.5 s 1.2e-03 2.5 ms",
        "l4-sm89 Building 0/1 ####...... 47% [/red] timing",
        "m60-sm52 Skipped 0/0 UnsupportedSM",
        "t4-sm75 Failed 0/1 AccuracyLoss",
        "AccuracyLoss: see `enginefleet explain m -n team`",
    ]


def test_before_there_is_anything_to_show():
    model = World().model
    assert lines() == ["No models found."]
    assert lines(model.replace(status=type(model.status)())) == ["team/m Pending the operator has not seen it yet"]
