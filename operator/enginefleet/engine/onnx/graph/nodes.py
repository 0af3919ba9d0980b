"""Walks the nodes of a protobuf model, reads their properties, and names them in messages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import onnx

_NAMED_OPERATORS, _NAMED_NODES, _LONGEST_NAME = 4, 3, 80


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields the graph, and then the bodies of its If, Loop and Scan nodes at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of the graph, of its subgraphs and of the local functions."""
    for outer in (model.graph, *(onnx.GraphProto(node=function.node) for function in model.functions)):
        for graph in all_graphs(outer):
            yield from graph.node


def inner_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yields the node, and then the nodes of its subgraphs."""
    yield node
    for attribute in node.attribute:
        if attribute.HasField("g"):
            for graph in all_graphs(attribute.g):
                yield from graph.node


def names_read(node: onnx.NodeProto) -> list[str]:
    """Returns the names of the node's inputs, and of every input of a node in its subgraphs."""
    return [name for inner in inner_nodes(node) for name in inner.input if name]


def operator(node: onnx.NodeProto) -> str:
    """Returns the node's operator type, prefixed with its domain unless that is the standard one."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 1)


def schema_of(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(node.op_type, opset) if onnx.defs.has(operator(node), opset) else None


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [found.g for found in node.attribute if found.HasField("g")]


def in_execution_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields every node, each after the nodes of its subgraphs."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from in_execution_order(inner)
        yield node


def constants_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """Returns the initializers of all graphs, by name."""
    return {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}


def names_needed(node: onnx.NodeProto) -> set[str]:
    """Returns the names of the node's inputs, and of the outer tensors that its subgraphs read."""
    names = set(node.input)
    for inner in subgraphs(node):
        names |= {value.name for value in inner.output}.union(*map(names_needed, inner.node)) - set(defined_in(inner))
    return names


def defined_in(graph: onnx.GraphProto) -> list[str]:
    """Returns the names of the graph's own tensors: its inputs, its initializers and its nodes' outputs."""
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    given += [tensor.values.name for tensor in graph.sparse_initializer]
    return given + [name for node in graph.node for name in node.output if name]


def key_of(node: onnx.NodeProto) -> str:
    """Returns the name of the node's first output. It identifies the node, whose own name may be empty."""
    return next(filter(None, node.output), "")


def node_name(node: onnx.NodeProto) -> str:
    """Returns the node's name for a message, or its first output's, since many exporters name only the tensors."""
    return (node.name or "".join(node.output[:1]))[-_LONGEST_NAME:]


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node_name(node)!r}"


def describe_nodes(nodes: Iterable[onnx.NodeProto]) -> str:
    """Lists nodes by operator for a message, such as `Det at 'a', 'b', 'c' and 9 more; Unique at 'd'`."""
    names = defaultdict(list)
    for node in nodes:
        names[node.op_type[:_LONGEST_NAME]].append(repr(node_name(node)))
    operators = [f"{operator} at {_first(found, _NAMED_NODES, ', ')}" for operator, found in names.items()]
    return _first(operators, _NAMED_OPERATORS, "; ")


def _first(items: list[str], count: int, separator: str) -> str:
    return separator.join(items[:count]) + (f" and {len(items) - count} more" if len(items) > count else "")
