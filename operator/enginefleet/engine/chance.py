"""Compare outputs that depend on random numbers. No two runs agree, but their distributions must."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEVIATIONS = 6
_MOST_VALUES = 1 << 16
_WIDER = 16  # in variance


def how_draws_differ(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float) -> str | None:
    """Names the property in which the engine's draws differ from the original's by more than chance explains."""
    views = {"size": lambda draw: [draw.size], "magnitude": _magnitude}
    if len({draw.shape for draw in (*actual, *expected)}) == 1:
        views["mean"] = lambda draw: draw.ravel()[:: draw.size // _MOST_VALUES + 1]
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
    return None


def _magnitude(draw: NDArray[Any]) -> list[Any]:
    return [np.sqrt(np.square(draw, dtype=np.float64).sum() / max(draw.size, 1))]


def _means_differ(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> bool:
    """Differences of two draws show the noise alone, and their products how much of it moves together."""
    repeats = (ours == ours[0]).all()  # TensorRT need not draw anew for each request
    noise = np.concatenate([_differences(draws) for draws in ((theirs,) if repeats else (ours, theirs))])
    products = noise @ noise.T
    variance = products.diagonal().mean()
    deviation = np.sqrt(2 * np.square(products[~np.eye(len(noise), dtype=bool)]).mean())
    by_chance = (variance + _DEVIATIONS * deviation) * (1 / len(theirs) + (1 if repeats else 1 / len(ours)))
    distance = np.linalg.norm(ours.mean(axis=0) - theirs.mean(axis=0))
    # Fresh draws give chance a second try before an engine is failed, but one that repeats itself gets none.
    return not distance <= np.sqrt(by_chance) * (2 if repeats else 1) + tolerance * np.linalg.norm(theirs.mean(axis=0))


def _spreads_wider(ours: NDArray[Any], theirs: NDArray[Any], tolerance: float) -> bool:
    rounding = np.square(tolerance * theirs.mean(axis=0)).sum()
    return bool(ours.var(axis=0).sum() > _WIDER * theirs.var(axis=0).sum() + rounding)


def _differences(draws: NDArray[Any]) -> NDArray[Any]:
    pairs = len(draws) // 2
    return np.asarray((draws[:pairs] - draws[pairs : 2 * pairs]) / np.sqrt(2))
