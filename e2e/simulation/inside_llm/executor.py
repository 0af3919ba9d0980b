"""In-flight batching within an engine's limits. Tokens come from a hash of the request, not from weights."""

import queue
import random
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from ..inside import machine
from .engines import LlmError


@dataclass(frozen=True)
class Built:
    max_batch_size: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    max_prompt_embedding_table_size: int = 0


@dataclass
class Generation:
    prompt: list[int]
    new_tokens: int
    finish: Callable[[list[int] | LlmError], None]
    table_rows: int = 0
    salt: bytes = b""
    """What else the answer depends on."""
    on_token: Callable[[int], None] = lambda _: None
    steps: int = 0
    tokens: list[int] = field(default_factory=list)


class Executor:
    def __init__(self, built: Built, vocab_size: int, cached_tokens: int, rope_theta: float) -> None:
        if cached_tokens < built.max_seq_len:
            raise LlmError(f"a KV cache of {cached_tokens} tokens cannot hold one sequence of {built.max_seq_len}")
        self._built, self._vocab_size = built, vocab_size
        gpu = machine.visible_gpus()[0]
        self._step_seconds, self._error, self._rope_theta = (
            gpu.pass_milliseconds / 1000,
            gpu.inference_error,
            rope_theta,
        )
        self._waiting: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, generation: Generation) -> None:
        built, length = self._built, len(generation.prompt)
        if length > (longest := min(built.max_seq_len - 1, built.max_num_tokens)):
            raise LlmError(f"Prompt length ({length}) exceeds maximum input length ({longest}).")
        if max(generation.prompt, default=0) >= self._vocab_size + generation.table_rows:
            raise LlmError(f"the prompt has visual tokens beyond its table of {generation.table_rows} rows")
        generation.new_tokens = min(generation.new_tokens, built.max_seq_len - length)
        generation.tokens = self._answer(generation)
        self._waiting.put(generation)

    def _run(self) -> None:
        active: list[Generation] = []
        while True:
            before = len(active)
            while not active or (len(active) < self._built.max_batch_size and not self._waiting.empty()):
                active.append(self._waiting.get())
            if len(active) > before and (error := self._refusal(active)):
                for generation in active:
                    generation.finish(error)
                active = []
            time.sleep(self._step_seconds)
            for generation in active:
                generation.on_token(generation.tokens[generation.steps])
                generation.steps += 1
                if generation.steps >= generation.new_tokens:
                    generation.finish(generation.tokens)
            active = [generation for generation in active if generation.steps < generation.new_tokens]

    def _refusal(self, batch: list[Generation]) -> LlmError | None:
        rows, table = sum(generation.table_rows for generation in batch), self._built.max_prompt_embedding_table_size
        if rows > table:
            return LlmError(f"Tensor 'prompt_embedding_table' has invalid shape ({rows}), expected at most ({table})")
        if len(batch) > (machine.visible_gpus()[0].largest_working_batch or len(batch)):
            return LlmError("setInputShape: Runtime dimension does not satisfy any optimization profile.")
        return None

    def _answer(self, generation: Generation) -> list[int]:
        """A wrong rope base or a small error gives other words. A large error gives one word, again and again."""
        if self._error >= 1:
            return [self._vocab_size // 4] * generation.new_tokens
        causes = (generation.prompt, float(self._rope_theta), self._error)
        seeded = random.Random(zlib.crc32(repr(causes).encode() + generation.salt))
        # Special tokens lie at either end of a vocabulary.
        return seeded.choices(range(self._vocab_size // 4, self._vocab_size // 2), k=generation.new_tokens)
