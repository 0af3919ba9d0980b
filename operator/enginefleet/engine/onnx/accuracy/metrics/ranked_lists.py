"""Checks that near ties explain the order of a long list of chosen items, such as detections.

Where scores lie close together, almost any single item may stand at any place, so checking item by item would pass a
wrong list. But rounding moves an item only a little way, so the first N items of two correct lists are nearly the same
set, for every N.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_ITEMS, _MAX_COLUMNS, _MAX_VARIANTS = 2048, 16, 8
_SHORTEST_PREFIX = 8
_EXEMPT_ITEMS, _EXEMPT_SHARE = 4, 0.02


def keeps_ranking(actual: NDArray[Any], variants: Sequence[NDArray[Any]], tolerance: float) -> bool:
    """Whether each prefix of `actual` differs from the original's by at most about twice what the variants' do.

    Each array has one row for each item. The first variant is the original's list, and the others come from perturbed
    scores.
    """
    length = min(_MAX_ITEMS, *map(len, (actual, *variants)))
    if length < _SHORTEST_PREFIX:
        return True
    columns = slice(None, None, -(-actual.shape[1] // _MAX_COLUMNS))
    known = np.unique(variants[0][: 2 * length, columns].astype(np.float64), axis=0)
    random, noise = np.random.default_rng(0), tolerance * (actual.dtype.kind == "f")

    def identities(items: NDArray[Any], noise: float) -> NDArray[np.intp]:
        """Returns the nearest original item to each item. `noise` blurs those that an engine's error would confuse."""
        values = items[:length, columns].astype(np.float64)
        values *= 1 + noise * random.uniform(-1, 1, values.shape)
        return np.asarray((np.square(known).sum(axis=1) - 2 * values @ known.T).argmin(axis=1))

    def difference(listed: NDArray[np.intp], count: int) -> int:
        ours, theirs = (np.bincount(each[:count], minlength=len(known)) for each in (listed, original))
        return int(np.abs(ours - theirs).sum())

    original, given = identities(variants[0], 0), identities(actual, 0)
    acceptable = [identities(variant, noise) for variant in variants[: _MAX_VARIANTS + 1]]
    return all(
        difference(given, count)
        <= 2 * max(difference(listed, count) for listed in acceptable) + _EXEMPT_ITEMS + _EXEMPT_SHARE * count
        for count in np.geomspace(_SHORTEST_PREFIX, length, 12).round().astype(int)
    )
