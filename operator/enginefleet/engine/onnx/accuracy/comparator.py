"""Compares each output of an engine with the expected one, in the way that suits that output.

Most outputs are measured directly by `metrics/criteria.py`. Some can differ between two correct engines, and get an
allowance first:

- after a TopK, an ArgMax or a threshold, nearly equal scores may fall either way (`near_ties.py`);
- tiny values and probabilities may underflow in FP16 (`metrics/tolerance.py`);
- a quantized graph has rounding noise of its own (`quantization_error.py`);
- a random output can only be compared in distribution (`metrics/stochastic_outputs.py`).
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.interface import LONGEST_REASON
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, Infer
from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria, OutputErrors
from enginefleet.engine.onnx.accuracy.metrics.local_errors import LOOSE_TOLERANCE
from enginefleet.engine.onnx.accuracy.metrics.segments import probability_segments
from enginefleet.engine.onnx.accuracy.metrics.stochastic_outputs import differing_statistic
from enginefleet.engine.onnx.accuracy.metrics.tolerance import is_tiny, malformation, nearest_resolvable
from enginefleet.engine.onnx.accuracy.near_ties import NearTies, TieMargin
from enginefleet.engine.onnx.accuracy.output_stats import OutputStats
from enginefleet.engine.onnx.accuracy.output_traits import traits_of
from enginefleet.engine.onnx.accuracy.quantization_error import (
    MAX_QUANTIZATION_ERROR,
    QuantizationError,
    QuantizedGraph,
    QuantizedRuns,
)
from enginefleet.engine.onnx.graph.nms import MAX_NMS_CANDIDATES
from enginefleet.engine.onnx.graph.nodes import describe_nodes

_MIN_DRAWS, _MAX_DRAWS = 6, 48  # runs of a random output in one round
_SECONDS_PER_ROUND, _SECONDS_FOR_ALL_DRAWS = 0.5, 5
_MIN_QUANTIZED_RUNS, _MAX_QUANTIZED_RUNS = 2, 12
_ROUGH_TOLERANCE = 0.25
_ANY_ERROR = 4  # a recipe promises nothing for inputs that are unlike its samples


class WrongOutputError(Failure):
    """One or more outputs of a response are wrong. `messages` has a sentence for each, by name."""

    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__(Reason.ACCURACY_LOSS, ". ".join(messages.values()))
        self.messages = messages


@dataclass(frozen=True)
class ComparedOutput:
    """One output of one response, with its errors at the comparator's tolerance."""

    name: str
    actual: NDArray[Any]
    expected: NDArray[Any]
    errors: OutputErrors
    errors_at: Callable[[float], OutputErrors]
    """Measures it again at another tolerance."""


