"""Refuses a graph that is too broken to analyse. ONNX's own checker is too strict: it refuses many that run well."""

import onnx

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, defined_in, describe_node, opset_of, schema_of


def check_nodes(model: onnx.ModelProto) -> None:
    """Raises a Failure if a tensor is undefined, or if a node lacks inputs or attributes that it requires."""
    graphs, opset = list(all_graphs(model.graph)), opset_of(model)
    known = {"", *(name for graph in graphs for name in defined_in(graph))}
    for node in all_nodes(model):
        if error := _node_error(node, known, opset):
            raise Failure(Reason.CORRUPT_ONNX, f"node {describe_node(node)} {error}")
    if missing := [value.name for graph in graphs for value in graph.output if value.name not in known]:
        raise Failure(Reason.CORRUPT_ONNX, f"no node makes the output {missing[0]!r}")


def _node_error(node: onnx.NodeProto, known: set[str], opset: int) -> str | None:
    if missing := [name for name in node.input if name not in known]:
        return f"reads {missing[0]!r}, which nothing makes"
    if not node.output:
        return "has no output"
    if not (schema := schema_of(node, opset)):
        return None
    if not schema.min_input <= len(node.input) <= schema.max_input:
        return f"has {len(node.input)} inputs, which its operator does not take in opset {opset}"
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    lacking = sorted(required - {attribute.name for attribute in node.attribute})
    return f"lacks the attribute {lacking[0]!r}" if lacking else None
