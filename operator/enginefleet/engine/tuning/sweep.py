"""Chooses the loads at which one setting is measured, and finds its goodput."""

from collections.abc import Callable
from statistics import fmean

from enginefleet.engine.task import LoadPoint
from enginefleet.engine.tuning.choice import NOISE

_BISECTIONS, _REPEATS = 5, 3
_CLOSE_ENOUGH = 1.05


def best_load(measure: Callable[[int], LoadPoint], capacity: int, max_latency_ms: float | None) -> LoadPoint:
    """Returns the load with the highest rate within the latency limit, or a lone request's if even that misses it.

    `measure` keeps a number of requests in flight. `capacity` is how many Triton can work on at once.
    """
    limit, lone = max_latency_ms or float("inf"), measure(1)
    if lone.p99_ms > limit:
        return lone
    within, over = [lone], None
    for load in sorted({capacity, 2 * capacity} - {1}):  # at twice its capacity, every instance finds a full batch
        if (point := measure(load)).p99_ms > limit:
            over = point
            break
        within.append(point)
    for _ in range(_BISECTIONS):
        low = within[-1]
        if not over or over.in_flight <= max(low.in_flight + 1, low.in_flight * _CLOSE_ENOUGH):
            break
        # Latency grows about linearly with the load.
        share = min(max((limit - low.p99_ms) / (over.p99_ms - low.p99_ms), 0.05), 0.95)
        point = measure(low.in_flight + max(int(share * (over.in_flight - low.in_flight)), 1))
        if point.p99_ms > limit:
            over = point
        else:
            within.append(point)
    top = max(point.requests_per_second for point in within)
    best = next(point for point in reversed(within) if point.requests_per_second * NOISE >= top)
    # The best of several noisy figures is too high, so the rate is measured afresh.
    again = fmean(measure(best.in_flight).requests_per_second for _ in range(_REPEATS))
    return best.replace(requests_per_second=float(f"{again:.4g}"))
