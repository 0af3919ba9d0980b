"""What a model's status says of its GPU classes."""

from enginefleet.controller.decide.classes import unknown_preferences


def test_a_preference_that_matches_nothing_is_answered_with_the_classes_that_exist():
    existing = ["l4-sm89", "a100-sm80", "l4-sm89"]
    assert unknown_preferences(["l4-sm89"], existing) is None
    assert unknown_preferences(["l4-sm89", "a100"], existing).endswith(
        "names a100, which no node has; the GPU classes are a100-sm80, l4-sm89"
    )
    assert unknown_preferences(["a100"], []).endswith("no node has reported a GPU")
    assert unknown_preferences(["a100"], [f"c{index}" for index in range(25)]).endswith(" and 5 more")
