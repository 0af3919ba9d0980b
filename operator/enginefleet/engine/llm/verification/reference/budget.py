"""Works out the longest prompt that the reference can compute within a verification's time and memory."""

import time
from dataclasses import dataclass

import numpy as np
import psutil

from enginefleet.engine.llm.verification.reference import NoReferenceError
from enginefleet.engine.llm.verification.reference.model import ReferenceModel
from enginefleet.engine.llm.verification.reference.weights import SLICE_VALUES

_SHORTEST_LONG_PROMPT = 1024
_TARGET_SECONDS = 120  # the GPU stays reserved meanwhile, so a longer run gets a shorter prompt
_NODE_RESERVE_BYTES = 1 << 30
_WEIGHTS_READ_PER_SECOND = 2e8
_EFFICIENCY = 0.5  # the forward pass's speed, relative to a plain matrix product


@dataclass(frozen=True)
class ReferenceBudget:
    """Holds the time, the memory and the CPU speed that are available to the reference."""

    deadline: float
    """The value of `time.monotonic` by which the reference must finish."""
    memory_bytes: int
    operations_per_second: float

    @classmethod
    def measure(cls, seconds_left: float, memory_limit_bytes: int | None) -> "ReferenceBudget":
        free = psutil.virtual_memory().available - _NODE_RESERVE_BYTES
        if memory_limit_bytes:
            own = psutil.Process()
            free = min(free, memory_limit_bytes - sum(each.memory_info().rss for each in [own, *own.children()]))
        return cls(time.monotonic() + 0.8 * seconds_left, max(free, 0), _EFFICIENCY * _operations_per_second())

    def longest_prompt(self, model: ReferenceModel, wanted: int, answer_tokens: int) -> int:
        """Returns `wanted`, halved as often as the budget requires, but not to below 1,024 tokens."""
        left, length = self.deadline - time.monotonic(), wanted
        while True:
            seconds = self._seconds(model, length + answer_tokens)
            needed = _memory_bytes(model, length + answer_tokens, answer_tokens)
            is_shortest = length <= _SHORTEST_LONG_PROMPT
            if needed <= self.memory_bytes and seconds <= (left if is_shortest else min(left, _TARGET_SECONDS)):
                return length
            if is_shortest:
                break
            length = max(length // 2, _SHORTEST_LONG_PROMPT)
        if needed > self.memory_bytes:
            has = f"{self.memory_bytes >> 20:,} MiB are free within the build's limit"
            raise NoReferenceError(f"the reference needs {needed >> 20:,} MiB of host memory, and {has}")
        raise NoReferenceError(f"the reference needs about {seconds:,.0f} s, more than build.timeoutSeconds leaves")

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise NoReferenceError("the reference did not finish within build.timeoutSeconds")

    def _seconds(self, model: ReferenceModel, tokens: int) -> float:
        config = model.config
        # The exponential of a score costs about as much as 200 operations of a matrix product.
        attention = config.layers * config.heads * (2 * config.head_size + 100) * tokens**2
        operations = 2 * model.weights_per_token * tokens + attention
        return operations / self.operations_per_second + model.stored_weights / _WEIGHTS_READ_PER_SECOND


def _memory_bytes(model: ReferenceModel, tokens: int, scored_tokens: int) -> int:
    config = model.config
    width = max(config.hidden_size, config.heads * config.head_size)
    activations = tokens * (8 * width + 4 * (config.intermediate_size or 4 * width))
    return 4 * (activations + scored_tokens * config.vocab_size + 4 * SLICE_VALUES) + 2 * tokens**2


def _operations_per_second() -> float:
    """Times several matrix products, enough for a CPU limit or a busy node to show."""
    side, count = 768, 10
    left, right = np.ones((2, side, side), np.float32)
    np.dot(left, right)  # starts the threads
    started = time.perf_counter()
    for _ in range(count):
        np.dot(left, right)
    return 2 * side**3 * count / (time.perf_counter() - started)
