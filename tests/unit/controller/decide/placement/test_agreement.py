"""A language model without a reference is kept off the GPUs whose answers differ from the others'."""

from enginefleet.api.spec.llm import NO_REFERENCE
from tests.unit.controller.decide.placement.test_language_models import A100, H100, llm_world
from tests.unit.controller.world import gpu

L40 = gpu("NVIDIA L40", 89, memory_mib=49152, memory_pools=True)
NODES = {"a100": [A100], "h100": [H100], "l40": [L40]}


def answers(different=0, compared_with=NO_REFERENCE, counting="5, 6, 7"):
    hashes = "ff" * different + "00" * (48 - different)
    return {"answer_hashes": hashes, "compared_with": compared_with, "greedy_answer": counting}


def world_with(**by_node):
    world = llm_world({name: NODES[name] for name in by_node})
    for name, fields in by_node.items():
        world.report(name, **fields)
        world.step(1)
    return world


def test_the_class_that_differs_fails_with_a_reason_and_gets_no_label():
    world = world_with(a100=answers(40), h100=answers(), l40=answers(3))

    assert world.labelled() == ["h100", "l40"]
    failure = world.status.last_failure_info
    assert failure.reason == "AccuracyLoss"
    assert failure.stage == "Verify"
    assert failure.gpu_class == "a100-sm80"
    assert "a100-sm80 answers 40 of 48 prompts differently from h100-sm90, l40-sm89" in failure.message
    assert "acceleratorSelector" in failure.remedy
    assert [entry.state for entry in world.status.gpu_classes] == ["Failed", "Ready", "Ready"]
    assert world.status.gpu_classes[1].compared_with == NO_REFERENCE


def test_near_ties_take_no_class_out():
    world = world_with(a100=answers(16, counting="and so on"), h100=answers(), l40=answers(3))
    assert world.labelled() == ["a100", "h100", "l40"]
    assert world.status.last_failure_info is None


def test_a_class_that_passed_the_reference_outweighs_all_that_had_none():
    world = world_with(a100=answers(), h100=answers(), l40=answers(40, "The original checkpoint"))
    assert world.labelled() == ["l40"]


def test_of_two_classes_the_one_that_can_count_serves():
    assert world_with(a100=answers(40, counting="of of the"), h100=answers()).labelled() == ["h100"]


def test_where_nothing_shows_which_is_right_the_first_keeps_its_place_and_the_status_says_so():
    world = world_with(h100=answers(), a100=answers(40))

    assert world.labelled() == ["h100"]
    assert "no other class confirms that h100-sm90 is right" in world.status.last_failure_info.message


def test_one_faulty_node_does_not_take_its_class_out():
    world = llm_world({name: [A100] for name in "abc"}, replicas=3)
    for name, different in zip("abc", (40, 0, 0), strict=True):
        world.report(name, **answers(different))

    assert world.labelled() == ["b", "c"]
    assert world.status.last_failure_info.scope == "Node"


def test_a_pod_that_started_before_its_class_was_outvoted_is_deleted():
    world = llm_world(NODES)
    world.report("a100", **answers(40))
    world.add_pod("a100")
    world.report("h100", **answers())
    assert not world.plan.unwanted_pods

    world.report("l40", **answers())
    assert [pod.node for pod in world.plan.unwanted_pods] == ["a100"]


def test_pods_of_the_release_that_serves_stay_where_its_successor_is_outvoted():
    world = world_with(a100=answers(), h100=answers(), l40=answers())
    world.serve_from("a100")
    serving = world.status.serving_revision
    world.edit(build={"llm": {"maxBatchSize": 4}})
    for name, different in (("a100", 40), ("h100", 0), ("l40", 0)):
        world.report(name, **answers(different))

    assert world.status.last_failure_info.reason == "AccuracyLoss"
    assert not world.plan.unwanted_pods
    assert "a100" in world.labelled(serving)
