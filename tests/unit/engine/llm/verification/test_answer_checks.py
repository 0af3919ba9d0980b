"""Verification refuses garbage, and answers that lack their expected text."""

import pytest

from enginefleet.api.spec.llm import PromptCheck
from enginefleet.engine.llm.verification.answer_checks import check_not_garbage, check_prompts, garbage_kind
from tests.unit.engine.llm.configs import refusal


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("!" * 64, "one token repeated"),
        (" the" * 64, "one token repeated"),
        ("ingly" * 30 + "ing", "one token repeated"),
        ("\ufffd\ufffdab\ufffd\x00c", "undecodable bytes"),
        (" \n", "no text"),
        (" 5, 6, 7, 8, 9, 10, 11, 12, 13, 14", None),
        (" girl who said no, no, no, no, no, no, no, no, no to all of it.", None),
        ("むかしむかし、あるところに\ufffd", None),
        (" 5", None),
    ],
)
def test_garbage_is_told_from_text(text, kind):
    assert garbage_kind(text) == kind


STORY = " little girl who lived in a wood at the end of the world."
NONSENSE = "ingly Torn vasive a 5 ocracy Juda"


@pytest.mark.parametrize("odd", ["", " 5" * 20])
def test_one_odd_answer_is_forgiven_where_the_other_makes_sense(odd):
    check_not_garbage({"Count": odd, "Once": STORY}, "float16", matches_reference=False)
    check_not_garbage({"Count": " 5, 6, 7", "Once": odd}, "float16", matches_reference=False)


@pytest.mark.parametrize("odd", ["", "!" * 20, "\ufffd" * 9])
@pytest.mark.parametrize("other", [NONSENSE, "!" * 20])
def test_one_odd_answer_beside_nonsense_is_refused(odd, other):
    reason, message = refusal(check_not_garbage, {"Count": other, "Once": odd}, "float16", matches_reference=False)
    assert reason == "AccuracyLoss"
    assert f"'Once' with {garbage_kind(odd)}" in message


def test_the_reference_excuses_a_loop_but_not_an_empty_answer():
    check_not_garbage({"Count": "!" * 20, "Once": NONSENSE}, "float16", matches_reference=True)
    assert refusal(check_not_garbage, {"Count": "", "Once": NONSENSE}, "float16", matches_reference=True)


def test_an_answer_must_contain_what_its_prompt_expects():
    checks = [PromptCheck(prompt="France", contains="paris"), PromptCheck(prompt="Peru", contains="Lima")]
    message = refusal(check_prompts, lambda _: "It is Paris.", checks)[1]
    assert message == "validation.prompts[1]: the answer lacks 'Lima': 'It is Paris.'"
