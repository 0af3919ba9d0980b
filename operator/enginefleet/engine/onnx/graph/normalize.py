"""Brings a graph into the one form that the analyses read."""

import onnx
import onnx.inliner
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, describe_node, names_needed
from enginefleet.engine.onnx.graph.rewriting import UniqueNames, defined_values, malformed_as_failure, to_ir, to_proto


def normalize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with functions inlined, constants as initializers, nodes sorted and tensor names unique."""
    if model.functions:
        try:  # onnx-ir's InlinePass refuses a function that has another opset than the model
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise Failure(Reason.CORRUPT_ONNX, f"the model's functions cannot be inlined: {error}") from error
    for attribute in (attribute for node in all_nodes(model) for attribute in node.attribute):
        if attribute.HasField("t"):
            attribute.t.ClearField("name")  # `save` would take it for the initializer of the same name
    edited = to_ir(model)
    try:
        edited.graph.sort()
    except ValueError as error:
        raise Failure(Reason.CORRUPT_ONNX, f"the graph has a cycle, at or after {_first_unsorted(model)}") from error
    with malformed_as_failure():
        LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(edited)
    # onnx-ir's NameFixPass would let sibling subgraphs share a name, and would rename nodes that keepFp32 names.
    names, seen = UniqueNames(edited), set[str]()
    for value in list(defined_values(edited)):
        if (name := str(value.name)) in seen:
            value.name = names.like(name)
        seen.add(name)
    return to_proto(edited)


def _first_unsorted(model: onnx.ModelProto) -> str:
    """Describes the first node that reads its own output, or that of a later node."""
    unsorted = []
    for graph in all_graphs(model.graph):
        producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
        for index, node in enumerate(graph.node):
            unsorted += [node for name in names_needed(node) if producers.get(name, -1) >= index]
    return describe_node(unsorted[0])
