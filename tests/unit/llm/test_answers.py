"""Verification reads what a model answers."""

import pytest

from enginefleet.api.llm import PromptCheck
from enginefleet.api.model_status import ClassStatus
from enginefleet.controller.decide.classes import differing_answers
from enginefleet.engine.llm.answers import check_prompts, check_sense, garbage
from tests.unit.llm.configs import refusal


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
    assert garbage(text) == kind


def test_a_loop_on_one_prompt_is_forgiven_and_on_all_is_not():
    check_sense({"Count": " 5" * 20, "Once": " girl who lived in a wood."}, "float16")
    reason, message = refusal(check_sense, {"Count": "!" * 20, "Once": "!" * 20}, "float16")
    assert (reason, "'Count' with one token repeated" in message) == ("AccuracyLoss", True)


def test_an_answer_must_contain_what_its_prompt_expects():
    checks = [PromptCheck(prompt="France", contains="paris"), PromptCheck(prompt="Peru", contains="Lima")]
    message = refusal(check_prompts, lambda _: "It is Paris.", checks)[1]
    assert message == "validation.prompts[1]: the answer lacks 'Lima': 'It is Paris.'"


def test_the_class_that_differs_from_the_first_word_is_reported():
    def told(**answers):
        known = {"product": "", "compute_capability": "", "state": "Ready"}
        return differing_answers(
            [ClassStatus(name=name, greedy_answer=text, **known) for name, text in answers.items()]
        )

    assert told(a="5, 6, 7", b="5, 6, and so on", c=None) is None
    assert "on: a with 'of of', but b with" in told(a="of of", b="5, 6, 7", c="5, 6")
