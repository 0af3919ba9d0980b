"""Ask a served language model for the greedy answers by which it is judged."""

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
"""From a prompt and the most tokens wanted, to the greedy answer."""

_LONGEST_PROMPT = 4096
_TOKENS_AFTER_LONG_PROMPT = 6
_HASHED_TOKENS = 3
_MAX_CONCURRENCY = 8


@dataclass(frozen=True)
class LlmClient:
    generate: Generate
    complete: Complete
    chat: Complete
    """As `complete`, where the server has no chats."""
    count: Callable[[Sequence[str]], list[int]]
    """The length of each text as the model will see it."""


@dataclass(frozen=True)
class Completion:
    prompt: Prompt
    text: str
    max_tokens: int
    """What was asked for. With fewer, the model chose to end."""


@dataclass(frozen=True)
class Completions:
    short: Sequence[Completion]
    """To the prompt that counts, and then to the one that starts a story."""
    long: Sequence[Completion]
    """To ever longer beginnings of the passage."""
    users: Sequence[Completion]
    """To `validation.prompts`, as text to continue."""

    def hashes(self, tokenizer: Tokenizer) -> str:
        starts = (tokenizer.encode(reply.text, add_special_tokens=False)[:_HASHED_TOKENS] for reply in self.long)
        return "".join(f"{zlib.crc32(str(start).encode()):08x}"[:HASH_DIGITS] for start in starts)


def collect_completions(
    client: LlmClient, limits: LlmLimits, counting: Prompt, checks: Sequence[PromptCheck]
) -> Completions:
    """Also holds the model to what `checks` expect."""
    texts = [story := image_placeholders(limits) + STORY, *(check.prompt for check in checks)]
    prompts = {text: Prompt(text, tokens) for text, tokens in zip(texts, client.count(texts), strict=True)}
    for index, check in enumerate(checks):
        if (length := prompts[check.prompt].tokens) > limits.max_input_len:
            message = f"validation.prompts[{index}] has {length} tokens, but maxInputLen is {limits.max_input_len}"
            raise Failure(Reason.TOKEN_LIMIT_EXCEEDED, message)

    @cache
    def ask(complete: Complete, tokens: int, prompt: Prompt) -> Completion:
        most = min(tokens, limits.max_seq_len - prompt.tokens)
        return Completion(prompt, complete(prompt.text, most), most)

    answer = partial(ask, client.complete, ANSWER_TOKENS)
    short = [answer(prompt) for prompt in (counting, prompts[story]) if prompt.tokens <= limits.max_input_len]
    check_prompts(lambda text: ask(client.chat, ANSWER_TOKENS, prompts[text]).text, checks)
    passage = long_prompts(image_placeholders(limits), min(limits.max_input_len, _LONGEST_PROMPT), client.count)
    # Several at once, so that an engine which mixes up the requests of a batch shows it.
    with ThreadPoolExecutor(min(limits.max_batch_size, _MAX_CONCURRENCY)) as pool:
        long = list(pool.map(partial(ask, client.complete, _TOKENS_AFTER_LONG_PROMPT), passage))
    return Completions(short, long, [answer(prompts[check.prompt]) for check in checks])
