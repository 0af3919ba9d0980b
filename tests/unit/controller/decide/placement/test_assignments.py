"""Which node compiles an engine, and which peers the others copy from."""

import pytest

from enginefleet.api.problem import Problem, Stage
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, L4, PERMANENT, TRANSIENT, World, alike, serving


def test_one_node_of_each_class_compiles_unless_the_scope_is_the_node():
    world = World({"a1": [A100], "a2": [A100], "l1": [L4], "l2": [L4]})
    assert [node[0] for node in world.compilers()] == ["a", "l"]
    world.edit(build={"scope": "Node"})
    assert world.compilers() == ["a1", "a2", "l1", "l2"]


def test_a_builder_keeps_its_job_when_nodes_join():
    world = World(alike(1))
    for index in range(10):
        world.add_node(f"late{index}", [A100])
    world.step()
    assert world.compilers() == ["n000"]


def test_another_node_takes_over_from_a_dead_builder_and_keeps_the_job():
    world = World(alike(8))
    (first,) = world.compilers()
    world.report(first, "Building")
    world.agents_down.add(first)
    world.step()
    (second,) = world.compilers()
    assert second != first
    world.report(second, "Building")
    world.agents_down.clear()
    world.step()
    assert world.compilers() == [second]


def test_a_builder_without_a_gpu_hands_over():
    world = World(alike(2))
    (first,) = world.compilers()
    world.report(first, "Waiting", reason="WaitingForGpu")
    assert {first, *world.compilers()} == set(world.nodes)


def test_a_models_own_fault_is_not_repeated_on_another_node():
    world = World(alike(8))
    (first,) = world.compilers()
    world.fail(first, PERMANENT)
    assert world.compilers() == [first]
    assert world.verdict == ("Failed", "Stalled", "AccuracyLoss")


@pytest.mark.parametrize("told_as", ["the engine's", "the node's"])
def test_a_broken_node_does_not_keep_the_build_from_healthy_ones(told_as):
    world = World(alike(3))
    (first,) = world.compilers()
    broken = Problem.of(Reason.RUNTIME_BROKEN, "the image has no plugin")
    world.fail(first, broken) if told_as == "the engine's" else world.change_agent(first, problems=[broken])
    world.step()
    (second,) = world.compilers()
    assert second != first
    assert world.verdict[1] == "Reconciling"


def test_a_transient_failure_is_tried_on_three_nodes_at_most():
    world, tried = World(alike(8)), []
    for _ in range(9):
        tried += world.compilers()
        world.fail(tried[-1], TRANSIENT, attempts=tried.count(tried[-1]))
    assert sorted(map(tried.count, set(tried))) == [3, 3, 3]


def test_two_revisions_that_share_an_engine_share_its_builder():
    world = serving({"old": [L4]}, ["old"])
    for name, gpus in alike(20).items():
        world.add_node(name, gpus)
    world.edit(triton={"instanceCount": 2})
    jobs = [(node, job) for node, required in world.plan.requirements.items() for job in required.assignments]
    builders = [node for node, job in jobs if job.engines[0].compile]
    assert len(builders) == 2
    assert len(set(builders)) == 1


def test_copies_spread_in_waves_and_nodes_are_assigned_only_when_it_is_their_turn():
    world, waves = World(alike(40)), []
    assert len(world.orders()) <= 5
    world.report(*world.compilers())
    while takers := world.feeders():
        waves.append(len(takers))
        assert all(world.assignment(node).sources[0].certificate == feeder for node, feeder in takers.items())
        for node in takers:
            world.report(node)
    assert waves == [3, 12, 24]
    assert len(world.labelled()) == 40
    assert world.compilers() == []


def test_a_node_keeps_its_peer_while_others_finish():
    world = World(alike(12))
    world.report("n011")
    before = world.feeders()
    world.report("n001", "Fetching")
    world.report("n000")
    assert {node: world.feeders()[node] for node in ("n001", "n002")} == {"n001": "n011", "n002": "n011"}
    assert len(before) == 3
    assert len(world.feeders()) == 6


def test_a_node_that_cannot_copy_gives_up_its_place_and_brings_the_source_pod_back():
    world = World(alike(5))
    world.report("n004")
    assert world.object("Pod") is None
    refused = Problem.of(Reason.SOURCE_UNAVAILABLE, "connection refused", Stage.FETCH)
    world.fail("n000", refused)
    world.change_agent("n000", sources=[])
    world.step()
    assert sorted(world.feeders()) == ["n001", "n002", "n003"]
    assert world.object("Pod")


def test_a_dead_peer_is_offered_to_nobody():
    world = World(alike(2))
    world.report("n000")
    world.agents_down.add("n000")
    world.step()
    assert world.feeders() == {}
    assert world.compilers() == ["n001"]


def test_new_triton_options_compile_nothing():
    world = serving(alike(6), ["n000"])
    world.edit(triton={"instanceCount": 2})
    assert world.compilers() == []
    assert len(world.feeders()) == 6
    assert world.object("Pod") is None
