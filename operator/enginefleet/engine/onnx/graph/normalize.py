"""Find one's way through a graph, and bring it into the one form that the analysis reads."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
import onnx.inliner

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import (
    all_graphs,
    attribute,
    defined_in,
    describe_node,
    in_execution_order,
    names_needed,
    operator,
    subgraphs,
)

_LISTED_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(copies.node)


class Names:
    """Hands out names that no tensor has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._last = {name: 1 for inner in all_graphs(graph) for name in defined_in(inner)}

    def like(self, wanted: str) -> str:
        name = wanted
        while name in self._last:
            self._last[wanted] += 1
            name = f"{wanted}.{self._last[wanted]}"
        self._last[name] = 1
        return name


def normalize(model: onnx.ModelProto) -> onnx.ModelProto:
    """No functions, constants as initializers, nodes in order, and no name twice, even in two subgraphs."""
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise Failure(Reason.CORRUPT_ONNX, f"the model's functions cannot be inlined: {error}") from error
    model.ir_version = max(model.ir_version, 4)  # before that, every weight had to be an input too
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = onnx.GraphProto(input=[value for value in model.graph.input if value.name not in weights])
    model.graph.ClearField("input")
    model.graph.input.extend(inputs.input)
    _tidy(model.graph)
    _rename_repeats(model.graph, {}, set(), Names(model.graph))
    return model


def drop_unused_constants(model: onnx.ModelProto) -> None:
    used = {name for node in in_execution_order(model.graph) for name in node.input}
    used |= {value.name for graph in all_graphs(model.graph) for value in graph.output}
    for graph in all_graphs(model.graph):
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in used:
                del graph.initializer[index]


def _tidy(graph: onnx.GraphProto) -> None:
    outputs, nodes = {value.name for value in graph.output}, []
    for node in graph.node:
        for inner in subgraphs(node):
            _tidy(inner)
        for given in node.attribute:
            if given.HasField("t"):
                given.t.ClearField("name")  # it may be an initializer's too
        if (tensor := _constant(node)) is not None and node.output[0] not in outputs:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = node.output[0]
        else:
            nodes.append(node)
    replace_nodes(graph, _in_order(nodes))


def _constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    if operator(node) != "Constant" or not node.attribute:
        return None
    given = node.attribute[0]
    if given.name in _LISTED_CONSTANTS:
        return onnx.numpy_helper.from_array(np.array(attribute(node, given.name), _LISTED_CONSTANTS[given.name]))
    return given.t if given.name == "value" else None


def _in_order(nodes: list[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Nodes that are in order already stay as they are."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    awaited = [{producers[name] for name in names_needed(node) if name in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, needs in enumerate(awaited):
        for producer in needs:
            readers[producer].append(index)
    ready = [index for index, needs in enumerate(awaited) if not needs]
    while ready:
        yield nodes[index := heapq.heappop(ready)]
        for reader in readers[index]:
            awaited[reader].remove(index)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if stuck := [node for node, needs in zip(nodes, awaited, strict=True) if needs]:
        raise Failure(Reason.CORRUPT_ONNX, f"the graph has a cycle, at or before {describe_node(stuck[0])}")


def _rename_repeats(graph: onnx.GraphProto, outer: dict[str, str], seen: set[str], names: Names) -> None:
    renamed = outer | {name: names.like(name) for name in dict.fromkeys(defined_in(graph)) if name in seen}
    seen.update(defined_in(graph))
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        for tensors in (node.input, node.output) if renamed else ():
            tensors[:] = [renamed.get(name, name) for name in tensors]
        for inner in subgraphs(node):
            _rename_repeats(inner, renamed, seen, names)
