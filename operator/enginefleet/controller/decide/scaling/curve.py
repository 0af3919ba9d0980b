"""Predicts one pod's latency under a load, from what verification measured.

Verification times a fixed number of requests at once. Real requests arrive at random, so some must also queue.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Self

from enginefleet.api.interface import Speed

QUANTILE = 0.99
_MAX_UTILIZATION = 0.95  # closer to the limit, a small error in the speed makes a queue that never clears


class _Point(NamedTuple):
    rate: float
    seconds: float
    in_flight: float


@dataclass(frozen=True)
class Curve:
    """One pod's latency against its load. Rates are in requests a second."""

    points: tuple[_Point, ...]
    """The measurements, by rising rate."""
    streams: bool
    """Whether latency ends at the first token, while the request goes on occupying the pod."""

    @classmethod
    def of(cls, speed: Speed, *, streams: bool) -> Self:
        measured = [_Point(p.requests_per_second, p.latency_ms / 1000, p.in_flight) for p in speed.curve or []]
        points = measured[:1] or [_Point(speed.requests_per_second, 1 / speed.requests_per_second, 1)]
        for point in measured[1:]:
            points += [point] if point.rate > points[-1].rate else []
        return cls(tuple(points), streams)

    def slowed(self, factor: float) -> Self:
        """Returns the curve for requests that take `factor` times as long. A longer answer delays no first token."""
        delay = 1 if self.streams else factor
        return replace(self, points=tuple(_Point(p.rate / factor, p.seconds * delay, p.in_flight) for p in self.points))

    @property
    def idle_seconds(self) -> float:
        return self.points[0].seconds

    @property
    def max_rate(self) -> float:
        return self.points[-1].rate

    def capacity(self, target_seconds: float) -> float:
        """Returns the highest rate at which 99% of requests meet the target, which is 0 if an idle pod misses it."""
        return _capacity(self, target_seconds)

    def own_seconds(self, rate: float) -> float:
        """Returns the latency of a request that waits for no other."""
        return self._at(rate).seconds if rate < self.max_rate else math.inf

    def tail_seconds(self, rate: float) -> float:
        """Returns the latency that 99% of requests stay within."""
        if rate >= self.max_rate:
            return math.inf
        own, rest_of_pass, queue_chance, queue_seconds = self._parts(rate)
        busy = min(rate * own, 1)
        return (
            own
            + rest_of_pass * (1 - (1 - QUANTILE) / max(busy, 1 - QUANTILE))
            + queue_seconds * math.log(max(queue_chance / (1 - QUANTILE), 1))
        )

    def mean_seconds(self, rate: float) -> float:
        """Returns how long a request stays on average, until the end of its answer."""
        if rate >= self.max_rate:
            return math.inf
        own, rest_of_pass, queue_chance, queue_seconds = self._parts(rate)
        point = self._at(rate)
        stay = point.in_flight / point.rate if self.streams else own + rest_of_pass * min(rate * own, 1) / 2
        return stay + queue_chance * queue_seconds

    def _parts(self, rate: float) -> tuple[float, float, float, float]:
        """Returns a request's own time, that of a batch that it may find running, and the chance and mean of a queue.

        The queue is M/D/c's. Its chance is Sakasegawa's approximation, and its length falls off exponentially.
        """
        own, utilization = self._at(rate).seconds, max(rate / self.max_rate, 1e-9)
        at_once = self.points[-1].in_flight
        chance = utilization ** (math.sqrt(2 * (at_once + 1)) - 1)
        batches = at_once > 1 and not self.streams
        return own, own if batches else 0, chance, -1 / (2 * math.log(utilization) * self.max_rate)

    def _at(self, rate: float) -> _Point:
        """Interpolates the measurements. Time grows evenly with the requests in flight, and not with the rate."""
        for low, high in pairwise(self.points):
            if low.rate < rate <= high.rate:
                below, above = low.in_flight * (rate / low.rate - 1), high.in_flight * (1 - rate / high.rate)
                share = below / (below + above)
                return _Point(rate, *(a + (b - a) * share for a, b in zip(low[1:], high[1:], strict=True)))
        return self.points[0]


def highest(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Returns, to within 0.1%, the highest value between two positive ones for which `holds` is true, or else `low`."""
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


@lru_cache(maxsize=4096)
def _capacity(curve: Curve, target_seconds: float) -> float:
    if curve.idle_seconds > target_seconds:
        return 0
    most = curve.max_rate * _MAX_UTILIZATION
    return highest(lambda rate: curve.tail_seconds(rate) <= target_seconds, most / 1000, most)
