"""Runs a graph on calibration inputs, to find the tensors and embedding rows that come close to overflowing FP16."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from enginefleet.api.interface import Tensor
from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.fp16.calibration.embeddings import find_tables, outlier_rows
from enginefleet.engine.onnx.fp16.calibration.executor import ChunkedExecutor
from enginefleet.engine.onnx.fp16.calibration.inputs import CalibrationInputs
from enginefleet.engine.onnx.fp16.calibration.overflow import OverflowMonitor
from enginefleet.engine.onnx.graph.nodes import key_of
from enginefleet.engine.onnx.inputs.generator import InputGenerator, ValueStyle
from enginefleet.engine.onnx.inputs.graph_hints import InputUsage
from enginefleet.engine.onnx.inputs.request_cases import filled_with_outlier, mixed_with_outliers
from enginefleet.engine.onnx.shapes.axes import InputAxes
from enginefleet.engine.onnx.shapes.solver import ShapeDict
from enginefleet.engine.onnx.shapes.symbolic import UNKNOWN, symbols_of
from enginefleet.engine.profiles.from_spec import ResolvedProfile

_WORK_OF_A_RUN = 3e11
_HEADROOM_OF_A_GUESS = 2  # most models never get inputs at the larger of the plausible scales


@dataclass(frozen=True)
class Activations:
    """What the calibration runs showed."""

    near_overflow: set[str]
    """The tensors that came close to the largest FP16 value."""
    outlier_rows: dict[str, list[int]]
    """For each input that indexes embedding tables, the rows that lead to the largest values, the worst first."""
    typical: Arrays | None
    """Inputs on which the graph runs, if any were found."""


def measure_activations(
    model: onnx.ModelProto, inputs: Sequence[Tensor], axes: InputAxes, profiles: Sequence[ResolvedProfile]
) -> Activations:
    return _Calibrator(model, inputs, axes, profiles).run()


class _Calibrator:
    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[Tensor], axes: InputAxes, profiles: Sequence[ResolvedProfile]
    ) -> None:
        self._model, self._inputs, self._info = model, inputs, axes.info
        self._seeds, self._uses = InputGenerator(model, inputs), InputUsage(model)
        self._generator, self._executor, self._monitor = (
            CalibrationInputs(axes, profiles, self._seeds),
            ChunkedExecutor(model),
            OverflowMonitor(),
        )
        self._working: dict[str, Arrays | None] = {}
        self._largest = 0
        """The largest element count so far of a tensor whose size could not be inferred."""

    def run(self) -> Activations:
        usual = self._generator.usual()
        typical = self._working_inputs(usual)
        self._generator.correct_size_estimate(self._largest)
        outliers = self._find_outlier_rows(usual)
        for shapes in (usual, *self._generator.extremes()):
            if (inputs := self._working_inputs(shapes)) and outliers:
                self._runs(filled_with_outlier(inputs, outliers))
        suggested, large = (self._seeds.draw(usual, style) for style in (ValueStyle.SUGGESTED, ValueStyle.LARGE))
        if not _are_equal(suggested, large):
            deque(self._monitor.watch(self._executor.run(large), _WORK_OF_A_RUN, _HEADROOM_OF_A_GUESS), 0)
        if typical and outliers and self._runs(mixed := next(mixed_with_outliers(typical, outliers))):
            typical = mixed
        return Activations(self._monitor.near_overflow, outliers, typical)

    def _find_outlier_rows(self, usual: ShapeDict) -> dict[str, list[int]]:
        if not (tables := find_tables(self._model, self._info, self._uses)):
            return {}
        many = self._generator.many_tokens(max(tables.values()))
        inputs = self._working_inputs(many) or self._working_inputs(usual) or next(self._generator.attempts(many))
        by_table = outlier_rows(
            tables, lambda edits, work: self._monitor.watch(self._executor.run(inputs, edits), work)
        )
        found = {}
        for tensor in self._inputs:
            limit = self._uses.smallest_table(tensor.name) or 0
            rows = (row for node in self._uses.lookups(tensor.name) for row in by_table.get(key_of(node), ()))
            found[tensor.name] = [row for row in dict.fromkeys(rows) if row < limit]
        return {name: rows for name, rows in found.items() if rows}

    def _working_inputs(self, shapes: ShapeDict) -> Arrays | None:
        """Returns the first generated inputs of these shapes on which the graph runs, or None."""
        if (key := repr(shapes)) not in self._working:
            self._working[key], tried = None, list[Arrays]()
            for inputs in self._generator.attempts(shapes):
                if not any(_are_equal(inputs, earlier) for earlier in tried) and self._runs(inputs):
                    self._working[key] = inputs
                    break
                tried.append(inputs)
        return self._working[key]

    def _runs(self, inputs: Arrays) -> bool:
        """Whether the graph gives every output without NaN, or at least runs until the work budget is spent."""
        missing, work = {value.name for value in self._model.graph.output}, 0
        for result in self._monitor.watch(self._executor.run(inputs), _WORK_OF_A_RUN):
            missing -= {name for name in missing & result.outputs.keys() if not np.isnan(result.outputs[name]).any()}
            work += result.work
            unsized = (array for name, array in result.outputs.items() if not self._is_sized(name))
            self._largest = max([self._largest, *(array.size for array in unsized)])
        return not missing or work > _WORK_OF_A_RUN

    def _is_sized(self, name: str) -> bool:
        return name in self._info.shapes and UNKNOWN not in symbols_of(*self._info.shapes[name])


def _are_equal(some: Arrays, others: Arrays) -> bool:
    return all(np.array_equal(array, others[name]) for name, array in some.items())
