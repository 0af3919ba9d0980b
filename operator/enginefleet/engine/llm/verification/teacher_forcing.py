"""By how much the reference prefers its own best token to each one that the engine chose.

The reference is given the engine's tokens (teacher forcing), so one turned near tie does not change all that follows.
Servers return text, and several sequences of tokens can spell one text. So the likely spellings are computed, and each
step takes the reference's best token that fits the text. An answer counts for as long as that token was computed.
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
    reply: Completion
    regret: float
    """In logits, so the reference finds its own token e^regret times as likely."""
    before: str
    """The answer so far."""
    preferred: str
    """The same with the reference's own token."""


class TeacherForcing:
    def __init__(self, replies: Sequence[Completion], tokenizer: Tokenizer) -> None:
        self._tokenizer, self.tree = tokenizer, TokenTree()
        self._decode: Callable[[tuple[int, ...]], str] = cache(lambda t: tokenizer.decode(t, skip_special_tokens=True))
        self._starts: list[tuple[Completion, int, set[int]]] = []
        scored: set[int] = set()
        for reply in replies:
            prompt = tokenizer.encode(reply.prompt.text)
            start, own = self.tree.add(prompt)[-1], set()
            for spelling in self._spellings(reply, prompt):
                scored.update(self.tree.add(prompt + spelling[: reply.max_tokens - 1])[len(prompt) - 1 :])
                own.update(spelling)
            self._starts.append((reply, start, own))
        self.nodes = sorted(scored)
        """Those of the tree whose logits are needed."""

    def choices(self, logits: Floats) -> list[ScoredToken]:
        rows = dict(zip(self.nodes, logits, strict=True))
        return [choice for reply, start, own in self._starts for choice in self._follow(reply, start, own, rows)]

    def _spellings(self, reply: Completion, prompt: list[int]) -> Iterator[list[int]]:
        yield self._tokenizer.encode(reply.text, add_special_tokens=False)
        for gap in ("",) if reply.text[:1].isspace() else ("", " "):
            if (joined := self._tokenizer.encode(reply.prompt.text + gap + reply.text))[: len(prompt)] == prompt:
                yield joined[len(prompt) :]

    def _follow(self, reply: Completion, start: int, own: set[int], rows: dict[int, Floats]) -> Iterator[ScoredToken]:
        node: int | None = start
        made: tuple[int, ...] = ()
        while node in rows and len(made) < reply.max_tokens:
            if 2 * len(made) > reply.max_tokens and _without_loose_spaces(self._decode(made)) == _without_loose_spaces(
                reply.text
            ):
                return  # the engine may have spent all its tokens on another spelling
            scores = rows[node]
            best = np.argpartition(scores, -min(_CANDIDATES, len(scores)))[-_CANDIDATES:].tolist()
            ranked = sorted({*best, *(token for token in own if token < len(scores))}, key=lambda t: -scores[t])
            fitting = next((token for token in ranked if self._fits(reply.text, made, token)), None)
            # Where none fits, the engine's token is at best the next after the candidates.
            regret = scores.max() - (scores[best].min() if fitting is None else scores[fitting])
            yield ScoredToken(reply, float(regret), self._decode(made), self._decode((*made, ranked[0])))
            if fitting is None:
                return
            node, made = self.tree.child(node, fitting), (*made, fitting)

    def _fits(self, text: str, made: tuple[int, ...], token: int) -> bool:
        """A special token, such as the one that ends an answer, leaves no text and so always fits."""
        spelt = self._decode((*made, token))
        return _without_loose_spaces(text).startswith(_without_loose_spaces(spelt).rstrip("\ufffd")) or text.startswith(
            spelt
        )


def _without_loose_spaces(text: str) -> str:
    return _LOOSE_SPACE.sub("", text)
