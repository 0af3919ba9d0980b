"""Estimates a model's request rate from the arrivals that its routers have counted."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

_DEVIATIONS = 3  # random arrivals seldom crowd together by more


def present_rate(arrivals: Sequence[int], span: int) -> float:
    """Returns the mean of the last `span` seconds, or the rate of a burst that has just begun. The newest is first."""
    totals = [0, *accumulate(arrivals[:span])]
    steady = totals[-1] / max(len(totals) - 1, 1)
    return max([steady, *(totals[n] / n for n in _shorter(len(totals) - 1) if _is_burst(totals[n], n, steady))])


def peak_rate(arrivals: Sequence[int], span: int) -> float:
    """Returns the highest mean of any `span` seconds, or the rate of the highest burst."""
    totals, span = [0, *accumulate(arrivals)], max(min(span, len(arrivals)), 1)
    most = {
        n: max((later - earlier for earlier, later in zip(totals, totals[n:], strict=False)), default=0)
        for n in (*_shorter(span), span)
    }
    steady = most[span] / span
    return max([steady, *(count / n for n, count in most.items() if _is_burst(count, n, steady))])


def with_backlog(rate: float, queued: int, capacity: float, start_seconds: float) -> float:
    """Adds the rate that clears, in the time of a pod's start, the requests that will wait once new pods are ready."""
    return min(rate + max(rate - capacity, 0) + queued / start_seconds, 2 * rate)


def _shorter(span: int) -> Iterator[int]:
    return (1 << power for power in range((span - 1).bit_length()) if span)


def _is_burst(count: int, seconds: int, steady: float) -> bool:
    return count - _DEVIATIONS * math.sqrt(count) > steady * seconds
