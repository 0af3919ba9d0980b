"""What a change to `classOverrides` asks of the nodes."""

from tests.unit.controller.world import A100, L4, serving

FP32_ON_L4 = [{"selector": {"products": ["L4"]}, "precision": "fp32"}]


def test_only_the_class_that_matches_compiles():
    world = serving({"a": [A100], "l": [L4]}, ["a"], build={"precision": "fp16"})
    world.edit(classOverrides=FP32_ON_L4)
    assert world.compilers() == ["l"]
    assert list(world.feeders()) == ["a"]


def test_a_router_asks_for_steady_speeds_where_it_has_classes_to_weigh():
    assert not serving({"a": [A100]}, ["a"]).assignment("a").steady_speed
    world = serving({"a": [A100], "l": [L4]}, ["a"])
    assert world.assignment("a").steady_speed
    world.edit(router={"enabled": False})
    assert not world.assignment("a").steady_speed
