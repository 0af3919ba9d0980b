"""Random histories of a small cluster. `World.step` checks the invariants at each point of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.controller.world import A100, L4, NO_GPU, PERMANENT, TOO_OLD, TRANSIENT, World

NAMES = "abcdef"
nodes = st.lists(st.lists(st.sampled_from([A100, A100, L4, TOO_OLD]), min_size=1, max_size=2), min_size=6, max_size=6)
edits = [{"replicas": count} for count in (0, 1, 3)] + [{"suspend": flag} for flag in (True, False)]
edits += [{"build": {}}, {"build": {"precision": "fp16"}}, {"triton": {"warmup": True}}, {"env": [{"name": "A"}]}]
edits += [{"acceleratorSelector": {"products": ["L4"]}}, {"rollout": {"allowDowntime": True}}]


def toggle_agent(world, node):
    world.agents_down ^= {node}


def add_pod(world, node, **fields):
    if world.status.history.deployed:
        world.add_pod(node, **fields)


def report(world, node, *arguments, **fields):
    if world.plan.placements:
        world.report(node, *arguments, **fields)


EVENTS = {
    "verified": report,
    "building": lambda world, node: report(world, node, "Building"),
    "blocked": lambda world, node: report(world, node, "Waiting", reason="WaitingForGpu"),
    "transient failure": lambda world, node: report(world, node, "Failed", problem=TRANSIENT, attempts=1),
    "permanent failure": lambda world, node: report(
        world, node, "Failed", world.agent(node).gpus[0], problem=PERMANENT
    ),
    "agent stops or starts": toggle_agent,
    "pod serves": add_pod,
    "pod crashes": lambda world, node: add_pod(world, node, ready=False, complaints=("Error: exit code 1",)),
    "pod pends": lambda world, _: add_pod(world, "", unschedulable=NO_GPU),
    "oldest pod goes": lambda world, _: world.pods and world.pods.pop(0),
    "seconds pass": lambda world, _: world.step(10),
    "the deadline passes": lambda world, _: world.step(601),
}
cluster_event = st.tuples(st.sampled_from(["verified", "pod serves", *EVENTS]), st.sampled_from(NAMES))
histories = st.lists(
    st.one_of(cluster_event, cluster_event, cluster_event, st.sampled_from(edits)), min_size=15, max_size=30
)


def state(world):
    return world.status, dict(world.nodes), dict(world.gpu_nodes), world.plan.objects


def live_through(world, event):
    if isinstance(event, dict):
        world.edit(**event)
    else:
        EVENTS[event[0]](world, event[1])
    world.step()


@pytest.mark.parametrize("examples", [10, pytest.param(25, marks=pytest.mark.long)])
def test_planning_again_changes_nothing_and_what_served_stays_placed(examples):
    so_many = settings(derandomize=True, deadline=None, database=None, max_examples=examples)
    so_many(given(nodes, st.booleans(), histories)(check_history))()


def check_history(gpus, dra, history):
    world = World(zip(NAMES, gpus, strict=True), dra=dra)
    for event in history:
        live_through(world, event)
        # A release that has just been superseded is still placed in the pass that records that.
        world.step()
        settled = state(world)
        world.step()
        assert state(world) == settled
        if good := world.status.history.last_good:
            assert world.deployment()
            assert world.object("PersistentVolumeClaim", good.revision.name)
            assert good.revision.name in world.plan.revisions
