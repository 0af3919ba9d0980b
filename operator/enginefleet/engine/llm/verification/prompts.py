"""Chooses the two prompts of the load check: a short one with a long answer, and one of `maxInputLen` tokens."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.planning.limits import LlmLimits

_COUNTING = "Count to 500: 1, 2, 3, 4,"
STORY = "Once upon a time, there was a"
_FILLER, _PROBE_WORDS = " a", 8
_ENDINGS = ("", ".", ".a")  # to reach the limit exactly where a word of filler is several tokens


@dataclass(frozen=True)
class Prompt:
    """Holds a prompt and its length as the model sees it."""

    text: str
    tokens: int


def continues_counting(answer: str) -> bool:
    """Whether the answer correctly continues the short prompt's 1, 2, 3, 4."""
    return bool(re.search(r"\b5\b\D{1,3}6\b", answer))


def image_placeholders(limits: LlmLimits) -> str:
    """Returns the text that positions a request's images. The preprocessor places a single image by itself."""
    return "<image>\n" * limits.images if limits.images > 1 else ""


def choose_prompts(limits: LlmLimits, count: Callable[[Sequence[str]], list[int]]) -> tuple[Prompt, Prompt]:
    """Returns the short prompt and the longest prompt. `count` gives each text's length as the model sees it."""
    start = image_placeholders(limits)

    def filled(words: int) -> str:
        return f"{start}a{_FILLER * words}"

    counting, bare, probe = count([start + _COUNTING, filled(0), filled(_PROBE_WORDS)])
    words = max(limits.max_input_len - bare, 0) * _PROBE_WORDS // max(probe - bare, 1)
    texts = [filled(0), *(filled(words) + ending for ending in _ENDINGS)]
    fitting = [Prompt(*pair) for pair in zip(texts, count(texts), strict=True) if pair[1] <= limits.max_input_len]
    if not fitting:
        message = (
            f"a prompt of one word has {bare} tokens after preprocessing, but maxInputLen is {limits.max_input_len}"
        )
        raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, message)
    longest = max(fitting, key=lambda prompt: prompt.tokens)
    return (Prompt(start + _COUNTING, counting) if counting <= limits.max_input_len else fitting[0]), longest
