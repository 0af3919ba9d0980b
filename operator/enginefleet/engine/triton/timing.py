"""Measures the speed of a served engine.

The overhead of a Python client would hide a fast GPU's speed, so the time comes from Triton's own statistics.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from enginefleet.api.interface import CurvePoint, Measurements, Speed, SpeedBasis
from enginefleet.engine.load_curve import curve_point, loads_up_to, timed_points

Request = Callable[[], object]


@dataclass(frozen=True)
class ComputeStats:
    """The executions that Triton has counted for a model since it started, and their total time."""

    executions: int
    seconds: float
    requests: int = 0
    request_seconds: float = 0
    """The time for which it has held those requests, their wait in its queue included."""


@dataclass(frozen=True)
class Batches:
    """The batches of up to `most` rows that Triton forms. `of` returns what sends one as a single request."""

    most: int
    of: Callable[[int], Request]


@dataclass(frozen=True)
class _TimeBudget:
    seconds: float
    min_rounds: int
    max_rounds: int


@dataclass(frozen=True)
class _Timing:
    waited: list[float]
    """What a lone client waited for each answer."""
    compute: float
    """What Triton counted for such a request."""

    @property
    def overhead(self) -> float:
        return max(_lower_quartile(self.waited) - self.compute, 0)


_BUDGETS = {SpeedBasis.BRIEF: _TimeBudget(0.5, 1, 50), SpeedBasis.STEADY: _TimeBudget(2, 5, 5000)}
# The seconds are for all further points of a curve together, and the rounds for each.
_CURVE_BUDGETS = {SpeedBasis.BRIEF: _TimeBudget(0.15, 1, 5), SpeedBasis.STEADY: _TimeBudget(1, 3, 50)}


def measure(
    request: Request,
    compute_stats: Callable[[], ComputeStats],
    items: int,
    instances: int,
    *,
    steady: bool,
    batches: Batches | None = None,
) -> Measurements:
    """Measures latency, throughput, and speed with its curve. `request` sends one request of `items` batch items.

    With several instances, concurrent requests show how much of the work really runs in parallel.
    """
    basis = SpeedBasis.STEADY if steady else SpeedBasis.BRIEF
    budget, curve_budget = _BUDGETS[basis], _CURVE_BUDGETS[basis]
    if batches and not steady:  # a slow model's first and last points overrun the curve's budget, so this makes room
        budget = replace(budget, seconds=budget.seconds - 2 * curve_budget.seconds)
    alone = _alone(request, compute_stats, budget)
    all_busy = _together(request, alone, instances, budget)

    def point(load: int, seconds: float) -> CurvePoint:
        return curve_point(load, seconds + alone.overhead, seconds)

    most = instances * (batches.most if batches else 1)
    loads = sorted({load if load < instances else load - load % instances for load in loads_up_to(most)})
    end = time.perf_counter() + curve_budget.seconds

    def time_point(load: int) -> CurvePoint | None:
        rows, busy = max(load // instances, 1), min(load, instances)
        is_usual = not batches or rows == items
        if is_usual and busy in (1, instances):
            return point(load, alone.compute if busy == 1 else all_busy)
        if (left := end - time.perf_counter()) <= 0 and load not in (1, most) and not steady:
            return None
        share = replace(curve_budget, seconds=left / 3)
        if not batches or is_usual:
            return point(load, _together(request, alone, busy, share))
        batch = batches.of(rows)
        return point(load, _together(batch, _alone(batch, compute_stats, share), busy, share))

    curve = timed_points([*dict.fromkeys([1, *loads[::-1]])], time_point)
    return Measurements(
        latency_milliseconds=round(statistics.median(alone.waited) * 1000, 2),
        throughput_per_second=round(items / statistics.mean(alone.waited), 1),
        speed=Speed.of(instances / all_busy, basis).replace(curve=curve, batched=bool(batches) or None),
    )


def averaged(measured: Sequence[Measurements]) -> Measurements:
    """Returns the first measurements, with the rate of a mix that has equally many requests of each shape."""
    speeds = [each.speed for each in measured if each.speed]
    rate = statistics.harmonic_mean([speed.requests_per_second for speed in speeds])
    mixed = Speed.of(rate, speeds[0].basis)
    return measured[0].replace(speed=speeds[0].replace(requests_per_second=mixed.requests_per_second))


def _alone(request: Request, compute_stats: Callable[[], ComputeStats], budget: _TimeBudget) -> _Timing:
    waited, computed, before = [], [], compute_stats()
    for seconds in _rounds(request, budget):
        waited.append(seconds)
        # Triton may count an execution only after it has answered.
        if (after := compute_stats()).executions > before.executions:
            computed.append((after.seconds - before.seconds) / (after.executions - before.executions))
            before = after
    return _Timing(waited, _lower_quartile(computed) or _lower_quartile(waited))


def _together(request: Request, alone: _Timing, count: int, budget: _TimeBudget) -> float:
    """Returns how long Triton computes for `count` requests at once, which is at most their time one by one."""
    if count == 1:
        return alone.compute
    with ThreadPoolExecutor(count) as clients:
        waited = [*_rounds(lambda: [*clients.map(lambda _: request(), range(count))], budget)]
    return min(max(_lower_quartile(waited) - alone.overhead, alone.compute), alone.compute * count)


def _rounds(send: Request, budget: _TimeBudget) -> Iterator[float]:
    end = time.perf_counter() + budget.seconds
    for done in range(budget.max_rounds):
        if (started := time.perf_counter()) >= end and done >= budget.min_rounds:
            return
        send()
        yield time.perf_counter() - started


def _lower_quartile(seconds: Sequence[float]) -> float:
    """Returns the time without disturbances: low GPU clocks and other processes only ever add to it."""
    return sorted(seconds)[len(seconds) // 4] if seconds else 0
