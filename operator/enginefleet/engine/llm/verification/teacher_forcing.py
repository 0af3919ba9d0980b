"""Measures each token's logit gap: how far the reference scores the engine's token below its own best token.

The reference is fed the engine's tokens (teacher forcing), so one flipped near tie does not change everything after it.
Servers return text, and several token sequences can spell the same text. So logits are computed for the likely
tokenizations, and each step takes the reference's best token that fits the text. An answer is scored until it leaves
those tokenizations.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from enginefleet.engine.llm.verification.completions import Completion
from enginefleet.engine.llm.verification.reference.token_tree import TokenTree
from enginefleet.engine.llm.verification.reference.weights import Floats
from enginefleet.engine.llm.verification.tokenizer import Tokenizer

_CANDIDATES = 24
# Decoders differ in whether they keep these spaces.
_LOOSE_SPACE = re.compile(r"^ | (?=[.,?!']|n't)|(?<=') ")


@dataclass(frozen=True)
class ScoredToken:
    """Holds the reference's verdict on one token of an answer."""

    completion: Completion
    gap: float
    """The logit gap. The reference finds its own best token e^gap times as likely."""
    before: str
    """The answer up to this token."""
    preferred: str
    """The answer up to this token, followed by the reference's best token."""


class TeacherForcing:
    """Merges completions into one token tree for the reference to compute, and scores them from its logits."""

    def __init__(self, completions: Sequence[Completion], tokenizer: Tokenizer) -> None:
        self._tokenizer, self.tree = tokenizer, TokenTree()
        self._decode: Callable[[tuple[int, ...]], str] = cache(lambda t: tokenizer.decode(t, skip_special_tokens=True))
        self._starts: list[tuple[Completion, int, set[int]]] = []
        scored: set[int] = set()
        for completion in completions:
            prompt = tokenizer.encode(completion.prompt.text)
            start, own = self.tree.add(prompt)[-1], set()
            for tokens in self._tokenizations(completion, prompt):
                scored.update(self.tree.add(prompt + tokens[: completion.max_tokens - 1])[len(prompt) - 1 :])
                own.update(tokens)
            self._starts.append((completion, start, own))
        self.nodes = sorted(scored)
        """The nodes of the tree whose logits are needed."""

    def score(self, logits: Floats) -> list[ScoredToken]:
        """Scores every token of every answer. `logits` has one row for each of `nodes`."""
        rows = dict(zip(self.nodes, logits, strict=True))
        return [
            scored for completion, start, own in self._starts for scored in self._follow(completion, start, own, rows)
        ]

    def _tokenizations(self, completion: Completion, prompt: list[int]) -> Iterator[list[int]]:
        """Yields the likely tokenizations of the answer: by itself, and as a continuation of the prompt."""
        yield self._tokenizer.encode(completion.text, add_special_tokens=False)
        for space in ("",) if completion.text[:1].isspace() else ("", " "):
            joined = self._tokenizer.encode(completion.prompt.text + space + completion.text)
            if joined[: len(prompt)] == prompt:
                yield joined[len(prompt) :]

    def _follow(
        self, completion: Completion, start: int, own: set[int], rows: dict[int, Floats]
    ) -> Iterator[ScoredToken]:
        """Walks down the tree along one answer, and scores each token. `own` holds the answer's tokens."""
        node: int | None = start
        generated: tuple[int, ...] = ()
        while node in rows and len(generated) < completion.max_tokens:
            is_past_half = 2 * len(generated) > completion.max_tokens
            if is_past_half and _normalized(self._decode(generated)) == _normalized(completion.text):
                return  # the engine may have spent all its tokens on another tokenization
            scores = rows[node]
            best = np.argpartition(scores, -min(_CANDIDATES, len(scores)))[-_CANDIDATES:].tolist()
            ranked = sorted({*best, *(token for token in own if token < len(scores))}, key=lambda t: -scores[t])
            fitting = next((token for token in ranked if self._fits(completion.text, generated, token)), None)
            # If none fits, the engine's token scores at most as much as the last candidate.
            gap = scores.max() - (scores[best].min() if fitting is None else scores[fitting])
            yield ScoredToken(completion, float(gap), self._decode(generated), self._decode((*generated, ranked[0])))
            if fitting is None:
                return
            node, generated = self.tree.child(node, fitting), (*generated, fitting)

    def _fits(self, text: str, generated: tuple[int, ...], token: int) -> bool:
        """Whether the token continues the text. A special token such as EOS has no text, and so always fits."""
        decoded = self._decode((*generated, token))
        return _normalized(text).startswith(_normalized(decoded).rstrip("\ufffd")) or text.startswith(decoded)


def _normalized(text: str) -> str:
    return _LOOSE_SPACE.sub("", text)
