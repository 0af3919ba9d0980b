"""Chooses the loads at which a pod is timed, and records the results as the curve of a `Speed`."""

from collections.abc import Callable, Sequence
from textwrap import shorten

import numpy as np

from enginefleet.api.interface import LONGEST_REASON, MAX_CURVE_POINTS, CurvePoint, Speed


def loads_up_to(most: int) -> list[int]:
    """Returns numbers of requests in flight that double from 1 to `most`, thinned evenly if they are too many."""
    loads = [*(2**power for power in range((most - 1).bit_length())), most]
    return [loads[round(index)] for index in np.linspace(0, len(loads) - 1, min(len(loads), MAX_CURVE_POINTS))]


def curve_point(in_flight: int, latency_seconds: float, answer_seconds: float) -> CurvePoint:
    """Returns the point of a pod that takes `answer_seconds` to answer `in_flight` requests."""
    latency, rate = (float(f"{value:.3g}") for value in (latency_seconds * 1000, in_flight / answer_seconds))
    return CurvePoint(in_flight=in_flight, latency_ms=latency, requests_per_second=rate)


def timed_points(loads: Sequence[int], time_point: Callable[[int], CurvePoint | None]) -> list[CurvePoint]:
    """Times the loads in the given order, and returns the points by rising load. One that fails is left out."""
    points = []
    for load in loads:
        try:
            points.append(time_point(load))
        except Exception as error:  # the engine has passed its checks, and can serve without this figure
            print(f"The load of {load} at once could not be timed: {error}")
    return sorted(filter(None, points), key=lambda point: point.in_flight)


def with_shape(speed: Speed, shape: str) -> Speed:
    return speed.replace(shape=shorten(shape, LONGEST_REASON))


def chained(curves: Sequence[Sequence[CurvePoint]]) -> list[CurvePoint]:
    """Returns the curve of a request that passes once through each of several models on one GPU."""

    def seconds_at(curve: Sequence[CurvePoint], load: int) -> tuple[float, float]:
        loads, last = [point.in_flight for point in curve], curve[-1]
        queue = max(load - last.in_flight, 0) / last.requests_per_second
        latency = np.interp(load, loads, [point.latency_ms / 1000 for point in curve])
        answer = np.interp(load, loads, [point.in_flight / point.requests_per_second for point in curve])
        return float(latency) + queue, float(answer) + queue

    widest = max(curves, key=lambda curve: (curve[-1].in_flight, len(curve)))
    return [
        curve_point(point.in_flight, *np.sum([seconds_at(curve, point.in_flight) for curve in curves], axis=0))
        for point in widest
    ]
