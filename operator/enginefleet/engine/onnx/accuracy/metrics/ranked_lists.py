"""Whether a long list of chosen items, such as detections, is, as a whole, one that near ties explain.

Where scores lie close, every place in the list is open, and almost any single item may stand there. But rounding moves
an item only a little way, so the first N items of two sound lists are nearly the same, for every N.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MOST_ITEMS, _MOST_COLUMNS, _MOST_VARIANTS = 2048, 16, 8
_SHORTEST_PREFIX = 8
_SPARED_ITEMS, _SPARED_SHARE = 4, 0.02


def keeps_ranking(actual: NDArray[Any], variants: Sequence[NDArray[Any]], tolerance: float) -> bool:
    """Each has one row for an item. The first variant is the original's list, and the others follow nudged scores."""
    length = min(_MOST_ITEMS, *map(len, (actual, *variants)))
    if length < _SHORTEST_PREFIX:
        return True
    columns = slice(None, None, -(-actual.shape[1] // _MOST_COLUMNS))
    known = np.unique(variants[0][: 2 * length, columns].astype(np.float64), axis=0)
    random, noise = np.random.default_rng(0), tolerance * (actual.dtype.kind == "f")

    def identities(items: NDArray[Any], noise: float) -> NDArray[np.intp]:
        """The nearest of the original's items. Noise confuses those that an engine's own error would."""
        values = items[:length, columns].astype(np.float64)
        values *= 1 + noise * random.uniform(-1, 1, values.shape)
        return np.asarray((np.square(known).sum(axis=1) - 2 * values @ known.T).argmin(axis=1))

    def difference(listed: NDArray[np.intp], count: int) -> int:
        ours, theirs = (np.bincount(each[:count], minlength=len(known)) for each in (listed, original))
        return int(np.abs(ours - theirs).sum())

    original, given = identities(variants[0], 0), identities(actual, 0)
    sound = [identities(variant, noise) for variant in variants[: _MOST_VARIANTS + 1]]
    return all(
        difference(given, count)
        <= 2 * max(difference(listed, count) for listed in sound) + _SPARED_ITEMS + _SPARED_SHARE * count
        for count in np.geomspace(_SHORTEST_PREFIX, length, 12).round().astype(int)
    )
