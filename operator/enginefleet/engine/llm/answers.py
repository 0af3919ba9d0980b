"""Read what a language model answers. No reference is at hand, so by default only garbage is caught."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from enginefleet.api.llm import PromptCheck
from enginefleet.diagnosis import Failure, Reason

Answer = Callable[[str], str]
"""From a prompt to its greedy answer."""

ANSWER_TOKENS = 64
_ONE_TOKEN_REPEATED = re.compile(r"\s*(\s*\S{1,24}?)(?:\s*\1){7,}\s*\S{0,24}\s*")
_MOST_UNDECODABLE = 0.2  # the last token may end within a character
_SHOWN = 120


def garbage(text: str) -> str | None:
    """What kind it is."""
    if not text.strip():
        return "no text"
    broken = sum(char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace()) for char in text)
    if broken > max(2, _MOST_UNDECODABLE * len(text)):
        return "undecodable bytes"
    return "one token repeated" if _ONE_TOKEN_REPEATED.fullmatch(text) else None


def check_sense(answers: dict[str, str], dtype: str) -> None:
    """By prompt. A small model may fall into a loop on one prompt, but a broken one does on all."""
    if all(map(garbage, answers.values())):
        prompt, text = next(iter(answers.items()))
        message = f"in {dtype}, the model answered {prompt!r} with {garbage(text)}: {text[:_SHOWN]!r}"
        raise Failure(Reason.ACCURACY_LOSS, message)


def check_prompts(answer: Answer, checks: Sequence[PromptCheck]) -> None:
    for index, check in enumerate(checks):
        if check.contains.casefold() not in (text := answer(check.prompt)).casefold():
            message = f"validation.prompts[{index}]: the answer lacks {check.contains!r}: {text[: 3 * _SHOWN]!r}"
            raise Failure(Reason.ACCURACY_LOSS, message)
        print(f"Answered validation.prompts[{index}] with {check.contains!r}")
