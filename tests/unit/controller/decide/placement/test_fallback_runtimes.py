"""A fallback runtime gets the GPUs that the earlier ones cannot serve, and no others."""

from dataclasses import replace

import pytest

from enginefleet.api.problem import Problem
from enginefleet.controller.decide.placement.eligibility import eligible_node
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, L4, World


def barred(gpu, reason=Reason.UNSUPPORTED_SM):
    return gpu.replace(problem=Problem.of(reason, "not this one"))


def served_by_fallback(gpus, *, after=("default",), reported=True, dra=False):
    """`gpus` are as the runtime `default` sees them. The runtime `other` can use them all."""
    world = World({"n": gpus}, dra=dra)
    release, first = world.plan.placements[0].release, world.agent("n")
    other = first.replace(gpus=[gpu.replace(problem=None) for gpu in first.gpus])
    agents = {"other": other} | ({"default": first} if reported else {})
    world.gpu_nodes["n"] = replace(world.gpu_nodes["n"], agents=agents)
    release = release.replace(revision=release.revision.replace(runtime_name="other", after=list(after)))
    node = eligible_node(world.snapshot().fleet, "n", release)
    return [engine.gpu_class for engine in node.wanted] if node else []


@pytest.mark.parametrize(
    ("gpus", "options", "classes"),
    [
        ([L4], {}, []),
        ([barred(L4)], {}, ["l4-sm89"]),
        ([barred(L4, Reason.DRIVER_TOO_OLD)], {}, ["l4-sm89"]),
        ([barred(L4, Reason.GPU_LOST)], {}, []),
        ([barred(L4), A100], {}, ["a100-sm80", "l4-sm89"]),
        ([barred(L4), A100], {"dra": True}, ["l4-sm89"]),
        ([L4], {"reported": False}, []),
        ([L4], {"after": ["not-on-this-node"]}, ["l4-sm89"]),
        ([L4], {"after": ["not-on-this-node", "default"]}, []),
    ],
)
def test_a_fallback_takes_what_no_earlier_runtime_can_serve(gpus, options, classes):
    assert served_by_fallback(gpus, **options) == classes
