"""Measures the speed of a served engine.

The overhead of a Python client would hide a fast GPU's speed, so the time comes from Triton's own statistics.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from enginefleet.api.interface import Measurements, Speed, SpeedBasis


@dataclass(frozen=True)
class ComputeStats:
    """The executions that Triton has counted for a model since it started, and their total time."""

    executions: int
    seconds: float


@dataclass(frozen=True)
class _TimeBudget:
    seconds: float
    min_rounds: int
    max_rounds: int


_BUDGETS = {SpeedBasis.BRIEF: _TimeBudget(0.5, 1, 50), SpeedBasis.STEADY: _TimeBudget(2, 5, 5000)}


def measure(
    request: Callable[[], object],
    compute_stats: Callable[[], ComputeStats],
    items: int,
    instances: int,
    *,
    steady: bool,
) -> Measurements:
    """Measures latency, throughput and speed. `request` sends one request of `items` batch items.

    With several instances, concurrent requests show how much of the work really runs in parallel.
    """
    basis = SpeedBasis.STEADY if steady else SpeedBasis.BRIEF
    waited, computed, before = [], [], compute_stats()
    for seconds in _rounds(request, _BUDGETS[basis]):
        waited.append(seconds)
        # Triton may count an execution only after it has answered.
        if (after := compute_stats()).executions > before.executions:
            computed.append((after.seconds - before.seconds) / (after.executions - before.executions))
            before = after
    service = _lower_quartile(computed) or _lower_quartile(waited)
    if instances > 1:
        with ThreadPoolExecutor(instances) as clients:
            together = [*_rounds(lambda: [*clients.map(lambda _: request(), range(instances))], _BUDGETS[basis])]
        overhead = _lower_quartile(waited) - service
        service = min(service, max(_lower_quartile(together) - overhead, service) / instances)
    return Measurements(
        latency_milliseconds=round(statistics.median(waited) * 1000, 2),
        throughput_per_second=round(items / statistics.mean(waited), 1),
        speed=Speed.of(1 / service, basis),
    )


def averaged(measured: Sequence[Measurements]) -> Measurements:
    """Returns the first measurements, with the speed of a mix that has equally many requests of each shape."""
    speeds = [each.speed for each in measured if each.speed]
    rate = statistics.harmonic_mean([speed.requests_per_second for speed in speeds])
    return measured[0].replace(speed=Speed.of(rate, speeds[0].basis))


def _rounds(send: Callable[[], object], budget: _TimeBudget) -> Iterator[float]:
    end = time.perf_counter() + budget.seconds
    for done in range(budget.max_rounds):
        if (started := time.perf_counter()) >= end and done >= budget.min_rounds:
            return
        send()
        yield time.perf_counter() - started


def _lower_quartile(seconds: Sequence[float]) -> float:
    """Returns the time without disturbances: low GPU clocks and other processes only ever add to it."""
    return sorted(seconds)[len(seconds) // 4] if seconds else 0
