"""Chooses the layers that stay in FP16, from a bounded number of runs on the calibrating rows.

The squared errors of separate layers add up. So each is measured alone, and those with the most error for their work
are left out, as few of them as will do.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

Ranges = list[float]
"""For each layer, the range of its input, or 0 if it stays in FP16."""

LEAST_SHARE = 0.5
"""Eight bits at best halve a layer's time, so quantizing less of the work than this gains too little."""


def share_of(ranges: Ranges, shares: Sequence[float]) -> float:
    return sum(share for extent, share in zip(ranges, shares, strict=True) if extent) + 1e-9


def ever_fewer_layers(
    ranges: Ranges, shares: Sequence[float], squared_error: Callable[[Ranges], float], runs: int
) -> list[Ranges]:
    """Returns `ranges`, and then the same without more and more sensitive layers, down to LEAST_SHARE of the work.

    Neighbouring layers go together if there are more of them than `runs`.
    """
    quantized = [index for index, extent in enumerate(ranges) if extent]
    groups = [set(group.tolist()) for group in np.array_split(quantized, min(runs, len(quantized)))]

    def error_for_its_work(group: set[int]) -> float:
        alone = [extent * (index in group) for index, extent in enumerate(ranges)]
        return squared_error(alone) / share_of(alone, shares)

    steps = [ranges]
    for group in sorted(groups, key=error_for_its_work, reverse=True):
        fewer = [extent * (index not in group) for index, extent in enumerate(steps[-1])]
        if share_of(fewer, shares) >= LEAST_SHARE:
            steps.append(fewer)
    return steps


def first_passing(steps: Sequence[Ranges], passes: Callable[[Ranges], bool]) -> Ranges:
    """Returns the first of the steps after `steps[0]` that passes, by bisection, or else the last."""
    if len(steps) < 3 or not passes(steps[-1]):
        return steps[-1]
    return steps[bisect_left(steps, True, lo=1, hi=len(steps) - 1, key=passes)]
