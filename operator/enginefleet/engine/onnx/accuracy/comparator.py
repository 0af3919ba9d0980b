"""Compare each output in the way that its nature allows, and keep the record for the status."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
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

_FEWEST_DRAWS, _MOST_DRAWS, _SECONDS_A_ROUND, _SECONDS_OF_DRAWS = 6, 48, 0.5, 5
_FEWEST_ROUNDINGS, _MOST_ROUNDINGS = 2, 12
_ROUGH = 0.25


class WrongOutputError(Failure):
    def __init__(self, messages: dict[str, str]) -> None:
        """One for each wrong output."""
        super().__init__(Reason.ACCURACY_LOSS, ". ".join(messages.values()))
        self.messages = messages


class OutputComparator:
    def __init__(
        self,
        path: Path,
        model: onnx.ModelProto,
        tolerance: float,
        *,
        in_fp16: bool,
        rounding: QuantizedGraph | None = None,
    ) -> None:
        """`rounding` is that of the quantized graph that the engine was made from."""
        self.tolerance, self._in_fp16, self._rounding = tolerance, in_fp16, rounding
        self._is_own_reference = bool(rounding and rounding.path == path)
        self.most_rounding = max(MAX_QUANTIZATION_ERROR, tolerance)
        natures = traits_of(model.graph)
        self._natures, self._ties = natures.outputs, NearTies(path, natures)
        self._parts = probability_segments(model, natures.probabilities)
        causes = {index for n in self._natures.values() for index in (n.random, n.choice) if index is not None}
        self._node_names = {index: describe_nodes([model.graph.node[index]]) for index in causes}
        self.figures = {name: OutputStats() for name in self._natures}
        self._damage: dict[str, QuantizationError] = defaultdict(QuantizationError)
        self._drawing_seconds = 0.0

    @property
    def largest_error(self) -> float | None:
        return max((figures.error for figures in self.figures.values() if figures.error is not None), default=None)

    @property
    def repeatable_outputs(self) -> dict[str, bool]:
        """Those that are not random, each with whether it follows a near tie."""
        return {name: nature.has_steps for name, nature in self._natures.items() if nature.random is None}

    @property
    def has_compared(self) -> bool:
        return any(figures.is_compared for figures in self.figures.values())

    def check(
        self,
        label: str,
        inputs: Arrays,
        expected: Arrays | None,
        engine: Infer,
        original: Infer,
        distinct_rows: int | None = None,
    ) -> None:
        """Raises unless every output passes. Without `expected`, only NaN and Inf fail."""
        own = None
        if self._rounding and expected:
            own = QuantizedRuns(self._rounding, inputs, expected if self._is_own_reference else None, distinct_rows)
        faults = {}
        for name, actual in engine(inputs).items():
            if expected is None:
                faults[name] = _malformed(actual, label)
            elif self._natures[name].random is None:
                findings = self._with_room(name, inputs, actual, expected[name], own)
                self.figures[name].add(findings)
                faults[name] = findings.fault(label)
            else:
                fault = _malformed(actual, label) if np.isfinite(expected[name]).all() else None
                faults[name] = fault or self._fault_of_draws(name, label, inputs, engine, original)
        self._refuse(faults)

    def check_roughly(self, label: str, inputs: Arrays, expected: Arrays, engine: Infer) -> None:
        """For inputs that the model may not be made for: only an overflow, or what comes of one, fails."""
        faults, standard = {}, Criteria(max(_ROUGH, self.tolerance))
        for name, actual in engine(inputs).items():
            nature = self._natures[name]
            is_small = nature.is_probability or is_tiny(expected[name])
            # A quantized graph cuts off what is beyond its calibration.
            if nature.random is None and nature.choice is None and not is_small and not self._rounding:
                faults[name] = standard.as_a_whole(actual, expected[name]).fault(label)
            else:
                faults[name] = _malformed(actual, label)
        self._refuse(faults)

    def check_rounding(self, inputs: str) -> None:
        """Raises if a quantized graph is itself too far from the float one, whatever the engine does."""
        faults = {}
        for name, damage in self._damage.items():
            self.figures[name].own_rounding = damage.worst
            if damage.worst > self.most_rounding:
                faults[name] = (
                    f"is spoiled by the quantization itself: on {inputs}, even a CPU is {damage.worst:.2g} off the"
                    f" float graph, and the limit is {self.most_rounding:g}. Calibrate on real inputs, give those as"
                    " samples, and quantize fewer nodes"
                )
        self._refuse(faults)

    def descriptions(self) -> dict[str, str]:
        return {name: self._description(name)[:LONGEST_REASON] for name in self._natures}

    def _refuse(self, faults: Mapping[str, str | None]) -> None:
        wrong = {name: f"output {name!r} {fault}" for name, fault in faults.items() if fault}
        for name, message in wrong.items():
            self.figures[name].fault = self.figures[name].fault or message
        if wrong:
            raise WrongOutputError(wrong)

    def _with_room(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any], own: QuantizedRuns | None
    ) -> OutputErrors:
        """Measures the answer, with room for what a quantized graph's own runs do to it."""
        nature, is_whole = self._natures[name], expected.dtype.kind in "biu"
        self.figures[name].is_whole = is_whole
        is_open = nature.has_other_ties or (is_whole and nature.has_steps and nature.choice is None)
        spares = is_open or (is_whole and self.tolerance >= LOOSE_TOLERANCE)
        standard = Criteria(self.tolerance, self.tolerance * spares, self._parts.get(name, ()))
        if not own:
            return self._measure(name, inputs, actual, expected, standard)
        if nature.choice is not None:
            return self._after_rounded_choices(name, inputs, actual, expected, standard, own)
        if is_whole:  # as integers that a last QuantizeLinear writes
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
            self.figures[name].is_whole = False
        self._damage[name].add(*own.first(1, name)[0], standard.parts)
        for count in (_FEWEST_ROUNDINGS, _MOST_ROUNDINGS):  # more runs only if the first leave too little room
            with np.errstate(invalid="ignore"):
                runs = [a.astype(np.float32) - exact for a, exact in own.first(count, name) if a.shape == exact.shape]
            deviations = [np.nan_to_num(run, posinf=0, neginf=0) for run in runs if run.shape == expected.shape]
            findings = self._measure(name, inputs, actual, expected, replace(standard, deviations=deviations))
            if not findings.fault():
                break
        return findings

    def _after_rounded_choices(
        self,
        name: str,
        inputs: Arrays,
        actual: NDArray[Any],
        expected: NDArray[Any],
        standard: Criteria,
        own: QuantizedRuns,
    ) -> OutputErrors:
        """Widens the tolerance until the graph's own runs pass at half of it."""

        def measure(answer: NDArray[Any], right: NDArray[Any], tolerance: float) -> OutputErrors:
            return self._measure(name, inputs, answer, right, replace(standard, tolerance=tolerance, spared=tolerance))

        findings, tolerance = measure(actual, expected, self.tolerance), self.tolerance
        while findings.fault() and tolerance < self.most_rounding:
            if not any(measure(*pair, tolerance / 2).fault() for pair in own.first(_MOST_ROUNDINGS, name)):
                break
            tolerance = min(2 * tolerance, self.most_rounding)
            findings = measure(actual, expected, tolerance)
        return findings

    def _measure(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any], standard: Criteria
    ) -> OutputErrors:
        if not (findings := standard.measure(actual, expected)).fault():
            return findings
        nature, sound = self._natures[name], expected
        has_ties = nature.choice is not None and not np.isnan(actual).any()
        if has_ties:
            sound = self._ties.nearest_sound_answer(name, inputs, actual, expected, TieMargin(standard.tolerance))
        is_small = is_tiny(sound) or (nature.is_probability and sound.dtype.kind == "f")
        if is_small and actual.shape == sound.shape and np.isfinite(actual).all():
            self.figures[name].has_tiny_values = True
            options = {"is_probability": nature.is_probability, "in_fp16": self._in_fp16}
            sound = nearest_resolvable(actual, sound, standard.tolerance, **options)
        if sound is not expected:
            findings = standard.measure(actual, sound)
        if has_ties and findings.is_near and findings.fault():
            # Few choices may need more than the usual error to explain them, and none more than a value's limit.
            nearness = TieMargin(standard.tolerance, is_wide=True)
            wide = self._ties.nearest_sound_answer(name, inputs, actual, expected, nearness)
            if wide.shape == actual.shape:
                with np.errstate(invalid="ignore"):
                    is_nearer = np.abs(wide.astype(float) - actual) < np.abs(sound.astype(float) - actual)
                whole = OutputErrors(findings.error, findings.limit)
                findings = standard.in_detail(whole, actual, np.where(is_nearer, wide, sound))
        return findings

    def _fault_of_draws(self, name: str, label: str, inputs: Arrays, engine: Infer, original: Infer) -> str | None:
        if self.figures[name].rounds_of_draws >= 2 and self._drawing_seconds > _SECONDS_OF_DRAWS:
            return None
        self.figures[name].rounds_of_draws += 1
        # Chance hides how much of a difference is a quantized graph's own.
        tolerance = self.most_rounding if self._rounding else self.tolerance
        for fewest in (_FEWEST_DRAWS, _MOST_DRAWS // 2, _MOST_DRAWS):  # chance can fail one round, but not three
            started = time.monotonic()
            actual: list[NDArray[Any]] = []
            expected: list[NDArray[Any]] = []
            while len(actual) < (_MOST_DRAWS if time.monotonic() - started < _SECONDS_A_ROUND else fewest):
                actual.append(engine(inputs)[name])
                expected.append(original(inputs)[name])
            self._drawing_seconds += time.monotonic() - started
            if not (fault := differing_statistic(actual, expected, tolerance)):
                return None
        return f"is random, but over {len(actual)} runs at {label} its {fault} is not the original's"

    def _description(self, name: str) -> str:
        nature, figures = self._natures[name], self.figures[name]
        if nature.random is not None and figures.rounds_of_draws:
            how = f"Size, magnitude, mean and spread over repeated runs of {figures.rounds_of_draws} requests"
            return f"{how}, since it depends on {self._node_names[nature.random]}"
        parts = figures.summary()
        if figures.has_tiny_values:
            allowed = "a small error in a probability's logit" if nature.is_probability else "what FP16 cannot hold"
            parts.append(f"Where values are tiny, {allowed} does not count")
        if nature.choice is not None and figures.requests:
            parts.append(f"Near ties may fall either way in {self._node_names[nature.choice]}")
        if nature.follows_suppression and figures.requests:
            parts.append(f"As in TensorRT, boxes come by score, from each item's best {MAX_NMS_CANDIDATES:,} scores")
        return ". ".join(parts)


def _malformed(actual: NDArray[Any], label: str) -> str | None:
    fault = malformation(actual, None)
    return fault and f"{fault} at {label}"
