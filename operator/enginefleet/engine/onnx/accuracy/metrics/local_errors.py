"""Measures the errors that one norm over a whole output hides.

A norm is dominated by the largest values, so it misses a wrong score beside pixel coordinates, or one wrong row of
many. Three local errors are therefore measured against how much the expected output varies nearby (`spread.py`):

- a *value*: the worst single element;
- a *slice*: the worst row, token or channel, as a root mean square;
- a *decision*: a changed argmax along an axis, or a value that crosses 0 or 0.5.

Each is given as a share of its limit, so it fails above 1. Every limit grows with the tolerance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.accuracy.metrics.spread import Floats, sample_of, spread_of
from enginefleet.engine.onnx.accuracy.metrics.tolerance import SMALLEST_NORMAL_FP16

LOOSE_TOLERANCE = 0.1  # from this tolerance on, any value may be off by that share of itself
_FP16_EPSILON = 2.0**-10
_MIN_SLICE_VALUES, _MIN_LINE_VALUES, _MAX_LINE_VALUES = 6, 8, 128
_MAX_SHIFT = 0.01  # the share of a value, beyond the tolerance, that a common shift may explain
_CONTRAST = 10
_THRESHOLDS = (0, 0.5)
# Multiples of measured noise. The largest of millions of errors is many times their mean.
_NOISE_IN_A_VALUE, _NOISE_IN_A_SLICE, _NOISE_IN_A_DECISION = 8, 2, 20
_NOISE_IN_A_WRONG_ROW = 4
_WORST_RUN_FACTOR = 2.5  # times the worst error in a quantized graph's own runs


@dataclass(frozen=True, order=True)
class LocalError:
    """The worst value, slice or decision of an output."""

    share: float = 0
    """The error as a share of its limit."""
    description: str = ""
    """What is wrong, worded to follow "output 'y'"."""

    def within(self, segment: str) -> "LocalError":
        return LocalError(self.share, self.description + segment)


@dataclass(frozen=True)
class LimitFactors:
    """The factors of a value's limit, which is the largest of the four products."""

    spread: float
    """The factor of the output's spread around the value."""
    distance: float
    """The factor of the value's distance from the median of its slice."""
    magnitude: float
    """The factor of the value's own magnitude."""
    logit: float
    """For a probability p, the factor of p(1 - p), which is about the error that its logit may have."""

    @classmethod
    def of_a_value(cls, tolerance: float) -> "LimitFactors":
        return cls(0.55 + 5 * tolerance, 0.3 + 4 * tolerance, _magnitude_factor(tolerance), 0.75 + 3 * tolerance)

    @classmethod
    def of_a_slice(cls, tolerance: float) -> "LimitFactors":
        return cls(0.07 + 5 * tolerance, 0.03 + 3 * tolerance, _magnitude_factor(tolerance) * 0.6, 0.15 + 3 * tolerance)


def _magnitude_factor(tolerance: float) -> float:
    """Returns a relative error of a few steps of FP16, or one of BF16."""
    return max(0.003 + tolerance / 10, _loosened(tolerance))


def _loosened(tolerance: float) -> float:
    return 4 * (tolerance - LOOSE_TOLERANCE / 2)


