"""Give a graph's NonMaxSuppression TensorRT's order and limit, so that an engine can be compared with it.

ONNX leaves the order open. ONNX Runtime lists the boxes of each batch item by class, and TensorRT by falling score.
TensorRT also looks at no more than an item's best 5,000 scores.
"""

import copy
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, operator, opset_of
from enginefleet.engine.onnx.graph.normalize import Names, replace_nodes

SUPPRESSION = "NonMaxSuppression"
MAX_NMS_CANDIDATES = 5000
_LOWEST = np.finfo(np.float32).min


def has_nms(model: onnx.ModelProto) -> bool:
    return any(operator(node) == SUPPRESSION for node in all_nodes(model))


def with_tensorrt_nms(original: onnx.ModelProto) -> onnx.ModelProto:
    """A changed copy."""
    model = onnx.inliner.inline_local_functions(original) if original.functions else copy.deepcopy(original)
    names, opset = Names(model.graph), opset_of(model)
    for graph in reversed(list(all_graphs(model.graph))):  # a graph's nodes are copied with their subgraphs
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            nodes += _Rewrite(node, names, opset).nodes if operator(node) == SUPPRESSION else [node]
        replace_nodes(graph, nodes)
    return model


class _Rewrite:
    """Uses only what opset 10, the first with the operator, has in the same form as all later ones."""

    def __init__(self, node: onnx.NodeProto, names: Names, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names, self._stem = names, node.output[0]
        boxes, scores, most, overlap, threshold = [*node.input, "", "", ""][:5]
        best = self._only_the_best(scores, "Scatter" if opset < 11 else "ScatterElements")
        inputs = [boxes, best, most, overlap, threshold or self._constant([_LOWEST], np.float32)]
        selected = self._add(SUPPRESSION, *inputs)
        self.nodes[-1].attribute.extend(node.attribute)
        self.nodes[-1].name = node.name
        self.nodes.append(helper.make_node("Identity", [self._by_item_and_score(selected, scores)], node.output))

    def _only_the_best(self, scores: str, scatter: str) -> str:
        flat = self._add("Flatten", scores, axis=1)
        first = self._add("Slice", flat, self._constant([0]), self._constant([MAX_NMS_CANDIDATES]), self._constant([1]))
        values, places = self._top(flat, self._length(first, 1))
        nothing = self._add("Expand", self._constant(-np.inf, np.float32), self._add("Shape", flat))
        return self._add("Reshape", self._add(scatter, nothing, places, values, axis=1), self._add("Shape", scores))

    def _by_item_and_score(self, selected: str, scores: str) -> str:
        """Each row of `selected` is an item, a class and a box."""
        item, kind, box = (self._add("Gather", selected, self._constant(column), axis=1) for column in range(3))
        row = self._add("Add", self._add("Mul", item, self._length(scores, 1)), kind)
        place = self._add("Add", self._add("Mul", row, self._length(scores, 2)), box)
        own = self._add("Gather", self._add("Reshape", scores, self._constant([-1])), place)
        count = self._length(selected, 0)
        _, by_score = self._top(own, count)
        items = self._add("Cast", self._add("Gather", item, by_score), to=TensorProto.FLOAT)
        _, by_item = self._top(self._add("Neg", items), count)  # TopK keeps equal values in their order
        return self._add("Gather", selected, self._add("Gather", by_score, by_item))

    def _top(self, values: str, count: str) -> tuple[str, str]:
        best = self._add("TopK", values, count)
        self.nodes[-1].output.append(places := self._names.like(self._stem))
        return best, places

    def _length(self, tensor: str, axis: int) -> str:
        return self._add("Gather", self._add("Shape", tensor), self._constant([axis]))

    def _constant(self, value: object, kind: type = np.int64) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, kind)))

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [self._names.like(self._stem)], **attributes))
        return str(self.nodes[-1].output[0])
