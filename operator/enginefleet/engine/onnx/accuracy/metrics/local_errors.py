"""Errors that one norm over a whole output hides: in one value, in one slice, or in a decision.

Each is given as a share of its limit, so above 1 it fails. Every limit grows with the tolerance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.onnx.accuracy.metrics.spread import Floats, sample_of, spread_of

LOOSE_TOLERANCE = 0.1  # from this tolerance on, any value may be off by that share of itself
_SMALLEST_NORMAL_FP16 = 2.0**-14  # a GPU may flush what is smaller to zero
_STEP_OF_FP16 = 2.0**-10
_FEWEST_IN_A_SLICE, _FEWEST_IN_A_LINE, _MOST_IN_A_LINE = 6, 8, 128
_SHIFT = 0.01  # of a value, beyond the tolerance
_CONTRAST = 10
_THRESHOLDS = (0, 0.5)
# Multiples of measured noise. The largest of millions of errors is many times their mean.
_NOISE_IN_A_VALUE, _NOISE_IN_A_SLICE, _NOISE_IN_A_DECISION = 8, 2, 20
_WORST_RUNS = 2.5  # times the worst error in a quantized graph's own runs


@dataclass(frozen=True, order=True)
class LocalError:
    share: float = 0
    """Of the limit."""
    what: str = ""
    """Completes "output 'y' ..."."""

    def within(self, part: str) -> "Excess":
        return LocalError(self.share, self.what + part)


@dataclass(frozen=True)
class LimitFactors:
    """A value may be off by the largest of these multiples."""

    spread: float
    distance: float
    size: float
    logit: float
    """For a probability, whose error is steepest at 0.5."""

    @classmethod
    def of_a_value(cls, tolerance: float) -> "Limits":
        return cls(0.55 + 5 * tolerance, 0.3 + 4 * tolerance, _size(tolerance), 0.75 + 3 * tolerance)

    @classmethod
    def of_a_slice(cls, tolerance: float) -> "Limits":
        return cls(0.07 + 5 * tolerance, 0.03 + 3 * tolerance, _size(tolerance) * 0.6, 0.15 + 3 * tolerance)


def _size(tolerance: float) -> float:
    """A few steps of FP16, or one of BF16."""
    return max(0.003 + tolerance / 10, _loosened(tolerance))


def _loosened(tolerance: float) -> float:
    return 4 * (tolerance - LOOSE_TOLERANCE / 2)


class LocalLimits:
    """What the original's answer says about the error that each of its values may have."""

    def __init__(self, expected: NDArray[Any], tolerance: float) -> None:
        """Values that are NaN are left out."""
        self._expected = expected.astype(np.float32, copy=False)
        self._tolerance = tolerance
        self._spread, self._sizes = spread_of(self._expected), np.nan_to_num(np.abs(self._expected))
        peak = float(self._sizes.max())
        self._are_probabilities = peak <= 1 and not (self._expected < 0).any()
        self._least = _SMALLEST_NORMAL_FP16 if self._are_probabilities else min(_SMALLEST_NORMAL_FP16, peak / 10 or 1)
        self._noise: Floats | float = 0
        self._peaks: Floats | float = 0

    def allow_for(self, noise: Floats) -> None:
        """`noise` is each value's standard deviation between sound answers."""
        self._noise, self._peaks = noise, _NOISE_IN_A_VALUE * noise

    def allow_for_runs(self, deviations: Sequence[Floats]) -> None:
        """A few sound answers say little about one value, and much about its slices."""
        unit = np.maximum(self._spread.around, self._spread.distance / 2)
        squares = pooled = np.asarray(sum(np.square(deviation / unit) for deviation in deviations)) / len(deviations)
        for axis in range(unit.ndim):
            pooled = np.maximum(pooled, squares.mean(_other_axes(axis, unit.ndim), keepdims=True))
        self._noise = np.sqrt(np.maximum(squares, np.median(sample_of(squares)))) * unit
        # Now and then a token takes another course altogether, and the next run may hit any other.
        worst = max(float(np.abs(deviation / unit).max()) for deviation in deviations)
        self._peaks = np.maximum(_NOISE_IN_A_VALUE * np.sqrt(pooled), _WORST_RUNS * worst) * unit

    def allowance(self, limits: LimitFactors, noise: Floats | float = 0) -> Floats:
        # Where channels differ but hardly vary, rounding goes by their differences.
        spreads = limits.spread * max(1, _CONTRAST * self._tolerance * self._spread.contrast)
        allowed = np.maximum(self._spread.around * np.float32(spreads), self._spread.distance * limits.distance)
        np.maximum(allowed, self._sizes * limits.size + self._least, out=allowed)
        if self._are_probabilities:
            np.maximum(allowed, self._sizes * (1 - self._sizes) * limits.logit, out=allowed)
        return np.asarray(allowed if np.isscalar(noise) else np.hypot(allowed, noise))

    def errors(self, actual: NDArray[Any]) -> Floats:
        """Less a small shift of the whole output, or of a whole row of logits. The norm judges those."""
        with np.errstate(invalid="ignore"):
            signed = np.nan_to_num(actual.astype(np.float32) - self._expected, copy=False)
        shifts = [np.median(sample_of(signed))]
        if (width := signed.shape[-1]) >= _FEWEST_IN_A_LINE:
            shifts.append(np.median(signed[..., :: width // _MOST_IN_A_LINE + 1], axis=-1, keepdims=True))
        errors, bound = np.abs(signed), self._sizes * (_SHIFT + self._tolerance)
        for shift in shifts:
            np.minimum(errors, np.abs(signed - np.clip(shift, -bound, bound)), out=errors)
        return np.asarray(errors)

    def worst_value(self, actual: NDArray[Any], errors: Floats, spared: float = 0) -> LocalError:
        """`spared` is the share of the values that may be anything."""
        shares = errors / self.allowance(LimitFactors.of_a_value(self._tolerance), self._peaks)
        rank = shares.size - 1 - int(min(spared, 1) * (shares.size - 1))
        at = np.unravel_index(np.argpartition(shares.ravel(), rank)[rank] if spared else shares.argmax(), shares.shape)
        what = f"has {float(actual[at]):.4g} in place of {self._expected[at]:.4g} at {_index(at)}"
        return LocalError(float(shares[at]), what)

    def worst_slice(self, errors: Floats) -> LocalError:
        allowed = self.allowance(LimitFactors.of_a_slice(self._tolerance), _NOISE_IN_A_SLICE * self._noise)
        unit = np.maximum(self._spread.around, allowed / 10)
        wrong, allowed, worst = np.square(errors / unit), np.square(allowed / unit), LocalError()
        for axis, size in enumerate(errors.shape):
            if errors.size >= size * _FEWEST_IN_A_SLICE:
                others = _other_axes(axis, errors.ndim)
                # Without its worst value, which has a limit of its own.
                shares = np.sqrt(np.maximum(wrong.sum(others) - wrong.max(others), 0) / allowed.sum(others))
                at = [str(shares.argmax()) if index == axis and size > 1 else ":" for index in range(errors.ndim)]
                worst = max(worst, LocalError(float(shares.max()), f"is off throughout [{', '.join(at)}]"))
        return worst

    def worst_decision(self, actual: NDArray[Any], errors: Floats) -> LocalError:
        """A decision may change only by the noise that the engine shows in the other values."""
        unit = np.maximum(self._spread.around, self._spread.distance / 2)
        if self._are_probabilities:
            np.maximum(unit, self._sizes * (1 - self._sizes), out=unit)
        noise = errors / unit
        # Values that are exact, as zeros and saturated probabilities are, would hide the noise in the rest.
        telling = sample_of(noise[np.abs(self._sizes - 0.5) < 0.49] if self._are_probabilities else noise)
        usual = float(np.quantile(telling, 0.75)) if telling.size else 0

        def margin(at: tuple[Any, ...], nearby: Floats | float) -> Floats:
            units = np.maximum(2 * self._tolerance, _NOISE_IN_A_DECISION * np.maximum(usual, nearby))
            own = np.broadcast_to(self._peaks, errors.shape)[at]
            sizes = max(2 * _STEP_OF_FP16, _loosened(self._tolerance))
            return np.asarray(unit[at] * units + self._sizes[at] * sizes + self._least + own)

        worst = LocalError()
        for axis in range(min(1, errors.ndim - 1), errors.ndim):
            best, chosen = self._changed_maxima(actual, axis)
            if len(best[0]):
                shares = (self._expected[best] - self._expected[chosen]) / margin(best, _in_line(noise, best, axis))
                at, other = (_index([index[shares.argmax()] for index in place]) for place in (best, chosen))
                what = f"has its top value along axis {axis} at {other} in place of {at}"
                worst = max(worst, LocalError(float(shares.max()), what))
        for threshold, crossed in self._crossings(actual):
            nearby = np.max([_in_line(noise, crossed, axis) for axis in range(errors.ndim)], axis=0)
            shares = errors[crossed] / (margin(crossed, nearby) + 3 * self._tolerance * unit[crossed])
            place = tuple(index[shares.argmax()] for index in crossed)
            what = f"has {float(actual[place]):.4g} in place of {self._expected[place]:.4g} at {_index(place)}"
            worst = max(worst, LocalError(float(shares.max()), f"{what}, across the threshold {threshold:g}"))
        return worst

    def _changed_maxima(self, actual: NDArray[Any], axis: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        left_out = np.isnan(self._expected)
        best, chosen = (np.where(left_out, -np.inf, a).argmax(axis, keepdims=True) for a in (self._expected, actual))
        lines = np.nonzero(best != chosen)
        return (*lines[:axis], best[lines], *lines[axis + 1 :]), (*lines[:axis], chosen[lines], *lines[axis + 1 :])

    def _crossings(self, actual: NDArray[Any]) -> Iterator[tuple[float, tuple[Any, ...]]]:
        for threshold in _THRESHOLDS:
            above, below = self._expected > threshold, self._expected < threshold
            if len((crossed := np.nonzero((above & (actual < threshold)) | (below & (actual > threshold))))[0]):
                yield threshold, crossed


def _in_line(noise: Floats, at: tuple[Any, ...], axis: int) -> Floats:
    """The usual noise in the line through each place. Some tokens and regions round worse than the rest."""
    if (size := noise.shape[axis]) < _FEWEST_IN_A_LINE:
        return np.zeros(len(at[0]), np.float32)
    first = np.clip(at[axis] - _FEWEST_IN_A_LINE, 0, max(size - 2 * _FEWEST_IN_A_LINE, 0))
    window = first + np.arange(min(size, 2 * _FEWEST_IN_A_LINE))[:, np.newaxis]
    return np.asarray(np.median(noise[(*at[:axis], window, *at[axis + 1 :])], axis=0))


def _other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(index for index in range(rank) if index != axis)


def _index(at: Any) -> str:
    return str([int(index) for index in at])
