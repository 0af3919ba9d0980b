"""Generates a long text, whose prefixes are the prompts on which a language model's accuracy is checked."""

import random
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from enginefleet.engine.llm.verification.prompts import Prompt

_PROMPTS = 64
_ENTRIES = 200  # enough for over 6,000 tokens
_WORDS = {
    "first": "Anna, Boris, Carmen, David, Elena, Farid, Grace, Hugo, Irene, Jonas, Keiko, Liam, Maria, Noah, Olga",
    "last": "Adams, Berg, Costa, Duval, Evans, Fischer, Garcia, Hall, Ito, Jones, Kumar, Lopez, Moreau, Novak, Owen",
    "town": "Lisbon, Oslo, Cairo, Dublin, Sydney, Boston, Naples, Hamburg, Mumbai, Lima, Tokyo, Athens, Havana",
    "goods": "coffee, timber, wool, copper, salt, paper, glass, rice, tea, marble, cotton, apples, steel, honey",
    "weather": "cold and clear, wet, very hot, stormy, calm, grey and windy, foggy, mild for the season",
}
_ARRIVALS = (
    " Crate {number} came with {goods} from {town} for {first} {last}.",
    " Then {first} {last} of {town} sent {goods} in crate {number}.",
    " We sold {goods} to {first} {last} in {town}, as crate {number}.",
)
_REMARKS = (
    " The weather was {weather}, so the crew stayed in the harbour.",
    " Nobody would say why the price of {goods} had risen so quickly.",
    " The children had never seen anyone from {town}.",
    " I wrote to my sister, who wants to know when I will come home.",
)
# A model can complete this sentence only if its long-range attention is correct.
_RECALL = " Crate {number} held {goods} from {town} for {first} {last}."
_BEFORE_A_CHOICE = re.compile(r"(?= \{(?:first|goods|town)\})")


def long_prompts(start: str, longest: int, count: Callable[[Sequence[str]], list[int]]) -> list[Prompt]:
    """Returns prefixes of the text, from a few words up to `longest` tokens. Half end within its first quarter.

    Each ends where several words could follow, because a faulty engine changes such a choice long before it breaks the
    grammar.
    """
    texts = list(accumulate(_pieces()))
    fitting = bisect_right(texts, longest, key=lambda text: count([start + text])[0])
    cuts = sorted({fitting * step**2 // _PROMPTS**2 for step in range(1, _PROMPTS + 1)} - {0})
    chosen = [start + texts[cut - 1] for cut in cuts]
    return [Prompt(*pair) for pair in zip(chosen, count(chosen), strict=True)]


def _pieces() -> Iterator[str]:
    """Yields the text in pieces, each of which ends just before a name, a town or a kind of goods."""
    generator, crates, piece = random.Random(0), [], "This is the diary of the harbour master."
    for day, number in enumerate(generator.sample(range(100, 1000), _ENTRIES), 1):
        crate = {kind: generator.choice(words.split(", ")) for kind, words in _WORDS.items()} | {"number": str(number)}
        crates.append(crate)
        remark = "" if day % 3 else generator.choice(_REMARKS)
        for template, values in ((generator.choice(_ARRIVALS) + remark, crate), (_RECALL, generator.choice(crates))):
            first, *rest = (part.format_map(values) for part in _BEFORE_A_CHOICE.split(template))
            *whole, piece = piece + first, *rest
            yield from whole
