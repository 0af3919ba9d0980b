"""Walk a model's nodes, wherever they are, and name them in messages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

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


def operator(node: onnx.NodeProto) -> str:
    """Its type, which matches none of the standard's if it is from another domain."""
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
    """Every node, each after the nodes inside it."""
    for node in graph.node:
        for inner in subgraphs(node):
            yield from in_execution_order(inner)
        yield node


def constants_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for graph in all_graphs(model.graph) for tensor in graph.initializer}


def names_needed(node: onnx.NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs read from outside."""
    names = set(node.input)
    for inner in subgraphs(node):
        names |= {value.name for value in inner.output}.union(*map(names_needed, inner.node)) - set(defined_in(inner))
    return names


def defined_in(graph: onnx.GraphProto) -> list[str]:
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    given += [tensor.values.name for tensor in graph.sparse_initializer]
    return given + [name for node in graph.node for name in node.output if name]


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node_name(node)!r}"


def key_of(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")
