"""A quantized graph's own rounding.

A tiny change before one QuantizeLinear moves values across steps in all later ones. So a GPU and a CPU agree with
each other no better than each does with the float graph, and that is what an engine is compared with.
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
_STRETCH = "enginefleet/stretch"
_MOST_STRETCH = 0.02  # moves a value at the end of INT8's range by two steps
_FEWEST_FOR_AN_OFFSET = 8
MAX_QUANTIZATION_ERROR = 0.4  # MiniLM's tokens are 0.3 off where its sentences still have a cosine of 0.98


def float_graph(path: Path) -> onnx.ModelProto:
    """The graph without its pairs of QuantizeLinear and DequantizeLinear. Weights stored as integers stay rounded."""
    model = read_inlined(path)
    for node in _pairs(model, path.parent):
        node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output, node.name))
    for graph in all_graphs(model.graph):
        graph.ClearField("value_info")
    return model


def reference_for(path: Path, rounding: "Rounding | None") -> OnnxRuntimeSession:
    """What an engine of this graph is compared with."""
    return rounding.float_reference if rounding else OnnxRuntimeSession(path)


def quantized_graph(path: Path, model: onnx.ModelProto) -> "Rounding | None":
    return QuantizedGraph(path) if _pairs(model, path.parent) else None


class QuantizedGraph:
    """Runs a quantized graph with its steps a little apart each time, so that each run rounds anew."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def float_reference(self) -> OnnxRuntimeSession:
        return OnnxRuntimeSession(self.path, float_graph(self.path))

    def run(self, inputs: Arrays, number: int) -> Arrays:
        """Run 0 is the graph as it is written."""
        stretch = 1 + np.random.default_rng(number).uniform(-_MOST_STRETCH, _MOST_STRETCH) if number else 1
        return self._stretched.run(inputs | {_STRETCH: np.array([stretch], np.float32)})

    @cached_property
    def _stretched(self) -> OnnxRuntimeSession:
        model = read_inlined(self.path)
        constants = ConstantTensors(model, self.path.parent)
        paired = {node.output[0] for node in _pairs(model, self.path.parent)}
        model.graph.input.append(helper.make_tensor_value_info(_STRETCH, TensorProto.FLOAT, []))
        for graph in list(all_graphs(model.graph)):
            for index, node in reversed(list(enumerate(graph.node))):
                if node.output and node.output[0] in paired:
                    scale, factor, stretched = node.input[1], *(f"{node.output[0]}/{_STRETCH}/{n}" for n in (0, 1))
                    node.input[1] = stretched
                    kind = constants.types.get(scale, TensorProto.FLOAT)
                    graph.node.insert(index, helper.make_node("Mul", [scale, factor], [stretched]))
                    graph.node.insert(index, helper.make_node("Cast", [_STRETCH], [factor], to=kind))
        return OnnxRuntimeSession(self.path, model, optimize=False)


class QuantizedRuns:
    """Those of one request. Each is made when it is first needed."""

    def __init__(
        self, rounding: QuantizedGraph, inputs: Arrays, exact: Arrays | None, distinct_rows: int | None
    ) -> None:
        """`exact` is the float graph's answer, if that is known. The rows after `distinct_rows` repeat those."""
        self._rounding, self._answers = rounding, list[Arrays]()
        self._rows = distinct_rows and len(next(iter(inputs.values())))
        self._inputs = {name: array[:distinct_rows] for name, array in inputs.items()}
        self._exact = exact or self._whole(rounding.float_reference.run(self._inputs))

    def first(self, count: int, output: str) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Each with the float graph's answer."""
        for number in range(len(self._answers), count):
            self._answers.append(self._whole(self._rounding.run(self._inputs, number)))
        return [(answer[output], self._exact[output]) for answer in self._answers[:count]]

    def _whole(self, answer: Arrays) -> Arrays:
        return repeat_rows(answer, self._rows) if self._rows else answer


class QuantizationError:
    """How far a quantized graph lies from its float graph, over all requests, since one may have few values."""

    def __init__(self) -> None:
        self._squares: dict[Segment | None, NDArray[np.float64]] = defaultdict(lambda: np.zeros(2))

    def add(self, quantized: NDArray[Any], exact: NDArray[Any], parts: Sequence[Segment]) -> None:
        for part in (None, *parts) if quantized.shape == exact.shape else ():
            at = part.index(exact.ndim) if part else (slice(None),)
            right = masked_as_nan(exact[at])
            usable = ~np.isnan(right) & np.isfinite(quantized[at])
            right, given = right[usable].astype(np.float64), quantized[at][usable]
            # An offset that all values share says nothing, and would hide the error.
            offset = np.median(right) if right.size >= _FEWEST_FOR_AN_OFFSET and not part else 0
            self._squares[part] += np.square(given - right).sum(), np.square(right - offset).sum()

    @property
    def worst(self) -> float:
        return max((float(np.sqrt(error / (size or 1))) for error, size in self._squares.values()), default=0)


def _pairs(model: onnx.ModelProto, directory: Path) -> list[onnx.NodeProto]:
    """Each QuantizeLinear whose only effect is to round, and the DequantizeLinear nodes that undo it."""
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

    def ends(name: str, scale: str) -> list[onnx.NodeProto] | None:
        found = []
        for node in readers[name]:
            if node.input[0] == name and node.op_type == DEQUANTIZE and is_same(node.input[1], scale):
                found.append(node)
            elif node.input[0] == name and node.op_type in _MOVE_VALUES:
                further = [ends(output, scale) for output in node.output]
                if None in further:
                    return None
                found += [end for nodes in further for end in nodes or ()]
            else:
                return None
        return None if name in outputs else found

    return [node for q in quantizers if (undoing := ends(q.output[0], q.input[1])) for node in (q, *undoing)]
