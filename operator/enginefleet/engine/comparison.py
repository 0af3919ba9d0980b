"""Compare each output in the way that its nature allows, and keep the record for the status."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.network import LONGEST_REASON
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.accuracy import is_tiny, judge, judge_output, nearest_resolvable, relative_error
from enginefleet.engine.chance import how_draws_differ
from enginefleet.engine.natures import natures_of
from enginefleet.engine.nodes import name_nodes
from enginefleet.engine.rows import Run
from enginefleet.engine.samples import Arrays
from enginefleet.engine.ties import Ties

_FEWEST_DRAWS, _MOST_DRAWS, _SECONDS_A_ROUND, _SECONDS_OF_DRAWS = 6, 48, 0.5, 5


class WrongOutputError(Failure):
    def __init__(self, message: str, output: str) -> None:
        super().__init__(Reason.ACCURACY_LOSS, message)
        self.output = output


class Comparison:
    def __init__(self, path: Path, model: onnx.ModelProto, tolerance: float, *, in_fp16: bool) -> None:
        self.tolerance, self._in_fp16 = tolerance, in_fp16
        natures = natures_of(model.graph)
        self._natures, self._ties = natures.outputs, Ties(path, natures, tolerance)
        causes = {index for n in self._natures.values() for index in (n.random, n.choice) if index is not None}
        self._node_names = {index: name_nodes([model.graph.node[index]]) for index in causes}
        self._errors: dict[str, list[float]] = defaultdict(list)
        self._whole: set[str] = set()
        self._small: set[str] = set()
        self._rounds: dict[str, int] = defaultdict(int)
        self._drawing_seconds = 0.0

    @property
    def largest_error(self) -> float | None:
        return max((error for errors in self._errors.values() for error in errors), default=None)

    @property
    def has_compared(self) -> bool:
        return bool(self._errors or self._rounds)

    def check(self, label: str, inputs: Arrays, expected: Arrays | None, engine: Run, original: Run) -> None:
        """Raises unless every output passes. Without `expected`, only NaN and Inf fail."""
        for name, actual in engine(inputs).items():
            try:
                if expected is None:
                    judge({name: actual}, None, self.tolerance, label)
                elif self._natures[name].random is None:
                    sound = self._nearest_sound_answer(name, inputs, actual, expected[name])
                    self._errors[name].append(judge_output(name, actual, sound, self.tolerance, label))
                else:
                    if np.isfinite(expected[name]).all():
                        judge({name: actual}, None, self.tolerance, label)
                    self._check_draws(name, label, inputs, engine, original)
            except Failure as failure:
                if failure.reason is not Reason.ACCURACY_LOSS:
                    raise
                raise WrongOutputError(failure.message, name) from None

    def check_roughly(self, label: str, inputs: Arrays, expected: Arrays, engine: Run) -> None:
        """For inputs that the model may not be made for: only an overflow, or what comes of one, fails."""
        for name, actual in engine(inputs).items():
            nature = self._natures[name]
            is_small = nature.is_probability or is_tiny(expected[name])
            is_plain = nature.random is None and nature.choice is None and not is_small
            try:
                judge({name: actual}, expected if is_plain else None, max(0.25, self.tolerance), label)
            except Failure as failure:
                raise WrongOutputError(failure.message, name) from None

    def descriptions(self) -> dict[str, str]:
        return {name: self._description(name)[:LONGEST_REASON] for name in self._natures}

    def _nearest_sound_answer(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any]
    ) -> NDArray[Any]:
        nature, same_shape = self._natures[name], actual.shape == expected.shape
        if expected.dtype.kind != "f":
            self._whole.add(name)
        if same_shape and relative_error(actual, expected) <= self.tolerance:
            return expected
        if nature.choice is not None and not np.isnan(actual).any():
            expected = self._ties.nearest_sound_answer(name, inputs, actual, expected)
        is_small = is_tiny(expected) or (nature.is_probability and expected.dtype.kind == "f")
        if is_small and actual.shape == expected.shape and np.isfinite(actual).all():
            self._small.add(name)
            options = {"is_probability": nature.is_probability, "in_fp16": self._in_fp16}
            return nearest_resolvable(actual, expected, self.tolerance, **options)
        return expected

    def _check_draws(self, name: str, label: str, inputs: Arrays, engine: Run, original: Run) -> None:
        if self._rounds[name] >= 2 and self._drawing_seconds > _SECONDS_OF_DRAWS:
            return
        self._rounds[name] += 1
        for fewest in (_FEWEST_DRAWS, _MOST_DRAWS // 2, _MOST_DRAWS):  # chance can fail one round, but not three
            started = time.monotonic()
            actual: list[NDArray[Any]] = []
            expected: list[NDArray[Any]] = []
            while len(actual) < (_MOST_DRAWS if time.monotonic() - started < _SECONDS_A_ROUND else fewest):
                actual.append(engine(inputs)[name])
                expected.append(original(inputs)[name])
            self._drawing_seconds += time.monotonic() - started
            if not (fault := how_draws_differ(actual, expected, self.tolerance)):
                return
        message = f"output {name!r} is random, but over {len(actual)} runs at {label} its {fault} is not the original's"
        raise Failure(Reason.ACCURACY_LOSS, message)

    def _description(self, name: str) -> str:
        nature, errors = self._natures[name], self._errors[name]
        if nature.random is not None and self._rounds[name]:
            how = f"Size, magnitude, mean and spread over repeated runs of {self._rounds[name]} requests"
            return f"{how}, since it depends on {self._node_names[nature.random]}"
        if not errors:
            return "Only checked for NaN and Inf"
        measure = "Share of differing values" if name in self._whole else "Relative L2 error"
        parts = [f"{measure}: at most {max(errors):.2g} in {len(errors)} requests, with a limit of {self.tolerance:g}"]
        if name in self._small:
            allowed = "a small error in a probability's logit" if nature.is_probability else "what FP16 cannot hold"
            parts.append(f"Where values are tiny, {allowed} does not count")
        if nature.choice is not None:
            parts.append(f"Near ties may fall either way in {self._node_names[nature.choice]}")
        return ". ".join(parts)