class LocalLimits:
    """The limit for the error of each value of an output, derived from the expected output."""

    def __init__(self, expected: NDArray[Any], tolerance: float) -> None:
        """NaN in `expected` marks the values to leave out."""
        self._expected = expected.astype(np.float32, copy=False)
        self._tolerance = tolerance
        self._spread, self._magnitudes = spread_of(self._expected), np.nan_to_num(np.abs(self._expected))
        peak = float(self._magnitudes.max())
        self._are_probabilities = peak <= 1 and not (self._expected < 0).any()
        self._floor = SMALLEST_NORMAL_FP16 if self._are_probabilities else min(SMALLEST_NORMAL_FP16, peak / 10 or 1)
        self._noise: Floats | float = 0
        self._peak_noise: Floats | float = 0

    def allow_for_noise(self, noise: Floats) -> None:
        """Widens the limits by `noise`, each value's standard deviation between acceptable answers."""
        self._noise, self._peak_noise = noise, _NOISE_IN_A_VALUE * noise

    def allow_for_runs(self, deviations: Sequence[Floats]) -> None:
        """Widens the limits by the noise in a few acceptable answers.

        A few runs say little about one value, so their noise is pooled over each of its slices.
        """
        unit = np.maximum(self._spread.around, self._spread.distance / 2)
        squares = pooled = np.asarray(sum(np.square(deviation / unit) for deviation in deviations)) / len(deviations)
        for axis in range(unit.ndim):
            pooled = np.maximum(pooled, squares.mean(_other_axes(axis, unit.ndim), keepdims=True))
        self._noise = np.sqrt(np.maximum(squares, np.median(sample_of(squares)))) * unit
        # Occasionally a token comes out quite differently, and in the next run it may be any other token.
        worst = max(float(np.abs(deviation / unit).max()) for deviation in deviations)
        self._peak_noise = np.maximum(_NOISE_IN_A_VALUE * np.sqrt(pooled), _WORST_RUN_FACTOR * worst) * unit

    def allowance(self, factors: LimitFactors, noise: Floats | float = 0) -> Floats:
        """Returns the absolute error that each value may have."""
        # Where channels lie far apart but each hardly varies, rounding error scales with the gaps between them.
        spreads = factors.spread * max(1, _CONTRAST * self._tolerance * self._spread.contrast)
        allowed = np.maximum(self._spread.around * np.float32(spreads), self._spread.distance * factors.distance)
        np.maximum(allowed, self._magnitudes * factors.magnitude + self._floor, out=allowed)
        if self._are_probabilities:
            np.maximum(allowed, self._magnitudes * (1 - self._magnitudes) * factors.logit, out=allowed)
        return np.asarray(allowed if np.isscalar(noise) else np.hypot(allowed, noise))

    def errors(self, actual: NDArray[Any]) -> Floats:
        """Returns each value's absolute error, less a small shift of the whole output or of a whole row of logits.

        Such a shift is left to the overall error.
        """
        with np.errstate(invalid="ignore"):
            signed = np.nan_to_num(actual.astype(np.float32) - self._expected, copy=False)
        shifts = [np.median(sample_of(signed))]
        if (width := signed.shape[-1]) >= _MIN_LINE_VALUES:
            shifts.append(np.median(signed[..., :: width // _MAX_LINE_VALUES + 1], axis=-1, keepdims=True))
        errors, bound = np.abs(signed), self._magnitudes * (_MAX_SHIFT + self._tolerance)
        for shift in shifts:
            np.minimum(errors, np.abs(signed - np.clip(shift, -bound, bound)), out=errors)
        return np.asarray(errors)

    def worst_value(self, actual: NDArray[Any], errors: Floats, exempt_share: float = 0) -> LocalError:
        """Returns the value that is furthest beyond its limit, after the worst `exempt_share` of them."""
        shares = errors / self.allowance(LimitFactors.of_a_value(self._tolerance), self._peak_noise)
        rank = shares.size - 1 - int(min(exempt_share, 1) * (shares.size - 1))
        at = np.unravel_index(
            np.argpartition(shares.ravel(), rank)[rank] if exempt_share else shares.argmax(), shares.shape
        )
        description = f"has {float(actual[at]):.4g} in place of {self._expected[at]:.4g} at {_index(at)}"
        return LocalError(float(shares[at]), description)

    def worst_slice(self, errors: Floats, *, only_rows: bool = False) -> LocalError:
        """Returns the slice, along any axis, whose root-mean-square error uses the most of its limit.

        With `only_rows`, it looks for a row that is wholly wrong.
        """
        noise = (_NOISE_IN_A_WRONG_ROW if only_rows else _NOISE_IN_A_SLICE) * self._noise
        allowed = self.allowance(LimitFactors.of_a_slice(self._tolerance), noise)
        unit = np.maximum(self._spread.around, allowed / 10)
        wrong, allowed, worst = np.square(errors / unit), np.square(allowed / unit), LocalError()
        for axis, size in enumerate(errors.shape[:1] if only_rows else errors.shape):
            if errors.size >= size * _MIN_SLICE_VALUES:
                others = _other_axes(axis, errors.ndim)
                # The slice's worst value is left out, since it has a limit of its own.
                shares = np.sqrt(np.maximum(wrong.sum(others) - wrong.max(others), 0) / allowed.sum(others))
                at = [str(shares.argmax()) if index == axis and size > 1 else ":" for index in range(errors.ndim)]
                worst = max(worst, LocalError(float(shares.max()), f"is off throughout [{', '.join(at)}]"))
        return worst

    def worst_decision(self, actual: NDArray[Any], errors: Floats) -> LocalError:
        """Returns the changed argmax or crossed threshold that the engine's noise in other values explains least."""
        unit = np.maximum(self._spread.around, self._spread.distance / 2)
        if self._are_probabilities:
            np.maximum(unit, self._magnitudes * (1 - self._magnitudes), out=unit)
        noise = errors / unit
        # Values that are exact, as zeros and saturated probabilities are, would hide the noise in the rest.
        inexact = sample_of(noise[np.abs(self._magnitudes - 0.5) < 0.49] if self._are_probabilities else noise)
        usual = float(np.quantile(inexact, 0.75)) if inexact.size else 0

        def margin(at: tuple[Any, ...], nearby: Floats | float) -> Floats:
            units = np.maximum(2 * self._tolerance, _NOISE_IN_A_DECISION * np.maximum(usual, nearby))
            own = np.broadcast_to(self._peak_noise, errors.shape)[at]
            sizes = max(2 * _FP16_EPSILON, _loosened(self._tolerance))
            return np.asarray(unit[at] * units + self._magnitudes[at] * sizes + self._floor + own)

        worst = LocalError()
        for axis in range(min(1, errors.ndim - 1), errors.ndim):
            best, chosen = self._changed_maxima(actual, axis)
            if len(best[0]):
                shares = (self._expected[best] - self._expected[chosen]) / margin(best, _line_noise(noise, best, axis))
                at, other = (_index([index[shares.argmax()] for index in place]) for place in (best, chosen))
                description = f"has its top value along axis {axis} at {other} in place of {at}"
                worst = max(worst, LocalError(float(shares.max()), description))
        for threshold, crossed in self._crossings(actual):
            nearby = np.max([_line_noise(noise, crossed, axis) for axis in range(errors.ndim)], axis=0)
            shares = errors[crossed] / (margin(crossed, nearby) + 3 * self._tolerance * unit[crossed])
            place = tuple(index[shares.argmax()] for index in crossed)
            description = f"has {float(actual[place]):.4g} in place of {self._expected[place]:.4g} at {_index(place)}"
            worst = max(worst, LocalError(float(shares.max()), f"{description}, across the threshold {threshold:g}"))
        return worst

    def _changed_maxima(self, actual: NDArray[Any], axis: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Returns the indices of the expected and the actual maxima along an axis, wherever they differ."""
        left_out = np.isnan(self._expected)
        best, chosen = (np.where(left_out, -np.inf, a).argmax(axis, keepdims=True) for a in (self._expected, actual))
        lines = np.nonzero(best != chosen)
        return (*lines[:axis], best[lines], *lines[axis + 1 :]), (*lines[:axis], chosen[lines], *lines[axis + 1 :])

    def _crossings(self, actual: NDArray[Any]) -> Iterator[tuple[float, tuple[Any, ...]]]:
        for threshold in _THRESHOLDS:
            above, below = self._expected > threshold, self._expected < threshold
            if len((crossed := np.nonzero((above & (actual < threshold)) | (below & (actual > threshold))))[0]):
                yield threshold, crossed


def _line_noise(noise: Floats, at: tuple[Any, ...], axis: int) -> Floats:
    """Returns the median noise near each index along an axis. Some tokens and regions round worse than the rest."""
    if (size := noise.shape[axis]) < _MIN_LINE_VALUES:
        return np.zeros(len(at[0]), np.float32)
    first = np.clip(at[axis] - _MIN_LINE_VALUES, 0, max(size - 2 * _MIN_LINE_VALUES, 0))
    window = first + np.arange(min(size, 2 * _MIN_LINE_VALUES))[:, np.newaxis]
    return np.asarray(np.median(noise[(*at[:axis], window, *at[axis + 1 :])], axis=0))


def _other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(index for index in range(rank) if index != axis)


def _index(at: Any) -> str:
    return str([int(index) for index in at])
