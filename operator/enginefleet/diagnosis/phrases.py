"""The small pattern language of the rules, and a linear-time search for all of their phrases at once.

A phrase is a run of whole words. Case and punctuation are ignored, except that `-` and `_` belong to a word,
so that a pod or a file named `out-of-memory` is no error message. `(a|b c|)` lists alternatives, which do not
nest, `...` skips any words, and `^` and `$` are the ends of the line. `${` is a word: the start of a
template's placeholder.
"""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product

_WORD_BYTES = frozenset((string.ascii_letters + string.digits + "-_").encode())
_FOLD = bytes(byte if byte in _WORD_BYTES else ord(" ") for byte in range(256)).lower()
_COMMON = frozenset(
    b"batch format input layer model node onnx output parsing request requested size tactic tensor timing "
    b"version".split()
)
_START, _END = b"^", b"$"


class LinePattern:
    """Matches a log line that has one of `phrases` and none of `unless`."""

    def __init__(self, *phrases: str, unless: Iterable[str] = ()) -> None:
        self._phrases, self._unless = phrases, unless

    # Expanded on first use, since most processes that import the rules never read a log.
    @cached_property
    def phrases(self) -> list["_Phrase"]:
        return [_Phrase(text) for phrase in self._phrases for text in _expand_alternatives(phrase)]

    @cached_property
    def exceptions(self) -> list["_Phrase"]:
        return [_Phrase(text) for phrase in self._unless for text in _expand_alternatives(phrase)]


class PatternMatcher:
    """Indexes each phrase by its rarest word, so that a line is compared with only a few phrases."""

    def __init__(self, patterns: Iterable[LinePattern]) -> None:
        entries = [(phrase, pattern) for pattern in dict.fromkeys(patterns) for phrase in pattern.phrases]
        uses = Counter(word for phrase, _ in entries for word in phrase.words)
        self._by_word: dict[bytes, list[tuple[_Phrase, LinePattern]]] = defaultdict(list)
        for phrase, pattern in entries:
            # Some words fill every log, however rare they are among the phrases: short ones, numbers and these.
            rarest = min(phrase.words, key=lambda word: (word in _COMMON, len(word) < 5, uses[word], -len(word), word))
            self._by_word[rarest].append((phrase, pattern))
        self._keys = frozenset(self._by_word)

    def find(self, line: str) -> dict[LinePattern, str]:
        """Maps each pattern that matches the line to a word of the phrase that matched."""
        words = _words(line)
        keys = self._keys.intersection(words)
        found: dict[LinePattern, str] = {}
        if not keys:
            return found
        present, sentence = set(words), b""
        for key in sorted(keys):
            for phrase, pattern in self._by_word[key]:
                if phrase.words <= present and pattern not in found:
                    sentence = sentence or _padded([_START, *words, _END])
                    if phrase.is_in(sentence) and not any(
                        other.words <= present and other.is_in(sentence) for other in pattern.exceptions
                    ):
                        found[pattern] = key.decode()
        return found


class _Phrase:
    def __init__(self, text: str) -> None:
        runs = [_words(run) for run in text.split("...")]
        self.words = frozenset(word for run in runs for word in run)
        if text.startswith("^"):
            runs[0].insert(0, _START)
        if text.endswith("$"):
            runs[-1].append(_END)
        self._runs = [_padded(run) for run in runs]

    def is_in(self, sentence: bytes) -> bool:
        position = 0
        for run in self._runs:
            position = sentence.find(run, position)
            if position < 0:
                return False
            position += len(run) - 1  # neighbouring runs share the space between them
        return True


def _words(text: str) -> list[bytes]:
    # Triton and the kubelet write a message's line breaks as a backslash and an n.
    return text.replace("\\n", " ").replace("${", " _placeholder_ ").encode("ascii", "replace").translate(_FOLD).split()


def _padded(words: list[bytes]) -> bytes:
    return b" %b " % b" ".join(words)


def _expand_alternatives(phrase: str) -> Iterator[str]:
    if re.search(r"\([^)]*\(", phrase):
        raise ValueError(f"alternatives do not nest: {phrase}")
    choices = (part.split("|") for part in re.split(r"[()]", phrase))
    return ("".join(parts) for parts in product(*choices))