class OutputComparator:
    """Compares the responses of one engine with the expected ones, and keeps statistics for each output."""

    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        tolerance: float,
        *,
        in_fp16: bool,
        quantized: QuantizedGraph | None = None,
        on_compared: Callable[[ComparedOutput], None] = lambda _: None,
    ) -> None:
        """`model` is the original graph, read from `path`. `quantized` is given if the engine's graph is quantized.

        `on_compared` is called for each output of each response, unless that output is random.
        """
        self._on_compared = on_compared
        self.tolerance, self._in_fp16, self._quantized = tolerance, in_fp16, quantized
        self._is_from_recipe = bool(quantized and quantized.is_from_recipe)
        self._is_own_reference = self._is_from_recipe or bool(quantized and quantized.path == path)
        self.max_quantization_error = max(_ANY_ERROR if self._is_from_recipe else MAX_QUANTIZATION_ERROR, tolerance)
        graph_traits = traits_of(model.graph)
        self._traits, self._ties = graph_traits.outputs, NearTies(path, graph_traits)
        self._segments = probability_segments(model, graph_traits.probabilities)
        causes = {index for n in self._traits.values() for index in (n.random, n.choice) if index is not None}
        self._node_names = {index: describe_nodes([model.graph.node[index]]) for index in causes}
        self.stats = {name: OutputStats() for name in self._traits}
        self._quantization_errors: dict[str, QuantizationError] = defaultdict(QuantizationError)
        self._drawing_seconds = 0.0

    @property
    def largest_error(self) -> float | None:
        return max((stats.error for stats in self.stats.values() if stats.error is not None), default=None)

    @property
    def repeatable_outputs(self) -> dict[str, bool]:
        """The outputs that are not random, each with whether a near tie can change it."""
        return {name: traits.has_steps for name, traits in self._traits.items() if traits.random is None}

    @property
    def has_compared(self) -> bool:
        return any(stats.is_compared for stats in self.stats.values())

    def check(
        self,
        label: str,
        inputs: Arrays,
        expected: Arrays | None,
        engine: Infer,
        original: Infer,
        distinct_rows: int | None = None,
    ) -> None:
        """Runs the engine on one request, and raises unless every output passes.

        Without `expected`, only NaN and Inf fail. `original` is run again only for random outputs. `distinct_rows` is
        given if the batch repeats its first rows.
        """
        quantized_runs = None
        if self._quantized and expected:
            exact = expected if self._is_own_reference else None
            quantized_runs = QuantizedRuns(self._quantized, inputs, exact, distinct_rows)
        faults = {}
        for name, actual in engine(inputs).items():
            if expected is None:
                faults[name] = _malformed(actual, label)
            elif self._traits[name].random is None:
                errors_at = partial(self._compare, name, inputs, actual, expected[name], quantized_runs)
                self.stats[name].add(errors := errors_at(self.tolerance))
                self._on_compared(ComparedOutput(name, actual, expected[name], errors, errors_at))
                faults[name] = errors.fault(label)
            else:
                fault = _malformed(actual, label) if np.isfinite(expected[name]).all() else None
                faults[name] = fault or self._distribution_fault(name, label, inputs, engine, original)
        self._raise_faults(faults)

    def check_roughly(self, label: str, inputs: Arrays, expected: Arrays, engine: Infer) -> None:
        """Raises only for a gross error, such as an overflow. It is for inputs that the model may not be made for."""
        faults, criteria = {}, Criteria(max(_ROUGH_TOLERANCE, self.tolerance))
        for name, actual in engine(inputs).items():
            traits = self._traits[name]
            is_tiny_or_probability = traits.is_probability or is_tiny(expected[name])
            # A quantized graph clips values beyond its calibrated range.
            if traits.random is None and traits.choice is None and not is_tiny_or_probability and not self._quantized:
                faults[name] = criteria.measure_overall(actual, expected[name]).fault(label)
            else:
                faults[name] = _malformed(actual, label)
        self._raise_faults(faults)

    def check_quantization_error(self, inputs: str) -> None:
        """Raises if a quantized graph is itself too far from its float graph. `inputs` names what it was run on."""
        faults = {}
        for name, error in () if self._is_from_recipe else self._quantization_errors.items():
            self.stats[name].quantization_error = error.worst
            if error.worst > self.max_quantization_error:
                faults[name] = (
                    f"loses too much accuracy in the quantization itself: on {inputs}, even a CPU is"
                    f" {error.worst:.2g} off the float graph, and the limit is {self.max_quantization_error:g}."
                    " Calibrate on real inputs, give those as samples, and quantize fewer nodes"
                )
        self._raise_faults(faults)

    def descriptions(self) -> dict[str, str]:
        """Returns how each output was compared, for `status.interface.comparisons`."""
        return {name: self._description(name)[:LONGEST_REASON] for name in self._traits}

    def _raise_faults(self, faults: Mapping[str, str | None]) -> None:
        wrong = {name: f"output {name!r} {fault}" for name, fault in faults.items() if fault}
        for name, message in wrong.items():
            self.stats[name].fault = self.stats[name].fault or message
        if wrong:
            raise WrongOutputError(wrong)

    def _compare(
        self,
        name: str,
        inputs: Arrays,
        actual: NDArray[Any],
        expected: NDArray[Any],
        quantized_runs: QuantizedRuns | None,
        tolerance: float,
    ) -> OutputErrors:
        """Measures an output that is not random. For a quantized graph, its rounding noise widens the limits."""
        traits, is_integer = self._traits[name], expected.dtype.kind in "biu"
        self.stats[name].is_integer = is_integer
        has_untested_ties = traits.has_untested_ties or (is_integer and traits.has_steps and traits.choice is None)
        has_exemption = has_untested_ties or (is_integer and tolerance >= LOOSE_TOLERANCE)
        criteria = Criteria(
            tolerance, tolerance * has_exemption, self._segments.get(name, ()), only_rows=self._is_from_recipe
        )
        if not quantized_runs:
            return self._measure(name, inputs, actual, expected, criteria)
        if traits.choice is not None:
            return self._compare_quantized_choices(name, inputs, actual, expected, criteria, quantized_runs)
        if is_integer:  # such as what a final QuantizeLinear writes: these are measurements, not indices
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
            self.stats[name].is_integer = False
        self._quantization_errors[name].add(*quantized_runs.first(1, name)[0], criteria.segments)
        for count in (_MIN_QUANTIZED_RUNS, _MAX_QUANTIZED_RUNS):  # make more runs only if it fails with the first few
            pairs = quantized_runs.first(count, name)
            with np.errstate(invalid="ignore"):
                runs = [answer.astype(np.float32) - exact for answer, exact in pairs if answer.shape == exact.shape]
            deviations = [np.nan_to_num(run, posinf=0, neginf=0) for run in runs if run.shape == expected.shape]
            errors = self._measure(name, inputs, actual, expected, replace(criteria, deviations=deviations))
            if not errors.fault():
                break
        return errors

    def _compare_quantized_choices(
        self,
        name: str,
        inputs: Arrays,
        actual: NDArray[Any],
        expected: NDArray[Any],
        criteria: Criteria,
        quantized_runs: QuantizedRuns,
    ) -> OutputErrors:
        """Measures an output that follows a choice in a quantized graph.

        The tolerance doubles until the graph's own runs on the CPU pass at half of it.
        """

        def measure(answer: NDArray[Any], right: NDArray[Any], tolerance: float) -> OutputErrors:
            widened = replace(criteria, tolerance=tolerance, exempt_share=tolerance)
            return self._measure(name, inputs, answer, right, widened)

        errors, tolerance = measure(actual, expected, self.tolerance), self.tolerance
        while errors.fault() and tolerance < self.max_quantization_error:
            pairs = quantized_runs.first(_MAX_QUANTIZED_RUNS, name)
            if not any(measure(*pair, tolerance / 2).fault() for pair in pairs):
                break
            tolerance = min(2 * tolerance, self.max_quantization_error)
            errors = measure(actual, expected, tolerance)
        return errors

    def _measure(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any], criteria: Criteria
    ) -> OutputErrors:
        """Measures an output. If it fails, measures it again with allowance for near ties and for underflow."""
        if not (errors := criteria.measure(actual, expected)).fault():
            return errors
        traits, acceptable = self._traits[name], expected
        has_ties = traits.choice is not None and not np.isnan(actual).any()
        if has_ties:
            acceptable = self._ties.nearest_acceptable(name, inputs, actual, expected, TieMargin(criteria.tolerance))
        is_tiny_or_probability = is_tiny(acceptable) or (traits.is_probability and acceptable.dtype.kind == "f")
        if is_tiny_or_probability and actual.shape == acceptable.shape and np.isfinite(actual).all():
            self.stats[name].has_tiny_values = True
            options = {"is_probability": traits.is_probability, "in_fp16": self._in_fp16}
            acceptable = nearest_resolvable(actual, acceptable, criteria.tolerance, **options)
        if acceptable is not expected:
            errors = criteria.measure(actual, acceptable)
        if has_ties and errors.passes_overall and errors.fault():
            # A few choices may need more than the typical error to explain them, but none more than a value's limit.
            margin = TieMargin(criteria.tolerance, is_wide=True)
            wide = self._ties.nearest_acceptable(name, inputs, actual, expected, margin)
            if wide.shape == actual.shape:
                with np.errstate(invalid="ignore"):
                    is_nearer = np.abs(wide.astype(float) - actual) < np.abs(acceptable.astype(float) - actual)
                overall = OutputErrors(errors.error, errors.limit)
                errors = criteria.measure_locally(overall, actual, np.where(is_nearer, wide, acceptable))
        return errors

    def _distribution_fault(self, name: str, label: str, inputs: Arrays, engine: Infer, original: Infer) -> str | None:
        """Runs both sides repeatedly, and says how a random output's distribution differs, if it does."""
        if self.stats[name].rounds_of_draws >= 2 and self._drawing_seconds > _SECONDS_FOR_ALL_DRAWS:
            return None
        self.stats[name].rounds_of_draws += 1
        # The randomness hides how much of a difference is due to quantization.
        tolerance = self.max_quantization_error if self._quantized else self.tolerance
        for fewest in (_MIN_DRAWS, _MAX_DRAWS // 2, _MAX_DRAWS):  # chance can fail one round, but not three
            started = time.monotonic()
            actual: list[NDArray[Any]] = []
            expected: list[NDArray[Any]] = []
            while len(actual) < (_MAX_DRAWS if time.monotonic() - started < _SECONDS_PER_ROUND else fewest):
                actual.append(engine(inputs)[name])
                expected.append(original(inputs)[name])
            self._drawing_seconds += time.monotonic() - started
            if not (fault := differing_statistic(actual, expected, tolerance)):
                return None
        return f"is random, but over {len(actual)} runs at {label} its {fault} is not the original's"

    def _description(self, name: str) -> str:
        traits, stats = self._traits[name], self.stats[name]
        if traits.random is not None and stats.rounds_of_draws:
            how = f"Size, magnitude, mean and spread over repeated runs of {stats.rounds_of_draws} requests"
            return f"{how}, since it depends on {self._node_names[traits.random]}"
        parts = stats.summary()
        if stats.has_tiny_values:
            allowed = "a small error in a probability's logit" if traits.is_probability else "what FP16 cannot hold"
            parts.append(f"Where values are tiny, {allowed} does not count")
        if traits.choice is not None and stats.requests:
            parts.append(f"Near ties may fall either way in {self._node_names[traits.choice]}")
        if traits.follows_suppression and stats.requests:
            parts.append(f"As in TensorRT, boxes come by score, from each item's best {MAX_NMS_CANDIDATES:,} scores")
        return ". ".join(parts)


def _malformed(actual: NDArray[Any], label: str) -> str | None:
    fault = malformation(actual, None)
    return fault and f"{fault} at {label}"
