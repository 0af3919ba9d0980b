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
_MAX_UTILIZATION = 0.98  # closer to the limit, a small error in the speed makes a queue that never clears
_BATCH_DEVIATIONS = 1.25  # fitted to a simulation of one pod, with batches of 4 to 128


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
    is_by_rows: bool = False
    """Whether each request has one row, and shares a batch with others."""
    pooled_rate: float = 0
    routers: int = 1
    """The load of all the pods among which these routers balance."""

    @classmethod
    def of(cls, speed: Speed, *, streams: bool) -> Self:
        measured = [_Point(p.requests_per_second, p.latency_ms / 1000, p.in_flight) for p in speed.curve or []]
        points = measured[:1] or [_Point(speed.requests_per_second, 1 / speed.requests_per_second, 1)]
        for point in measured[1:]:
            points += [point] if point.rate > points[-1].rate else []
        return cls(tuple(points), streams, bool(speed.batched))

    def with_rows(self, rows: float) -> Self:
        """Returns the curve for requests of this many rows on average, of which fewer fit a batch."""
        if not self.is_by_rows or rows <= 1:
            return self
        points: list[_Point] = []
        for requests in sorted({max(point.in_flight // rows, 1) for point in self.points}):
            load = min(requests * rows, self.points[-1].in_flight)
            rate = load / self._interpolated(load, lambda point: point.in_flight / point.rate) / rows
            if not points or rate > points[-1].rate:
                points.append(_Point(rate, self._interpolated(load, lambda point: point.seconds), requests))
        return replace(self, points=tuple(points), is_by_rows=False)

    def slowed(self, factor: float) -> Self:
        """Returns the curve for requests that take `factor` times as long. A longer answer delays no first token."""
        delay = 1 if self.streams else factor
        return replace(self, points=tuple(_Point(p.rate / factor, p.seconds * delay, p.in_flight) for p in self.points))

    def pooled(self, rate: float, routers: int) -> Self:
        """Returns the curve of a pod that shares this load with others, which take the requests that would queue."""
        return self if self.streams else replace(self, pooled_rate=rate, routers=routers)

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
        own, rest_of_pass, queue_chance, _ = self._parts(rate)
        utilization = max(rate / self.max_rate, 1e-9)
        if rest_of_pass:
            # The slowest requests are in batches that chance has enlarged, and a long pass fills the next batch too.
            rows = 1 + rate * own + _BATCH_DEVIATIONS * math.sqrt(rate * own / (1 - utilization))
            own = rest_of_pass = self._interpolated(rows, lambda point: point.seconds)
        busy = min(rate * own, 1)
        # Long waits are likelier than the mean queue suggests.
        tail_chance, tail_rate = queue_chance / math.sqrt(utilization), _decay(utilization) * self.max_rate
        alone = math.log(max(tail_chance / (1 - QUANTILE), 1)) / tail_rate
        # A router's queue moves as fast as its share of all the pods, but it does not see what the others have sent.
        pods = max(self.pooled_rate / self.routers / self.max_rate, 1)
        queue = min(alone, alone / pods + (self.routers - 1) * own)
        return own + rest_of_pass * (1 - (1 - QUANTILE) / max(busy, 1 - QUANTILE)) + queue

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

    def _interpolated(self, in_flight: float, value: Callable[[_Point], float]) -> float:
        for low, high in pairwise(self.points):
            if in_flight <= high.in_flight:
                share = max(in_flight - low.in_flight, 0) / (high.in_flight - low.in_flight)
                return value(low) + (value(high) - value(low)) * share
        return value(self.points[-1])


def _decay(utilization: float) -> float:
    """Returns how fast the chance of a longer queue falls. It solves `utilization * (e ** decay - 1) = decay`."""
    decay = -2 * math.log(utilization)
    for _ in range(4):
        decay = math.log1p(decay / utilization)
    return decay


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
