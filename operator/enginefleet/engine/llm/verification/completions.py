"""Collects from a running server the greedy completions on which its accuracy is checked."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

from enginefleet.api.spec.llm import HASH_DIGITS, PromptCheck
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.verification.answer_checks import ANSWER_TOKENS, check_prompts
from enginefleet.engine.llm.verification.load_check import Generate
from enginefleet.engine.llm.verification.long_prompts import long_prompts
from enginefleet.engine.llm.verification.prompts import STORY, Prompt, image_placeholders
from enginefleet.engine.llm.verification.tokenizer import Tokenizer

Complete = Callable[[str, int], str]
"""Returns the greedy answer to a prompt, of up to the given number of tokens."""

_TOKENS_AFTER_LONG_PROMPT = 6
_HASHED_TOKENS = 3
_MAX_CONCURRENCY = 8


@dataclass(frozen=True)
class LlmClient:
    """Holds the calls that verification makes to a server, whichever protocol it speaks."""

    generate: Generate
    complete: Complete
    chat: Complete
    """Answers through the chat template, or like `complete` if the server has none."""
    count: Callable[[Sequence[str]], list[int]]
    """Returns the length of each text as the model sees it."""


@dataclass(frozen=True)
class Completion:
    """Holds a prompt and the server's greedy answer to it."""

    prompt: Prompt
    text: str
    max_tokens: int
    """The number of tokens requested. An answer with fewer was ended by the model."""


@dataclass(frozen=True)
class Completions:
    """Holds all the completions of one verification."""

    short: Sequence[Completion]
    """The answers to the counting prompt and to the story prompt, in that order."""
    long: Sequence[Completion]
    """The answers to ever longer prefixes of the generated text."""
    user: Sequence[Completion]
    """The answers to `validation.prompts`, sent without a chat template."""

    def hashes(self, tokenizer: Tokenizer) -> str:
        """Returns a short hash of the start of each long answer, by which the operator compares nodes."""
        starts = (
            tokenizer.encode(completion.text, add_special_tokens=False)[:_HASHED_TOKENS] for completion in self.long
        )
        return "".join(f"{zlib.crc32(str(start).encode()):08x}"[:HASH_DIGITS] for start in starts)


def collect_completions(
    client: LlmClient, limits: LlmLimits, counting: Prompt, checks: Sequence[PromptCheck]
) -> Completions:
    """Sends every prompt to the server, and refuses an answer that lacks what its entry in `checks` expects."""
    texts = [story := image_placeholders(limits) + STORY, *(check.prompt for check in checks)]
    prompts = {text: Prompt(text, tokens) for text, tokens in zip(texts, client.count(texts), strict=True)}
    for index, check in enumerate(checks):
        if (length := prompts[check.prompt].tokens) > limits.max_input_len:
            message = f"validation.prompts[{index}] has {length} tokens, but maxInputLen is {limits.max_input_len}"
            raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, message)

    @cache
    def ask(complete: Complete, tokens: int, prompt: Prompt) -> Completion:
        max_tokens = min(tokens, limits.max_seq_len - prompt.tokens)
        return Completion(prompt, complete(prompt.text, max_tokens), max_tokens)

    answer = partial(ask, client.complete, ANSWER_TOKENS)
    short = [answer(prompt) for prompt in (counting, prompts[story]) if prompt.tokens <= limits.max_input_len]
    check_prompts(lambda text: ask(client.chat, ANSWER_TOKENS, prompts[text]).text, checks)
    prefixes = long_prompts(image_placeholders(limits), limits.longest_verified_prompt, client.count)
    # Several at once, so that an engine which mixes up the requests of a batch shows it.
    with ThreadPoolExecutor(min(limits.max_batch_size, _MAX_CONCURRENCY)) as pool:
        long = list(pool.map(partial(ask, client.complete, _TOKENS_AFTER_LONG_PROMPT), prefixes))
    return Completions(short, long, [answer(prompts[check.prompt]) for check in checks])
