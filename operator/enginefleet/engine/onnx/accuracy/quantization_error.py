"""Measures the rounding noise of a quantized graph, so that its engine is not blamed for it.

A tiny change before one QuantizeLinear moves values to other integer steps in all later ones. So a GPU and a CPU agree
with each other no better than each agrees with the *float graph*, which is the same graph without its QuantizeLinear
and DequantizeLinear pairs. The engine is therefore compared with the float graph, and its limits are widened by the
noise that the quantized graph shows on the CPU when its scales are changed slightly.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from enginefleet.engine.arrays import Arrays, repeat_rows
from enginefleet.engine.onnx.accuracy.metrics.segments import Segment
from enginefleet.engine.onnx.accuracy.metrics.tolerance import masked_as_nan
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes
from enginefleet.engine.onnx.graph.quantization import DEQUANTIZE, QUANTIZE, ConstantTensors

_MOVE_VALUES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Split", "Gather", "Expand", "Tile", "MaxPool"),
}
_SCALE_FACTOR = "enginefleet/stretch"
_MAX_SCALE_CHANGE = 0.02  # moves a value at the end of INT8's range by two steps
_MIN_VALUES_FOR_OFFSET = 8
MAX_QUANTIZATION_ERROR = 0.4  # MiniLM's tokens are 0.3 off while its sentence embeddings keep a cosine of 0.98


def float_graph(path: Path) -> onnx.ModelProto:
    """Returns the graph without its QuantizeLinear and DequantizeLinear pairs. Integer weights stay rounded."""
    model = read_inlined(path)
    for node in _qdq_pairs(model, path.parent):
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
    for graph in all_graphs(model.graph):
        graph.ClearField("value_info")
    return model


def reference_for(path: Path, quantized: "QuantizedGraph | None") -> OnnxRuntimeSession:
    """Returns what an engine is compared with: the graph itself, or its float graph if it is quantized."""
    return quantized.float_reference if quantized else OnnxRuntimeSession(path)


def quantized_graph(path: Path, model: onnx.ModelProto) -> "QuantizedGraph | None":
    """Returns the graph as a `QuantizedGraph`, or None if it has no QuantizeLinear and DequantizeLinear pairs."""
    return QuantizedGraph(path) if _qdq_pairs(model, path.parent) else None


class QuantizedGraph:
    """Runs a quantized graph with slightly different scales each time, so that each run rounds differently."""

    def __init__(self, path: Path, *, is_from_recipe: bool = False) -> None:
        """`is_from_recipe` says that its float graph is the original, and that held-out rows judge its own error."""
        self.path, self.is_from_recipe = path, is_from_recipe

    @cached_property
    def float_reference(self) -> OnnxRuntimeSession:
        return OnnxRuntimeSession(self.path, float_graph(self.path))

    def run(self, inputs: Arrays, number: int) -> Arrays:
        """Runs the graph with the scales that `number` seeds. Run 0 has the scales as they are written."""
        factor = 1 + np.random.default_rng(number).uniform(-_MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE) if number else 1
        return self._session.run(inputs | {_SCALE_FACTOR: np.array([factor], np.float32)})

    @cached_property
    def _session(self) -> OnnxRuntimeSession:
        """The graph with an extra input, by which the scale of every pair is multiplied."""
        model = read_inlined(self.path)
        constants = ConstantTensors(model, self.path.parent)
        paired = {node.output[0] for node in _qdq_pairs(model, self.path.parent)}
        model.graph.input.append(helper.make_tensor_value_info(_SCALE_FACTOR, TensorProto.FLOAT, []))
        for graph in list(all_graphs(model.graph)):
            for index, node in reversed(list(enumerate(graph.node))):
                if node.output and node.output[0] in paired:
                    scale, factor, scaled = node.input[1], *(f"{node.output[0]}/{_SCALE_FACTOR}/{n}" for n in (0, 1))
                    node.input[1] = scaled
                    kind = constants.types.get(scale, TensorProto.FLOAT)
                    graph.node.insert(index, helper.make_node("Mul", [scale, factor], [scaled]))
                    graph.node.insert(index, helper.make_node("Cast", [_SCALE_FACTOR], [factor], to=kind))
        return OnnxRuntimeSession(self.path, model, optimize=False)


class QuantizedRuns:
    """The runs of a quantized graph on one request. Each is made when it is first needed."""

    def __init__(
        self, quantized: QuantizedGraph, inputs: Arrays, exact: Arrays | None, distinct_rows: int | None
    ) -> None:
        """`exact` is the float graph's answer, if it is known. The rows after `distinct_rows` repeat the first ones."""
        self._quantized, self._answers = quantized, list[Arrays]()
        self._rows = distinct_rows and len(next(iter(inputs.values())))
        self._inputs = {name: array[:distinct_rows] for name, array in inputs.items()}
        self._exact = exact or self._full_batch(quantized.float_reference.run(self._inputs))

    def first(self, count: int, output: str) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Returns an output of the first `count` runs, each paired with the float graph's."""
        for number in range(len(self._answers), count):
            self._answers.append(self._full_batch(self._quantized.run(self._inputs, number)))
        return [(answer[output], self._exact[output]) for answer in self._answers[:count]]

    def _full_batch(self, answer: Arrays) -> Arrays:
        return repeat_rows(answer, self._rows) if self._rows else answer


