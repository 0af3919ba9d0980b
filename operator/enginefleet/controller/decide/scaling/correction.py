"""Learns from live latency how much longer real requests take than those that verification timed.

The curves give the ratio between GPU classes. One factor, the slowdown, corrects the level of them all.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean

from enginefleet.api.capacity import ScalingRecord
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.scaling.curve import QUANTILE, Curve, highest
from enginefleet.controller.decide.scaling.load import peak_rate
from enginefleet.controller.views.router import ClassLoad, RouterLoad

_MIN_ANSWERS, _MIN_LATE = 10, 3
_RANGE = (0.01, 1000)
_TOLERANCE_NEAR_TARGET, _TOLERANCE = 1.03, 1.3
_MIN_FALL, _MAX_FALL = 1.1, 1.5
_STEP_AFTER_MISS, _MAX_FOR_MISSES = 1.25, 2
_WINDOWS_KEPT_AFTER_MISS = 10


@dataclass(frozen=True)
class Evidence:
    """What the routers' latest answers say about the curves."""

    at_least: float
    at_most: float
    """The slowdown lies between these. They differ by the queues that a burst or a lack of pods may have caused."""
    is_near_target: bool
    is_unexplained_miss: bool
    """Whether the pods missed the target, though they have not changed and should have held the load."""

    def is_beyond_help(self, record: ScalingRecord) -> bool:
        """Whether the target is still missed after much capacity was added for misses, so that queues are no cause."""
        return self.is_unexplained_miss and record.slowdown >= self.at_least * _MAX_FOR_MISSES


def weigh(
    load: RouterLoad, curves: Mapping[str, Curve], target_seconds: float, capacity: float, *, is_settled: bool
) -> Evidence | None:
    """Returns the evidence, or None if there are too few answers. Queues count only at pods that should cope."""
    classes = {name: seen for name, seen in load.classes.items() if name in curves and _is_telling(seen, curves[name])}
    total, recent = ClassLoad.total(classes.values()), load.arrivals[: load.span_seconds]
    if total.answered < _MIN_ANSWERS:
        return None
    peak = peak_rate(recent, load.span_seconds)
    is_settled = is_settled and peak <= capacity
    burstiness = peak * len(recent) / sum(recent) if any(recent) else 1
    weights = [seen.answered for seen in classes.values()]
    bounds = [_bounds(seen, curves[name], burstiness if is_settled else None) for name, seen in classes.items()]
    at_least, at_most = (fmean(side, weights) for side in zip(*bounds, strict=True))
    is_missed = total.late >= _MIN_LATE and total.late > total.timed * (1 - QUANTILE)
    return Evidence(
        at_least=at_least,
        at_most=at_most,
        is_near_target=(total.quantile_seconds(QUANTILE) or 0) > target_seconds / 2,
        is_unexplained_miss=is_missed and is_settled,
    )


def with_rows(record: ScalingRecord, load: RouterLoad | None) -> ScalingRecord:
    """Records the rows of a request, unless they differ only by chance from those recorded."""
    rows, was = (load and load.rows_per_request) or record.rows_per_request, record.rows_per_request
    is_new = max(rows / was, was / rows) > _TOLERANCE or rows == 1
    return record.replace(rows_per_request=float(f"{rows:.2g}")) if is_new else record


def with_usual_rate(record: ScalingRecord, load: RouterLoad | None) -> ScalingRecord:
    if not (load and load.arrivals):
        return record
    rate = load.mean_rate
    return (
        record
        if math.isclose(rate, record.usual_rate, rel_tol=0.25, abs_tol=1)
        else record.replace(usual_rate=round(rate))
    )


def corrected(record: ScalingRecord, evidence: Evidence, window: timedelta, context: PlanContext) -> ScalingRecord:
    """Raises the slowdown at once, and lowers it step by step. Small differences are noise, and change nothing."""
    was, now = record.slowdown, context.now
    tolerance = _TOLERANCE_NEAR_TARGET if evidence.is_near_target else _TOLERANCE
    has_new_answers = not record.corrected_at or now - record.corrected_at >= window
    has_missed = record.missed_at and now - record.missed_at < window * _WINDOWS_KEPT_AFTER_MISS
    if evidence.at_least > was * tolerance:
        slowdown = evidence.at_least
    elif has_new_answers and evidence.is_unexplained_miss and not evidence.is_beyond_help(record):
        slowdown, record = was * _STEP_AFTER_MISS, record.replace(missed_at=now)
    elif has_new_answers and evidence.at_most < was / _MIN_FALL and not has_missed:
        slowdown = max(evidence.at_most, was / _MAX_FALL)
    else:
        return record
    return record.replace(slowdown=float(f"{slowdown:.3g}"), corrected_at=now)


def _is_telling(seen: ClassLoad, curve: Curve) -> bool:
    return bool(seen.pod_seconds and (seen.answered if curve.streams else seen.timed))


def _bounds(seen: ClassLoad, curve: Curve, burstiness: float | None) -> tuple[float, float]:
    """Returns the least and the most slowdown at which the curve gives one class's latency, at the load that it had.

    The fastest answer met no queue. The mean also shows requests of mixed sizes, but without `burstiness` its queues
    may have any cause.
    """

    def fitting(predict: Callable[[Curve, float], float], rate: float, seconds: float) -> float:
        return highest(lambda factor: predict(curve.slowed(factor), rate) <= seconds, *_RANGE)

    # Pods are counted once a second, so one may have served a second longer.
    high, low = seen.answered / seen.pod_seconds, seen.answered / (seen.pod_seconds + 1)
    if curve.streams:
        stay = seen.in_flight_seconds / seen.answered
        return fitting(Curve.mean_seconds, high, stay), fitting(Curve.mean_seconds, low, stay)
    fastest, mean = seen.fastest or 0, seen.seconds / seen.timed
    by_mean = fitting(Curve.mean_seconds, high * burstiness, mean) if burstiness else 0
    return (
        max(fitting(Curve.own_seconds, high, fastest), by_mean),
        max(fitting(Curve.own_seconds, low, fastest), fitting(Curve.mean_seconds, low, mean)),
    )
