"""Walk a model's nodes, wherever they are, and name them in messages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import onnx

_NAMED_OPERATORS, _NAMED_NODES, _LONGEST_NAME = 4, 3, 80


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, then the bodies of its If, Loop and Scan nodes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the graph, of its subgraphs and of the local functions."""
    for outer in (model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)):
        for graph in all_graphs(outer):
            yield from graph.node


def inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node itself, and those of its subgraphs."""
    yield node
    for attribute in node.attribute:
        if attribute.HasField("g"):
            for graph in all_graphs(attribute.g):
                yield from graph.node


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and whatever its subgraphs read."""
    return [name for inner in inner_nodes(node) for name in inner.input if name]


def node_name(node: onnx.NodeProto) -> str:
    """Many exporters name only the tensors."""
    return (node.name or "".join(node.output[:1]))[-_LONGEST_NAME:]


def describe_nodes(nodes: Iterable[onnx.NodeProto]) -> str:
    """Such as `Det at 'a', 'b', 'c' and 9 more; Unique at 'd'`."""
    names = defaultdict(list)
    for node in nodes:
        names[node.op_type[:_LONGEST_NAME]].append(repr(node_name(node)))
    operators = [f"{operator} at {_first(found, _NAMED_NODES, ', ')}" for operator, found in names.items()]
    return _first(operators, _NAMED_OPERATORS, "; ")


def _first(items: list[str], count: int, separator: str) -> str:
    return separator.join(items[:count]) + (f" and {len(items) - count} more" if len(items) > count else "")
