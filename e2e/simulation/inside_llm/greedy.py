"""Greedy decoding. Requests share what was computed for a common beginning, as in a KV cache that reuses blocks."""

from collections import deque

import numpy as np

from .network import Cache, Network

_KEPT, _PREFILL_CHUNK = 8, 256


class Continuation:
    def __init__(self, network: Network, prompt: list[int], table: np.ndarray | None, cache: Cache) -> None:
        self._network, self.prompt, self.table, self.cache = network, prompt, table, cache
        self._tokens: list[int] = []

    def token(self, index: int, banned: int | None) -> int:
        while len(self._tokens) <= index:
            unread = (self.prompt + self._tokens)[self.cache[0].shape[2] if self.cache else 0 :]
            for start in range(0, len(unread), _PREFILL_CHUNK):
                logits, self.cache = self._network.step(unread[start : start + _PREFILL_CHUNK], self.cache, self.table)
            if banned is not None:
                logits[banned] = -np.inf
            self._tokens.append(int(logits.argmax()))
        return self._tokens[index]


class Greedy:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._recent: deque[tuple[object, Continuation]] = deque(maxlen=_KEPT)

    def continuation(self, prompt: list[int], table: np.ndarray | None, settings: object) -> Continuation:
        """Those with equal `settings` may be one."""
        cache: Cache = []
        shared = 0
        for others, known in self._recent:
            if np.array_equal(known.table, table):
                if (known.prompt, others) == (prompt, settings):
                    return known
                if known.cache and (common := _common(known.prompt, prompt[:-1])) > shared:
                    shared, cache = common, [layer[:, :, :common] for layer in known.cache]
        self._recent.append((settings, Continuation(self._network, prompt, table, cache)))
        return self._recent[-1][1]


def _common(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (first, second) in pairs if first != second), min(len(one), len(other)))