class QuantizationError:
    """The relative L2 distance of one output of a quantized graph from the float graph's.

    It is summed over all requests, since one request may have too few values to tell.
    """

    def __init__(self) -> None:
        self._squares: dict[Segment | None, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))

    def add(self, quantized: NDArray[Any], exact: NDArray[Any], segments: Sequence[Segment]) -> None:
        for segment in (None, *segments) if quantized.shape == exact.shape else ():
            at = segment.index(exact.ndim) if segment else (slice(None),)
            right = masked_as_nan(exact[at])
            usable = ~np.isnan(right) & np.isfinite(quantized[at])
            right, given = right[usable].astype(np.float64), quantized[at][usable]
            # An offset that all values share says nothing, and would hide the error.
            offset = np.median(right) if right.size >= _MIN_VALUES_FOR_OFFSET and not segment else 0
            self._squares[segment] += np.square(given - right).sum(), np.square(right - offset).sum()

    @property
    def worst(self) -> float:
        """The largest distance, of the whole output or of one of its segments."""
        return max((float(np.sqrt(error / (size or 1))) for error, size in self._squares.values()), default=0)


def _qdq_pairs(model: onnx.ModelProto, directory: Path) -> list[onnx.NodeProto]:
    """Returns each QuantizeLinear whose only effect is to round, and the DequantizeLinear nodes that undo it."""
    if not (quantizers := [node for node in all_nodes(model) if node.op_type == QUANTIZE]):
        return []
    constants, readers = ConstantTensors(model, directory), defaultdict(list)
    outputs = {value.name for graph in all_graphs(model.graph) for value in graph.output}
    for node in all_nodes(model):
        for name in node.input:
            readers[name].append(node)

    def is_same(first: str, second: str) -> bool:
        if first == second:
            return True
        values, others = constants.values(first), constants.values(second)
        return values is not None and others is not None and np.array_equal(values.ravel(), others.ravel())

    def dequantizers(name: str, scale: str) -> list[onnx.NodeProto] | None:
        found = []
        for node in readers[name]:
            if node.input[0] == name and node.op_type == DEQUANTIZE and is_same(node.input[1], scale):
                found.append(node)
            elif node.input[0] == name and node.op_type in _MOVE_VALUES:
                further = [dequantizers(output, scale) for output in node.output]
                if None in further:
                    return None
                found += [end for nodes in further for end in nodes or ()]
            else:
                return None
        return None if name in outputs else found

    return [node for q in quantizers if (undoing := dequantizers(q.output[0], q.input[1])) for node in (q, *undoing)]
