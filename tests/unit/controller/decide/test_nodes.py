from dataclasses import replace

import pytest

from enginefleet.api.gpunode import Reservation
from enginefleet.controller.views import SCALE_DOWN_GUARDS
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, World, serving

AUTOSCALER, KARPENTER = SCALE_DOWN_GUARDS


def test_a_mixed_node_is_labelled_only_when_every_class_is_verified():
    world = World({"n": [A100, L4]})
    world.report("n", on=A100)
    assert world.labelled() == []
    world.report("n", on=L4)
    assert world.nodes["n"].labels == {
        "enginefleet.dev/sm": "mixed",
        "enginefleet.dev/sm-80": "true",
        "enginefleet.dev/sm-89": "true",
        "class.enginefleet.dev/a100-sm80": "true",
        "class.enginefleet.dev/l4-sm89": "true",
        f"ready.enginefleet.dev/{world.status.target_revision}": "true",
    }
    assert world.gpu_nodes["n"].summary.gpus == "1x A100, 1x L4"
    assert world.gpu_nodes["n"].summary.engines == "2/2"


@pytest.mark.parametrize(("other", "selector"), [(TOO_OLD, {}), (A100, {"minComputeCapability": "8.9"})])
@pytest.mark.parametrize(("dra", "labelled", "reason"), [(False, [], "UnusableGPUOnNode"), (True, ["n"], "RollingOut")])
def test_a_gpu_without_an_engine_bars_its_node_unless_pods_can_choose(other, selector, dra, labelled, reason):
    world = World({"n": [L4, other]}, dra=dra, acceleratorSelector=selector)
    assert world.compilers() == labelled
    world.report("n", on=L4)
    assert world.labelled() == labelled
    assert world.verdict[2] == reason


def test_with_dra_a_node_waits_for_every_class_that_pods_may_claim():
    world = World({"mixed": [A100, L4], "plain": [L4]}, dra=True)
    world.report("mixed", on=A100)
    assert world.labelled() == ["mixed"]
    world.report("plain")
    assert world.labelled() == ["plain"]


def test_a_node_that_loses_its_engine_loses_its_label_and_only_its_unready_pods():
    world = serving({"n": [A100, A100]}, ["n"])
    world.add_pod("n", ready=False)
    assert world.plan.unwanted_pods == []
    world.fail("n", PERMANENT)
    assert world.labelled() == []
    assert world.plan.unwanted_pods == world.pods[1:]


def test_a_new_machine_under_an_old_name_inherits_no_label():
    world = serving({"n": [A100]}, ["n"])
    world.nodes["n"] = replace(world.nodes["n"], uid="another", labels={"theirs": "stays"})
    world.step()
    assert world.nodes["n"].labels == {"theirs": "stays"}


def test_labels_do_not_depend_on_the_agent_being_up():
    world = serving({"n": [A100]}, ["n"], router={"enabled": False})
    world.agents_down.add("n")
    world.step()
    assert world.labelled() == ["n"]
    assert world.verdict == ("Ready", "Ready", "Serving")


@pytest.mark.parametrize("theirs", [{}, {AUTOSCALER: "true"}])
def test_a_building_node_is_guarded_and_an_administrators_guard_stays(theirs):
    world = World({"n": [A100]})
    world.nodes["n"] = replace(world.nodes["n"], guards=theirs)
    world.report("n", "Building")
    assert [world.nodes["n"].guards[key] for key in (AUTOSCALER, KARPENTER)] == ["true", "true"]
    world.report("n")
    assert world.nodes["n"].guards == theirs


def test_a_dead_agent_keeps_neither_guard_nor_holders():
    world = World({"n": [A100]})
    world.change_agent("n", reservation=Reservation(resource="nvidia.com/gpu", count=2))
    world.report("n", "Building")
    assert len(world.node_plans["n"].holders) == 2
    world.agents_down.add("n")
    world.step()
    assert world.nodes["n"].guards == {}
    assert world.node_plans["n"].holders == []


@pytest.mark.parametrize(
    ("nodes", "dra", "fails", "expected"),
    [
        pytest.param({}, False, False, 3, id="an empty pool"),
        pytest.param({"n": [A100, A100]}, False, False, 1, id="less what a building node will carry"),
        pytest.param({"n": [A100] * 3}, False, False, None, id="enough"),
        pytest.param({"n": [A100]}, False, True, None, id="the model's own fault"),
        pytest.param({}, True, False, None, id="dra"),
    ],
)
def test_placeholders(nodes, dra, fails, expected):
    world = World(nodes, dra=dra, replicas=3)
    if fails:
        world.fail("n", PERMANENT)
    placeholders = world.placeholders()
    assert (placeholders and placeholders["spec"]["replicas"]) == expected
    assert world.status.placeholders == (expected or 0)
    assert "'operator': 'In'" not in str(placeholders)


def test_only_taking_back_what_is_done_can_wait():
    world = World({"n": [A100]})
    assert not world.node_plans["n"].only_tidies
    world.report("n")
    assert world.node_plans["n"].only_tidies
    world.add_pod("n", ready=False, complaints=("Error: exit code 1",))
    assert not world.node_plans["n"].only_tidies
