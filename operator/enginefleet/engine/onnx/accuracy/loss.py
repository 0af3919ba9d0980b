"""Measures what a model's answers lose against the float model's over many rows, and applies `validation`'s limits.

Rounding to eight bits moves each answer at random, so one request says little, and nothing here widens a limit. The
same code judges a recipe on the CPU and its engine through Triton.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.calibration import Loss
from enginefleet.api.spec.build import Validation
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.arrays import Arrays, Infer, shapes_of
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria, OutputErrors
from enginefleet.engine.onnx.accuracy.metrics.segments import Segment, probability_segments
from enginefleet.engine.onnx.accuracy.metrics.tolerance import ORDINARY_TOLERANCE, malformation, masked_as_nan
from enginefleet.engine.onnx.accuracy.output_traits import traits_of
from enginefleet.engine.onnx.inputs.padding import real_tokens, token_masks

_SCORES = re.compile(r"logit|score|prob|class|label", re.IGNORECASE)
_FEATURES = re.compile(r"hidden|embed|feat|pool|latent|state|present|box", re.IGNORECASE)
_Floats = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class _Output:
    """What the graph says of one output."""

    holds_classes: bool
    """Whether it has class scores or an ArgMax of them, if its shape allows that."""
    is_plain: bool
    """Whether the ordinary limits on single values apply to it with no allowance for near ties or underflow."""
    segments: Sequence[Segment]
    axis_names: list[str | int]
    """For each axis, its size, its name, or "" if the graph gives neither."""


@dataclass
class _Mean:
    total: float = 0
    count: int = 0

    def add(self, values: NDArray[Any]) -> None:
        self.total, self.count = self.total + float(values.sum()), self.count + values.size

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class _Sums:
    """The running sums of an output, or of one of its segments."""

    squared_error: float = 0
    squared_expected: float = 0
    squared_actual: float = 0
    cosines: _Mean = field(default_factory=_Mean)

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.squared_error / (self.squared_expected or 1))

    @property
    def cosine(self) -> float | None:
        """The mean over its vectors. Where each row is one number, all rows together are the vector."""
        if self.cosines.count or not self.squared_actual + self.squared_expected:
            return self.cosines.value
        product = (self.squared_actual + self.squared_expected - self.squared_error) / 2
        return product / (math.sqrt(self.squared_actual * self.squared_expected) or math.inf)


@dataclass
class OutputLoss:
    """What one output has lost so far."""

    sums: dict[Segment | None, _Sums] = field(default_factory=lambda: defaultdict(_Sums))
    differing: _Mean = field(default_factory=_Mean)
    """For integers, the values that differ."""
    agreeing: _Mean = field(default_factory=_Mean)
    malformed: str | None = None
    local_fault: str | None = None
    """The first value, slice or decision that is beyond the ordinary limits."""

    @property
    def relative_error(self) -> float:
        return max([self.differing.value or 0, *(sums.relative_error for sums in self.sums.values())])

    @property
    def cosine(self) -> float | None:
        return _lowest(sums.cosine for sums in self.sums.values())


@dataclass(frozen=True)
class Losses:
    """The loss of each output, with the limits that apply."""

    outputs: Mapping[str, OutputLoss]
    validation: Validation
    is_quantized: bool

    @property
    def overall(self) -> Loss | None:
        """The worst figures of any output, rounded so that a limit copied from them passes. None after a NaN."""
        if not self.outputs or any(output.malformed for output in self.outputs.values()):
            return None
        cosine = _lowest(output.cosine for output in self.outputs.values())
        agreement = _lowest(output.agreeing.value for output in self.outputs.values())
        return Loss(
            relative_error=_rounded_up(max(output.relative_error for output in self.outputs.values())),
            cosine=cosine and _rounded_down(cosine),
            top_class_agreement=agreement and _rounded_down(agreement),
        )

    @property
    def squared_error(self) -> float:
        """A smooth measure, to which separate causes add up."""
        return sum(math.inf if each.malformed else each.relative_error**2 for each in self.outputs.values())

    def fault(self, margin: float = 1) -> str | None:
        """Returns which limit an output breaks, if it may use only the share `margin` of the error that each allows."""
        return next(iter(self.faults(margin).values()), None)

    def faults(self, margin: float = 1) -> dict[str, str]:
        """Returns the same for each output that breaks one, by its name."""
        faults = ((name, self._fault(output, margin)) for name, output in self.outputs.items())
        return {name: f"output {name!r} {fault}" for name, fault in faults if fault}

    def check_limits_apply(self) -> None:
        """Raises a Failure if `validation` sets a limit that no output can be held to."""
        if not (loss := self.overall) and self.outputs:
            return
        names = ", ".join(map(repr, list(self.outputs)[:8])) or "none that are not random"
        if self.validation.min_top_class_agreement and not (loss and loss.top_class_agreement is not None):
            message = (
                f"validation.minTopClassAgreement is set, but no output holds class scores (the outputs are {names})."
                " Use validation.minCosine for embeddings"
            )
            raise FieldFailure(Reason.INVALID_SPEC, "spec.validation.minTopClassAgreement", message)
        if self.validation.min_cosine and not (loss and loss.cosine is not None):
            message = f"validation.minCosine is set, but no output holds real numbers (the outputs are {names})"
            raise FieldFailure(Reason.INVALID_SPEC, "spec.validation.minCosine", message)

    def _fault(self, output: OutputLoss, margin: float) -> str | None:
        if output.malformed:
            return output.malformed
        limits, cosine, agreement = self.validation, output.cosine, output.agreeing.value
        has_cosine, has_classes = False, False
        if limits.min_cosine and cosine is not None:
            has_cosine = True
            if 1 - cosine > (1 - limits.min_cosine) * margin**2:
                return f"has a cosine of {_rounded_down(cosine):g}, and minCosine is {limits.min_cosine:g}"
        if (least := limits.min_top_class_agreement) and agreement is not None:
            has_classes = True
            if 1 - agreement > (1 - least) * margin + 1e-9:
                share = _rounded_down(agreement)
                return f"keeps the top class in a share of {share:g}, and minTopClassAgreement is {least:g}"
        # The accuracy check limits the relative error of an engine that is not quantized.
        if not self.is_quantized or (not limits.max_relative_error and (has_cosine or has_classes)):
            return None
        limit = limits.max_relative_error or ORDINARY_TOLERANCE
        if output.relative_error > limit * margin:
            whose = "maxRelativeError" if limits.max_relative_error else "the default limit"
            return f"has relative error {_rounded_up(output.relative_error):g}, and {whose} is {limit:g}"
        if limits.max_relative_error:
            return None
        # Logits on a common offset have a small relative error even where the decisions change.
        if agreement is not None and 1 - agreement > limit * margin + 1e-9:
            return f"keeps the top class in a share of {_rounded_down(agreement):g}, and the default is {1 - limit:g}"
        return output.local_fault


class LossMeter:
    """Measures answers against those of one float model. A random output cannot be measured, and is left out."""

    def __init__(self, model: onnx.ModelProto, validation: Validation, *, is_quantized: bool) -> None:
        self._validation, self._is_quantized = validation, is_quantized
        graph = traits_of(model.graph)
        traits = {name: each for name, each in graph.outputs.items() if each.random is None}
        self._axis_names = {value.name: _axis_names(value) for value in (*model.graph.input, *model.graph.output)}
        segments = probability_segments(model, graph.probabilities)
        scores = [name for name, each in traits.items() if each.choice is None and not _FEATURES.search(name)]
        classes = [name for name in scores if traits[name].is_probability or _SCORES.search(name)] or scores
        chosen = {name: each.indices_of for name, each in traits.items() if each.indices_of is not None}
        classes += [name for name, index in chosen.items() if model.graph.node[index].op_type == "ArgMax"]
        self._outputs = {
            name: _Output(
                holds_classes=name in classes,
                is_plain=each.choice is None and not each.is_probability,
                segments=segments.get(name, ()),
                axis_names=self._axis_names[name],
            )
            for name, each in traits.items()
        }

    def measure(self, requests: Iterable[Arrays], original: Infer, other: Infer) -> Losses:
        """Runs both models on each request. Raises a Failure if the original has no answer."""
        return self.compare((inputs, answer_of(original, inputs), other(inputs)) for inputs in requests)

    def compare(self, answers: Iterable[tuple[Arrays, Arrays, Arrays]]) -> Losses:
        """Takes each request with the original's answer and the other model's."""
        losses = {name: OutputLoss() for name in self._outputs}
        for inputs, expected, actual in answers:
            masks = token_masks(inputs)
            for name, output in self._outputs.items():
                self._add(losses[name], output, actual[name], expected[name], masks)
        return Losses(losses, self._validation, self._is_quantized)

    def _add(
        self, loss: OutputLoss, output: _Output, actual: NDArray[Any], expected: NDArray[Any], masks: Arrays
    ) -> None:
        if actual.shape != expected.shape and not output.is_plain:  # such as other boxes: count it as wholly wrong
            actual = np.zeros_like(expected)
        loss.malformed = loss.malformed or malformation(actual, expected)
        if loss.malformed or not expected.size:
            return
        real = real_tokens({n: m for n, m in masks.items() if self._follows(output, n, expected.ndim)}, expected.shape)
        if expected.dtype.kind in "biu":
            differs = actual != expected if real is None else (actual != expected)[real]
            loss.differing.add(differs)
            if output.holds_classes and not output.is_plain:
                loss.agreeing.add(~differs)
            return
        if real is not None:
            expected = np.where(real.reshape(real.shape + (1,) * (expected.ndim - 2)), expected, np.float32(np.nan))
        expected, actual = masked_as_nan(expected.astype(np.float32)), actual.astype(np.float32)
        for segment in (None, *output.segments):
            at = segment.index(expected.ndim) if segment else (slice(None),)
            _add_values(loss.sums[segment], actual[at], expected[at])
        if output.holds_classes:
            loss.agreeing.add(_agreeing(actual, expected))
        limits = self._validation
        has_default_limit = self._is_quantized and not (limits.max_relative_error or limits.min_cosine)
        if has_default_limit and output.is_plain and not loss.local_fault:
            errors = Criteria(ORDINARY_TOLERANCE, segments=output.segments).measure_locally(
                OutputErrors(0), actual, expected
            )
            loss.local_fault = errors.fault("one of the rows")

    def _follows(self, output: _Output, mask: str, rank: int) -> bool:
        """Whether the output's second axis is the mask's. An embedding may have the same length by chance."""
        own, tokens = (*output.axis_names, "", "")[1], self._axis_names[mask][1]
        if rank > 2:
            return isinstance(own, str) or own == tokens
        return isinstance(own, str) and bool(own) and own == tokens


def answer_of(original: Infer, inputs: Arrays) -> Arrays:
    """Returns the float model's answer to a request of samples, or raises a Failure if it has none."""
    answer = original(inputs)
    for name, array in answer.items():
        if np.isnan(array).any():
            message = f"the original graph itself gives NaN in {name!r} on samples of shapes {shapes_of(inputs)}"
            raise Failure(Reason.INVALID_SAMPLES, message)
    return answer


