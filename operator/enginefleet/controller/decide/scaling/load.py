"""Estimates a model's request rate from the arrivals that its routers have counted."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

# Random arrivals crowd together by three deviations every few minutes, so that counts only if a queue confirms it.
_DEVIATIONS, _DEVIATIONS_WITH_QUEUE = 5, 3
_LEAST_FALL, _MOST_FALL = 0.1, 2 / 3


def present_rate(arrivals: Sequence[int], span: int, queued: int = 0) -> float:
    """Returns the mean of the last `span` seconds, or the rate of a burst that has just begun. The newest is first."""
    totals = [0, *accumulate(arrivals[:span])]
    steady = totals[-1] / max(len(totals) - 1, 1)
    deviations = _DEVIATIONS_WITH_QUEUE if queued else _DEVIATIONS
    return max(
        [steady, *(totals[n] / n for n in _shorter(len(totals) - 1) if _is_burst(totals[n], n, steady, deviations))]
    )


def highest_mean(arrivals: Sequence[int], span: int) -> float:
    """Returns the highest mean of any `span` seconds, or of all if there are fewer."""
    return _most_within([0, *accumulate(arrivals)], span := max(min(span, len(arrivals)), 1)) / span


def peak_rate(arrivals: Sequence[int], span: int) -> float:
    """Returns the highest mean of any `span` seconds, or the rate of the highest burst."""
    totals, span = [0, *accumulate(arrivals)], max(min(span, len(arrivals)), 1)
    most = {n: _most_within(totals, n) for n in (*_shorter(span), span)}
    steady = most[span] / span
    return max([steady, *(count / n for n, count in most.items() if _is_burst(count, n, steady))])


def with_memory(peak: float, outgrown: float, span: int) -> float:
    """Returns the rate that last made the mix grow, unless the peak is clearly lower, so that no mix flaps."""
    by_chance = _DEVIATIONS * math.sqrt(outgrown / span)
    # For a handful of requests, chance exceeds the rate itself, and without a cap the mix would never shrink.
    fall = min(max(by_chance, _LEAST_FALL * outgrown), _MOST_FALL * outgrown)
    return max(peak, outgrown) if peak > outgrown - fall else peak


def with_backlog(rate: float, queued: int, capacity: float, start_seconds: float) -> float:
    """Adds the rate that clears the queue that waits once new pods are ready, in twice their start's time."""
    return min(rate + (max(rate - capacity, 0) + queued / start_seconds) / 2, 2 * rate)


def _most_within(totals: Sequence[int], seconds: int) -> int:
    return max((later - earlier for earlier, later in zip(totals, totals[seconds:], strict=False)), default=0)


def _shorter(span: int) -> Iterator[int]:
    return (1 << power for power in range((span - 1).bit_length()) if span)


def _is_burst(count: int, seconds: int, steady: float, deviations: float = _DEVIATIONS) -> bool:
    # The square root of a Poisson count has a deviation of a half, whatever its mean.
    return math.sqrt(count) - math.sqrt(steady * seconds) > deviations / 2
