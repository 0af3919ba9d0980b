"""Which inputs a graph is run on, to find the tensors and the rows of its tables that come near the end of FP16."""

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
_HEADROOM_OF_A_GUESS = 2  # most models never get the larger reading of their inputs


@dataclass(frozen=True)
class Activations:
    near_overflow: set[str]
    loud_rows: dict[str, list[int]]
    """For each input that indexes tables, the loudest first."""
    typical: Arrays | None
    """Inputs that the graph answers, if any were found."""


def survey(
    model: onnx.ModelProto, inputs: Sequence[Tensor], axes: InputAxes, profiles: Sequence[ResolvedProfile]
) -> Activations:
    return _Calibrator(model, inputs, axes, profiles).survey()


class _Calibrator:
    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[Tensor], axes: InputAxes, profiles: Sequence[ResolvedProfile]
    ) -> None:
        self._model, self._inputs, self._info = model, inputs, axes.info
        self._seeds, self._uses = InputGenerator(model, inputs), InputUsage(model)
        self._requests, self._executor, self._ranges = (
            CalibrationInputs(axes, profiles, self._seeds),
            ChunkedExecutor(model),
            OverflowMonitor(),
        )
        self._answered: dict[str, Arrays | None] = {}
        self._largest = 0
        """The most values in a tensor of unknown size, in any run so far."""

    def survey(self) -> Activations:
        usual = self._requests.usual()
        typical = self._answerable(usual)
        self._requests.calibrate(self._largest)
        loud_rows = self._loud_rows(usual)
        for shapes in (usual, *self._requests.extremes()):
            if (inputs := self._answerable(shapes)) and loud_rows:
                self._answers(filled_with_outlier(inputs, loud_rows))
        suggested, large = (self._seeds.draw(usual, style) for style in (ValueStyle.SUGGESTED, ValueStyle.LARGE))
        if not _are_equal(suggested, large):
            deque(self._ranges.watch(self._executor.run(large), _WORK_OF_A_RUN, _HEADROOM_OF_A_GUESS), 0)
        if typical and loud_rows and self._answers(mixed := next(mixed_with_outliers(typical, loud_rows))):
            typical = mixed
        return Activations(self._ranges.loud, loud_rows, typical)

    def _loud_rows(self, usual: ShapeDict) -> dict[str, list[int]]:
        if not (tables := find_tables(self._model, self._info, self._uses)):
            return {}
        many = self._requests.many_tokens(max(tables.values()))
        inputs = self._answerable(many) or self._answerable(usual) or next(self._requests.attempts(many))
        loudest = outlier_rows(tables, lambda edits, work: self._ranges.watch(self._executor.run(inputs, edits), work))
        found = {}
        for tensor in self._inputs:
            limit = self._uses.smallest_table(tensor.name) or 0
            rows = (row for node in self._uses.lookups(tensor.name) for row in loudest.get(key_of(node), ()))
            found[tensor.name] = [row for row in dict.fromkeys(rows) if row < limit]
        return {name: rows for name, rows in found.items() if rows}

    def _answerable(self, shapes: ShapeDict) -> Arrays | None:
        if (key := repr(shapes)) not in self._answered:
            self._answered[key], tried = None, list[Arrays]()
            for inputs in self._requests.attempts(shapes):
                if not any(_are_equal(inputs, earlier) for earlier in tried) and self._answers(inputs):
                    self._answered[key] = inputs
                    break
                tried.append(inputs)
        return self._answered[key]

    def _answers(self, inputs: Arrays) -> bool:
        """Whether the graph gives every output, without NaN, or at least runs until the work is spent."""
        missing, work = {value.name for value in self._model.graph.output}, 0
        for result in self._ranges.watch(self._executor.run(inputs), _WORK_OF_A_RUN):
            missing -= {name for name in missing & result.outputs.keys() if not np.isnan(result.outputs[name]).any()}
            work += result.work
            unsized = (array for name, array in result.outputs.items() if not self._is_sized(name))
            self._largest = max([self._largest, *(array.size for array in unsized)])
        return not missing or work > _WORK_OF_A_RUN

    def _is_sized(self, name: str) -> bool:
        return name in self._info.shapes and UNKNOWN not in symbols_of(*self._info.shapes[name])


def _are_equal(some: Arrays, others: Arrays) -> bool:
    return all(np.array_equal(array, others[name]) for name, array in some.items())