def _add_values(sums: _Sums, actual: _Floats, expected: _Floats) -> None:
    """Adds the values at which `expected` is not NaN. A vector is a row, or a token of one."""
    counts = ~np.isnan(expected)
    actual, expected = (np.where(counts, array, 0) for array in (actual, expected))
    width = math.prod(expected.shape[2 if expected.ndim == 3 and expected.shape[2] > 1 else 1 :]) or 1
    actual, expected, counts = (array.reshape(-1, width) for array in (actual, expected, counts))

    def products(one: _Floats, other: _Floats) -> NDArray[np.float64]:
        return np.asarray(np.einsum("ij,ij->i", one, other, dtype=np.float64))

    own, right, difference = products(actual, actual), products(expected, expected), actual - expected
    sums.squared_error += float(products(difference, difference).sum())
    sums.squared_expected += float(right.sum())
    sums.squared_actual += float(own.sum())
    if width > 1:
        lengths = np.sqrt(own * right)
        cosines = np.divide(products(actual, expected), lengths, out=(own == right).astype(float), where=lengths > 0)
        sums.cosines.add(cosines[counts.any(axis=1)])


def _agreeing(actual: _Floats, expected: _Floats) -> NDArray[np.bool_]:
    """Returns, for each row, token or pixel, whether its top class is one of the original's."""
    is_channels_first = expected.ndim > 3 and (1 < expected.shape[1] <= expected.shape[-1] or expected.shape[-1] == 1)
    axis = 1 if is_channels_first else -1
    if expected.ndim < 2 or expected.shape[axis] < 2:
        return np.zeros(0, bool)
    actual, expected = (np.where(np.isnan(expected), -np.inf, array) for array in (actual, expected))
    best = expected.max(axis=axis, keepdims=True)
    chosen = np.take_along_axis(expected, actual.argmax(axis=axis, keepdims=True), axis)
    return np.asarray((chosen == best)[np.isfinite(best)])


def _axis_names(value: onnx.ValueInfoProto) -> list[str | int]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _lowest(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value is not None), default=None)


def _rounded_up(error: float) -> float:
    """Rounds to three digits."""
    step = 10.0 ** (math.floor(math.log10(error)) - 2) if error else 1
    return float(f"{math.ceil(error / step - 1e-6) * step:.3g}")


def _rounded_down(share: float) -> float:
    """Rounds to five decimals."""
    return min(math.floor(share * 1e5 + 1e-6) / 1e5, 1)
