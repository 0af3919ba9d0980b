"""Merges token sequences by their common prefixes, so that one pass over the weights computes them all."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ROOT = -1


class TokenTree:
    """Holds a prefix tree whose nodes are tokens. Each node is numbered after its parent."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._nodes: dict[tuple[int, int], int] = {}

    def add(self, tokens: Sequence[int]) -> list[int]:
        """Adds a sequence, and returns the node of each of its tokens."""
        nodes = [_ROOT]
        for position, token in enumerate(tokens):
            nodes.append(self._nodes.setdefault((nodes[-1], token), len(self.tokens)))
            if nodes[-1] == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
        return nodes[1:]

    def child(self, node: int, token: int) -> int | None:
        return self._nodes.get((node, token))

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """Returns the attention mask, in which each node sees itself and its ancestors within the window."""
        mask, positions = np.eye(len(self.tokens), dtype=bool), np.array(self.positions)
        for (parent, _), node in self._nodes.items():
            if parent != _ROOT:
                mask[node] |= mask[parent]
            if window:
                mask[node] &= positions > positions[node] - window
        return mask
