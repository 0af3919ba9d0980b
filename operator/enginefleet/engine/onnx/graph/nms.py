"""Gives a graph's NonMaxSuppression TensorRT's order and limit, so that an engine can be compared with it.

ONNX leaves the order open. ONNX Runtime lists the boxes of each batch item by class, and TensorRT by falling score.
TensorRT also looks at no more than an item's best 5,000 scores.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from enginefleet.engine.onnx.graph.loading import inlined
from enginefleet.engine.onnx.graph.nodes import all_nodes, operator, opset_of
from enginefleet.engine.onnx.graph.rewriting import UniqueNames, to_ir, to_proto

_NMS = "NonMaxSuppression"
MAX_NMS_CANDIDATES = 5000
_LOWEST = np.finfo(np.float32).min


def has_nms(model: onnx.ModelProto) -> bool:
    return any(operator(node) == _NMS for node in all_nodes(model))


def with_tensorrt_nms(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with nodes around each NonMaxSuppression that make it behave as TensorRT's."""
    edited = to_ir(inlined(model))
    names = UniqueNames(edited)
    for graph in list(edited.graphs()):
        for node in [node for node in graph if node.op_type == _NMS and not node.domain]:
            builder = _NmsBuilder()
            result = builder.build(node, opset_of(model))
            for value in (value for added in builder.tape.nodes for value in added.outputs):
                value.name = names.like(str(node.outputs[0].name))
            ir.convenience.replace_nodes_and_values(graph, node, [node], builder.tape.nodes, node.outputs, [result])
    return to_proto(edited)


class _NmsBuilder:
    """Builds the replacement, from operators that have had one form since opset 10, the first with NMS."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()

    def build(self, node: ir.Node, opset: int) -> ir.Value:
        boxes, scores, limit, overlap, threshold = [*node.inputs, None, None, None][:5]
        assert scores is not None
        best = self._keep_best_scores(scores, "Scatter" if opset < 11 else "ScatterElements")
        inputs = [boxes, best, limit, overlap, threshold or self._constant([_LOWEST], np.float32)]
        return self._sort_by_item_and_score(self.tape.op(_NMS, inputs, node.attributes, name=node.name), scores)

    def _keep_best_scores(self, scores: ir.Value, scatter: str) -> ir.Value:
        flat = self._op("Flatten", scores, axis=1)
        first = self._op("Slice", flat, self._constant([0]), self._constant([MAX_NMS_CANDIDATES]), self._constant([1]))
        values, indices = self._top_k(flat, self._length(first, 1))
        blank = self._op("Expand", self._constant(-np.inf, np.float32), self._op("Shape", flat))
        return self._op("Reshape", self._op(scatter, blank, indices, values, axis=1), self._op("Shape", scores))

    def _sort_by_item_and_score(self, selected: ir.Value, scores: ir.Value) -> ir.Value:
        """Sorts `selected`, whose rows are a batch item, a class and a box."""
        item, label, box = (self._op("Gather", selected, self._constant(column), axis=1) for column in range(3))
        row = self._op("Add", self._op("Mul", item, self._length(scores, 1)), label)
        index = self._op("Add", self._op("Mul", row, self._length(scores, 2)), box)
        selected_scores = self._op("Gather", self._op("Reshape", scores, self._constant([-1])), index)
        count = self._length(selected, 0)
        _, by_score = self._top_k(selected_scores, count)
        items = self._op("Cast", self._op("Gather", item, by_score), to=ir.DataType.FLOAT)
        _, by_item = self._top_k(self._op("Neg", items), count)  # TopK keeps equal values in their order
        return self._op("Gather", selected, self._op("Gather", by_score, by_item))

    def _top_k(self, values: ir.Value, count: ir.Value) -> list[ir.Value]:
        return list(self.tape.op_multi_out("TopK", [values, count], num_outputs=2, name=""))

    def _length(self, tensor: ir.Value, axis: int) -> ir.Value:
        return self._op("Gather", self._op("Shape", tensor), self._constant([axis]))

    def _constant(self, value: object, kind: type = np.int64) -> ir.Value:
        return self._op("Constant", value=ir.tensor(np.array(value, kind)))

    def _op(self, kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.tape.op(kind, inputs, attributes, name="")
