"""Estimates how much an output varies around each of its values, which is the scale for that value's error.

A *slice* is all values with one index on one axis: a row, a token, a channel or a line of pixels. A value's *spread* is
the typical variation of the whole output, times a factor for each slice that holds the value. So a detector's score is
measured against the variation of scores, even where it lies beside boxes in pixels.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_MIN_DISTINCT = 6  # fewer values may lie close together by chance
_SAMPLED_PER_SLICE, _SAMPLED_IN_ALL = 256, 1 << 14
_OUTLIER = 3  # in spreads


@dataclass(frozen=True)
class Spread:
    """The variation of an output around each of its values."""

    around: Floats
    """The spread of each value."""
    distance: Floats
    """Each value's distance from its slice's median, on the axis whose medians fit best.

    It counts because the error of a peak scales with the peak.
    """
    contrast: float
    """The typical distance from the median, in spreads. It is large where channels differ but hardly vary."""


def spread_of(values: Floats) -> Spread:
    """Returns the spread of an output. NaN marks the values to leave out."""
    median = float(np.nan_to_num(_centres(sample_of(values)[np.newaxis]))[0])
    axes = [axis for axis, size in enumerate(values.shape) if 1 < size < values.size]
    centres = {axis: _centres(_sampled(values, axis)) for axis in axes}
    distance = np.abs(values - median)
    nearest = distance.copy()
    for axis in axes:
        from_centres = np.fmin(np.abs(values - median), np.abs(values - _along(centres[axis], axis, values.ndim)))
        np.fmin(nearest, from_centres, out=nearest)
        distance = min(distance, from_centres, key=_order_of_magnitude)
    # Equal values, such as padding or what a ReLU cut off, say nothing about how much the others vary.
    nearest[nearest == 0] = np.nan
    typical = float(_medians(_distinct(sample_of(nearest)[np.newaxis]))[0][0])
    around = np.full([1] * values.ndim, typical if typical > 0 else abs(median) or 1, values.dtype)
    for axis in axes:
        units, near = _sampled(np.broadcast_to(around, values.shape), axis), _sampled(nearest, axis)
        # A channel may lie at every row's median by chance, so its spread is small only if it stays near its own too.
        own = np.fmax(near, np.abs(_sampled(values, axis) - centres[axis][:, np.newaxis]))
        own[np.isnan(near)] = np.nan
        factors = np.maximum(_factors(near / units), np.minimum(_factors(own / units), 1))
        around = around * _along(factors, axis, values.ndim)
    around = np.broadcast_to(around, values.shape)
    some = sample_of(values)
    offsets = np.minimum(np.abs(some - median), np.abs(some)) / sample_of(around)
    return Spread(around, np.nan_to_num(distance, copy=False), 2 * float(np.quantile(np.nan_to_num(offsets), 0.25)))


def sample_of(values: Floats) -> Floats:
    """Returns enough values for a median, taken from the same places in all arrays of one shape."""
    return _sampled(values[np.newaxis], 0, _SAMPLED_IN_ALL).ravel()


def _order_of_magnitude(distances: Floats) -> float:
    some = sample_of(distances)
    return float(np.log(some[some > 0]).mean()) if (some > 0).any() else np.inf


def _along(vector: Floats, axis: int, rank: int) -> Floats:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])


def _sampled(values: Floats, axis: int, most: int = _SAMPLED_PER_SLICE) -> Floats:
    """Returns a row of values for each slice. They are picked at random, since a stride could hit only one channel."""
    moved = np.moveaxis(values, axis, 0)
    if (size := values.size // len(moved)) <= most:
        return moved.reshape(len(moved), size)
    places = np.sort(np.random.default_rng(0).choice(size, most, replace=False))
    index: tuple[Any, ...] = (slice(None), *np.unravel_index(places, moved.shape[1:]))
    return np.asarray(moved[index])


def _distinct(rows: Floats) -> Floats:
    """Returns each row sorted, with its repeated values turned into NaN at the end."""
    ordered = np.sort(rows, axis=1)
    ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = np.nan
    return np.sort(ordered, axis=1)


def _medians(ordered: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Returns the median and the number of values of each row that `_distinct` gave."""
    counts = np.count_nonzero(~np.isnan(ordered), axis=1)
    return ordered[np.arange(len(ordered)), np.maximum(counts - 1, 0) // 2], counts


def _centres(rows: Floats) -> Floats:
    """Returns the median of each row's distinct values, or NaN where they are too few."""
    medians, counts = _medians(_distinct(rows))
    return np.where(counts >= _MIN_DISTINCT, medians, np.nan)


def _factors(distances: Floats) -> Floats:
    """Returns each slice's factor. It is small only if all distances are small, and large only if most are large."""
    ordered = _distinct(distances)
    medians, counts = _medians(ordered)
    mean_squares = np.nansum(np.square(np.minimum(ordered, _OUTLIER)), axis=1) / np.maximum(counts, 1)
    factors = np.fmax(medians, np.sqrt(mean_squares)).astype(distances.dtype)
    return np.asarray(np.maximum(factors, np.where(counts >= _MIN_DISTINCT - 1, 1e-12, 1)), distances.dtype)
