"""How fast a served engine is. A client in Python would hide a fast GPU's speed, so Triton's own clock counts."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from enginefleet.api.interface import Measurements, Speed, SpeedBasis


@dataclass(frozen=True)
class ComputeStats:
    """What Triton has counted since it started."""

    executions: int
    seconds: float


@dataclass(frozen=True)
class _Budget:
    seconds: float
    fewest_rounds: int
    most_rounds: int


_BUDGETS = {SpeedBasis.BRIEF: _Budget(0.5, 1, 50), SpeedBasis.STEADY: _Budget(2, 5, 5000)}


def measure(
    request: Callable[[], object], work: Callable[[], ComputeStats], items: int, instances: int, *, steady: bool
) -> Measurements:
    """`request` sends one request of `items` batch items."""
    basis = SpeedBasis.STEADY if steady else SpeedBasis.BRIEF
    waited, computed, before = [], [], work()
    for seconds in _rounds(request, _BUDGETS[basis]):
        waited.append(seconds)
        # Triton may count an execution only after it has answered.
        if (after := work()).executions > before.executions:
            computed.append((after.seconds - before.seconds) / (after.executions - before.executions))
            before = after
    service = _undisturbed(computed) or _undisturbed(waited)
    if instances > 1:
        with ThreadPoolExecutor(instances) as clients:
            together = [*_rounds(lambda: [*clients.map(lambda _: request(), range(instances))], _BUDGETS[basis])]
        overhead = _undisturbed(waited) - service
        service = min(service, max(_undisturbed(together) - overhead, service) / instances)
    return Measurements(
        latency_milliseconds=round(statistics.median(waited) * 1000, 2),
        throughput_per_second=round(items / statistics.mean(waited), 1),
        speed=Speed.of(1 / service, basis),
    )


def averaged(measured: Sequence[Measurements]) -> Measurements:
    """The first, with the speed of a mix that has as many requests of each."""
    speeds = [each.speed for each in measured if each.speed]
    rate = statistics.harmonic_mean([speed.requests_per_second for speed in speeds])
    return measured[0].replace(speed=Speed.of(rate, speeds[0].basis))


def _rounds(send: Callable[[], object], budget: _Budget) -> Iterator[float]:
    end = time.perf_counter() + budget.seconds
    for done in range(budget.most_rounds):
        if (started := time.perf_counter()) >= end and done >= budget.fewest_rounds:
            return
        send()
        yield time.perf_counter() - started


def _undisturbed(seconds: Sequence[float]) -> float:
    """The lower quartile: cold clocks and other processes only ever add time."""
    return sorted(seconds)[len(seconds) // 4] if seconds else 0
