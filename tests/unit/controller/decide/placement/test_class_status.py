"""What a model's status says of its GPU classes."""

import pytest

from enginefleet.api.interface import CurvePoint, Speed
from enginefleet.controller.decide.placement.class_status import unknown_preferences
from tests.unit.controller.world import A100, L4, World, alike


def speed(rate, basis):
    curve = [CurvePoint(in_flight=1, latency_ms=1000 / rate, requests_per_second=rate)]
    return {"speed": Speed(requests_per_second=rate, basis=basis, shape="x 1x4", curve=curve)}


@pytest.mark.parametrize(
    ("reports", "shown"),
    [
        ([speed(40, "BusyGpu")], speed(40, "BusyGpu")),
        ([speed(400, "BusyGpu"), speed(90, "Brief")], speed(90, "Brief")),
        ([speed(300, "Brief"), *(speed(rate, "Steady") for rate in (101, 10, 100))], speed(100, "Steady")),
        ([{"latency_milliseconds": 3}], {"speed": None}),
        ([{"latency_milliseconds": 3}, speed(400, "Brief")], speed(400, "Brief")),
    ],
)
def test_a_class_shows_the_most_reliable_of_its_nodes_speeds(reports, shown):
    world = World(alike(len(reports)))
    for node, fields in zip(list(world.nodes), reports, strict=True):
        world.report(node, **fields)
    assert world.status.gpu_classes[0].speed == shown["speed"]


def test_asking_for_a_verbose_log_changes_no_revision():
    world = World({"a": [A100], "l": [L4]})
    world.verify_everywhere()
    before = world.status.target_revision
    world.edit(build={"verboseLog": True})
    assert world.status.target_revision == before
    assert world.compilers() == []
    assert world.assignment("a").verbose_log


def test_a_node_without_room_hands_the_build_to_another():
    world = World(alike(2))
    (first,) = world.compilers()
    world.report(first, "Waiting", reason="WaitingForGpuMemory", message="no room")
    assert world.compilers() == sorted(world.nodes.keys() - {first})


def test_a_preference_that_matches_nothing_is_answered_with_the_classes_that_exist():
    existing = ["l4-sm89", "a100-sm80", "l4-sm89"]
    assert unknown_preferences(["l4-sm89"], existing) is None
    assert unknown_preferences(["l4-sm89", "a100"], existing).endswith(
        "names a100, which no node has; the GPU classes are a100-sm80, l4-sm89"
    )
    assert unknown_preferences(["a100"], []).endswith("no node has reported a GPU")
    assert unknown_preferences(["a100"], [f"c{index}" for index in range(25)]).endswith(" and 5 more")
