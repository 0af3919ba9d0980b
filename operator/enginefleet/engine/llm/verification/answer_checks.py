"""Checks a language model's answers in ways that need no reference: for garbage, and for expected text."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from enginefleet.api.spec.llm import PromptCheck
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.verification.prompts import continues_counting

Answer = Callable[[str], str]
"""Returns the greedy answer to a prompt."""

ANSWER_TOKENS = 64
_ONE_TOKEN_REPEATED = re.compile(r"\s*(\s*\S{1,24}?)(?:\s*\1){7,}\s*\S{0,24}\s*")
_MAX_UNDECODABLE_SHARE = 0.2  # the last token may end within a character
_QUOTED_CHARACTERS = 120
_LOOP = "one token repeated"
_COMMON_WORDS = re.compile(
    r"\b(a|an|and|as|at|for|had|he|her|his|i|in|is|it|of|on|she|that|the|they|this|to|was|who|with|you)\b",
    re.IGNORECASE,
)
_MIN_COMMON_SHARE = 0.15  # English prose has about 0.4


def garbage_kind(text: str) -> str | None:
    """Says in what way the text is garbage, or returns None if it is not."""
    if not text.strip():
        return "no text"
    broken = sum(char == "\ufffd" or (unicodedata.category(char) == "Cc" and not char.isspace()) for char in text)
    if broken > max(2, _MAX_UNDECODABLE_SHARE * len(text)):
        return "undecodable bytes"
    return _LOOP if _ONE_TOKEN_REPEATED.fullmatch(text) else None


def check_not_garbage(answers: dict[str, str], dtype: str, *, matches_reference: bool) -> None:
    """Refuses garbage among the answers, which are keyed by prompt, unless another answer makes sense.

    A small model may loop or stop at once on one prompt, but it then makes sense on another. A loop also passes if the
    reference agreed with it. Mere nonsense is not refused, since a model need not write English.
    """
    kinds = {prompt: kind for prompt, text in answers.items() if (kind := garbage_kind(text))}
    others = [text for prompt, text in answers.items() if prompt not in kinds]
    is_own_loop = matches_reference and others and set(kinds.values()) == {_LOOP}
    if kinds and not is_own_loop and not any(map(_makes_sense, others)):
        quoted = (
            f"{prompt!r} with {kinds.get(prompt, 'nonsense')}: {text[:_QUOTED_CHARACTERS]!r}"
            for prompt, text in answers.items()
        )
        raise Failure(Reason.ACCURACY_LOSS, f"in {dtype}, the model answered {', and '.join(quoted)}")


def _makes_sense(text: str) -> bool:
    """Whether the text continues the counting prompt, or has enough common words to be English."""
    common = [word.casefold() for word in _COMMON_WORDS.findall(text)]
    return continues_counting(text) or (len(set(common)) > 2 and len(common) >= _MIN_COMMON_SHARE * len(text.split()))


def check_prompts(answer: Answer, checks: Sequence[PromptCheck]) -> None:
    """Refuses an answer to `validation.prompts` that lacks its expected text."""
    for index, check in enumerate(checks):
        if check.contains.casefold() not in (text := answer(check.prompt)).casefold():
            message = (
                f"validation.prompts[{index}]: the answer lacks {check.contains!r}: {text[: 3 * _QUOTED_CHARACTERS]!r}"
            )
            raise Failure(Reason.ACCURACY_LOSS, message)
        print(f"Answered validation.prompts[{index}] with {check.contains!r}")
