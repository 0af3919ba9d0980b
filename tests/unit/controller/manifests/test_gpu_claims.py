"""The memory that a pod's DRA claim names for each GPU class."""

import json
import re

import pytest

from enginefleet.controller.settings import SharingSettings
from tests.unit.controller.world import World, gpu

SMALL, LARGE = gpu("NVIDIA L4", 89, memory_mib=8704), gpu("NVIDIA A100", 80, memory_mib=41472)


def claimed(nodes, mechanism, measured=None, **spec):
    """Returns each alternative's products and amount."""
    world = World(nodes, dra=True)
    serving = world.settings.serving.replace(sharing=SharingSettings(mechanism=mechanism))
    world.settings = world.settings.replace(serving=serving)
    world.edit(**spec)
    for node in nodes:
        world.report(node, memory_mib=(measured or {}).get(node))
    (request,) = world.object("ResourceClaimTemplate")["spec"]["spec"]["devices"]["requests"]
    return [
        (
            json.loads(re.search(r"in (\[.*?\])", wish["selectors"][0]["cel"]["expression"])[1]),
            wish.get("capacity", {}).get("requests", {}).get("memory"),
        )
        for wish in request.get("firstAvailable") or [request["exactly"]]
    ]


def test_a_share_is_what_its_class_measured_with_its_part_of_the_drivers_memory():
    nodes, measured = {"a": [LARGE], "b": [SMALL], "c": [SMALL]}, {"a": 4000, "b": 1000, "c": 1024}
    found = claimed(nodes, "dra", measured, sharing={}, acceleratorSelector={"preferredClasses": ["l4-sm89"]})
    assert found == [(["NVIDIA L4"], "1088Mi"), (["NVIDIA A100"], "4050Mi")]


def test_classes_beyond_the_limit_of_alternatives_claim_the_most_that_any_of_them_needs():
    nodes = {f"n{index}": [gpu(f"NVIDIA X{index}", 80, memory_mib=1 << 30)] for index in range(10)}
    found = claimed(nodes, "dra", {name: 1000 * (index + 1) for index, name in enumerate(nodes)}, sharing={})
    assert len(found) == 8
    assert found[-1] == (["NVIDIA X7", "NVIDIA X8", "NVIDIA X9"], "10001Mi")


@pytest.mark.parametrize(
    ("nodes", "mechanism", "on_large"),
    [
        ({"a": [LARGE], "b": [SMALL]}, "none", "41408Mi"),
        ({"mixed": [SMALL, LARGE]}, "dra", "41408Mi"),
        ({"mixed": [SMALL, LARGE]}, "none", None),
    ],
)
def test_a_pod_that_does_not_share_claims_its_whole_gpu(nodes, mechanism, on_large):
    assert claimed(nodes, mechanism) == [(["NVIDIA A100"], on_large), (["NVIDIA L4"], "8640Mi")]
