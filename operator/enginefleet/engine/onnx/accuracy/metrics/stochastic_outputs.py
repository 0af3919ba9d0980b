"""Compares outputs that depend on random numbers. No two runs agree, but their distributions must.

A *draw* is the output of one run. The draws of the engine and of the original are compared by their size, magnitude,
mean and variance, and differ only if chance does not explain the gap.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.accuracy.metrics.local_errors import LocalLimits
from enginefleet.engine.onnx.accuracy.metrics.tolerance import masked_as_nan

_STANDARD_DEVIATIONS = 6
_MAX_VALUES = 1 << 16
_MAX_VARIANCE_RATIO = 16


def differing_statistic(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float
) -> str | None:
    """Returns the name of a statistic in which the two sets of draws differ by more than chance, if there is one."""
    views = {"size": lambda draw: [draw.size], "magnitude": _magnitude}
    if len({draw.shape for draw in (*actual, *expected)}) == 1:
        views["mean"] = lambda draw: draw.ravel()[:: draw.size // _MAX_VALUES + 1]
    for name, view in views.items():
        ours, theirs = (np.array([view(draw) for draw in draws], np.float64) for draws in (actual, expected))
        usable = np.isfinite(theirs).all(axis=0)
        if _means_differ(ours[:, usable], theirs[:, usable], tolerance):
            return name
        if (
            name == "mean"
            and actual[0].dtype.kind == "f"
            and _spreads_wider(ours[:, usable], theirs[:, usable], tolerance)
        ):
            return "spread"
    if "mean" in views and actual[0].dtype.kind == "f" and _a_value_differs(actual, expected, tolerance):
        return "mean in some of its values"
    return None


def _a_value_differs(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float) -> bool:
    """Whether the mean of any single value differs. In a norm, the noise of large values hides the small ones."""
    if not expected[0].size or all(np.array_equal(draw, actual[0]) for draw in actual):
        return False  # one draw, repeated, may hold a rare event
    with np.errstate(invalid="ignore", over="ignore"):
        (ours, our_variance), (theirs, their_variance) = _moments(actual), _moments(expected)
        noise = np.nan_to_num(np.sqrt(our_variance + their_variance))
    # A mean that is mostly noise would pass for the output's spread.
    limits = LocalLimits(
        np.where(np.abs(theirs) < _STANDARD_DEVIATIONS * noise, np.nan, masked_as_nan(theirs)), tolerance
    )
    limits.allow_for_noise(noise)
    return limits.worst_value(ours, limits.errors(ours)).share > 1


def _moments(draws: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the mean of each value, and the variance of that mean."""
    mean = np.asarray(sum(draw.astype(np.float64) for draw in draws)) / len(draws)
    return mean, np.asarray(sum(np.square(draw - mean) for draw in draws)) / (len(draws) * (len(draws) - 1))


def _magnitude(draw: NDArray[Any]) -> list[Any]:
    return [np.sqrt(np.square(draw, dtype=np.float64).sum() / max(draw.size, 1))]


def _means_differ(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> bool:
    """Whether the mean vectors lie further apart than the noise and the tolerance explain.

    The difference of two draws is pure noise, and the products of such differences show how correlated it is.
    """
    repeats = (ours == ours[0]).all()  # TensorRT need not draw anew for each request
    noise = np.concatenate([_differences(draws) for draws in ((theirs,) if repeats else (ours, theirs))])
    products = noise @ noise.T
    variance = products.diagonal().mean()
    deviation = np.sqrt(2 * np.square(products[~np.eye(len(noise), dtype=bool)]).mean())
    by_chance = (variance + _STANDARD_DEVIATIONS * deviation) * (1 / len(theirs) + (1 if repeats else 1 / len(ours)))
    distance = np.linalg.norm(ours.mean(axis=0) - theirs.mean(axis=0))
    # Fresh draws get another round before they fail. Repeated ones would fail it alike, so their limit doubles.
    return not distance <= np.sqrt(by_chance) * (2 if repeats else 1) + tolerance * np.linalg.norm(theirs.mean(axis=0))


def _spreads_wider(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> bool:
    rounding = np.square(tolerance * theirs.mean(axis=0)).sum()
    return bool(ours.var(axis=0).sum() > _MAX_VARIANCE_RATIO * theirs.var(axis=0).sum() + rounding)


def _differences(draws: NDArray[Any]) -> NDArray[Any]:
    pairs = len(draws) // 2
    return np.asarray((draws[:pairs] - draws[pairs : 2 * pairs]) / np.sqrt(2))
