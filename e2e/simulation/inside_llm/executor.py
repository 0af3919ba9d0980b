"""In-flight batching within an engine's limits. Tokens come from the weights, and always greedily."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..inside import machine, turns
from ..pass_time import llm_step
from .engines import LlmError
from .greedy import Continuation, Greedy
from .network import Network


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
    end: int | None = None
    """The token that ends the answer."""
    min_tokens: int = 0
    table: np.ndarray | None = None
    on_token: Callable[[int], None] = lambda _: None
    tokens: list[int] = field(default_factory=list)
    continuation: Continuation | None = None

    @property
    def table_rows(self) -> int:
        return 0 if self.table is None else len(self.table)


class Executor:
    def __init__(self, built: Built, cached_tokens: int, config: dict, weights: Path, dtype: str) -> None:
        if cached_tokens < built.max_seq_len:
            raise LlmError(f"a KV cache of {cached_tokens} tokens cannot hold one sequence of {built.max_seq_len}")
        gpu = machine.visible_gpus()[0]
        network = Network(config, weights, dtype, gpu.inference_error)
        network.step([0], [])  # a missing tensor fails the load
        self._built, self._vocab_size, self._greedy = built, network.vocab_size, Greedy(network)
        self._gpu, self._step_seconds = gpu.uuid, gpu.pass_milliseconds / 1000
        self._sticky_error: str | None = None
        self._waiting: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, generation: Generation) -> None:
        built, length = self._built, len(generation.prompt)
        if not length:
            raise LlmError("The prompt is empty.")
        if length > (longest := min(built.max_seq_len - 1, built.max_num_tokens)):
            raise LlmError(f"Prompt length ({length}) exceeds maximum input length ({longest}).")
        if max(generation.prompt) >= self._vocab_size + generation.table_rows:
            raise LlmError(f"the prompt has visual tokens beyond its table of {generation.table_rows} rows")
        generation.new_tokens = min(generation.new_tokens, built.max_seq_len - length)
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
            prompt_tokens = sum(len(generation.prompt) for generation in active[before:])
            turns.take(self._gpu, llm_step(len(active), prompt_tokens) * self._step_seconds)
            active = [generation for generation in active if self._goes_on(generation)]

    def _goes_on(self, generation: Generation) -> bool:
        """After one more step."""
        made, fewest = generation.tokens, generation.min_tokens
        if not generation.continuation:
            generation.continuation = self._greedy.continuation(generation.prompt, generation.table, fewest)
        token = generation.continuation.token(len(made), generation.end if len(made) < fewest else None)
        if token != generation.end:
            made.append(token)
            generation.on_token(token)
        if is_done := token == generation.end or len(made) >= generation.new_tokens:
            generation.finish(made)
        return not is_done

    def _refusal(self, batch: list[Generation]) -> LlmError | None:
        self._sticky_error = self._sticky_error or machine.visible_gpus()[0].sticky_error
        if self._sticky_error:
            return LlmError(f"CUDA error: {self._sticky_error}")
        rows, table = sum(generation.table_rows for generation in batch), self._built.max_prompt_embedding_table_size
        if rows > table:
            return LlmError(f"Tensor 'prompt_embedding_table' has invalid shape ({rows}), expected at most ({table})")
        if len(batch) > (machine.visible_gpus()[0].largest_working_batch or len(batch)):
            return LlmError("setInputShape: Runtime dimension does not satisfy any optimization profile.")
        return None
