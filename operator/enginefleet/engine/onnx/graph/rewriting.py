"""Converts a model to onnx-ir for a rewrite, and back.

Rewrites work on onnx-ir, which tracks each tensor's readers and sorts nodes. The analyses read the protobuf form,
which ONNX's shape inference and ONNX Runtime take directly. Neither conversion reads external data.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.nodes import all_graphs, defined_in

# It warns about tensors that nothing makes, which `check_nodes` reports as a failure.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


@contextmanager
def malformed_as_failure() -> Iterator[None]:
    """Reports what onnx-ir raises for a malformed graph as CorruptONNX, with the innermost error's message."""
    try:
        yield
    except (ir.serde.SerdeError, IndexError, TypeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Failure(Reason.CORRUPT_ONNX, f"the graph cannot be read: {cause}") from error


def to_ir(model: onnx.ModelProto) -> ir.Model:
    """Returns the model in onnx-ir, with no initializer among its inputs. `model` must not be used afterwards."""
    graphs = list(all_graphs(model.graph))
    for graph in graphs[1:]:
        _copy_outer_outputs(graph)
    with malformed_as_failure():
        converted = ir.from_proto(model)
    # onnx-ir drops sparse initializers.
    converted.graph.meta["sparse"] = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    converted.ir_version = max(converted.ir_version, 4)  # before 4, every initializer had to be an input too
    return RemoveInitializersFromInputsPass()(converted).model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Returns the model as protobuf, without unused initializers."""
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.is_graph_output():
                value.type = value.shape = None  # an annotation would be wrong once `save` stores the tensor in FP16
                if not value.uses():
                    del graph.initializers[name]
    with malformed_as_failure():
        converted = ir.to_proto(model)
    converted.graph.sparse_initializer.extend(model.graph.meta["sparse"])
    return converted


def defined_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yields every named tensor, those of an outer graph first."""
    for graph in model.graphs():
        yield from (*graph.inputs, *graph.initializers.values())
        yield from (value for node in graph for value in node.outputs if value.name)


class UniqueNames:
    """Hands out names that no tensor of the model has, in any subgraph."""

    def __init__(self, model: ir.Model) -> None:
        self._counts = {value.name: 1 for value in defined_values(model)}

    def like(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}.{self._counts[wanted]}"
        self._counts[name] = 1
        return name


def new_node(operator: str, inputs: list[ir.Value | None], output: str, name: str = "", **attributes: Any) -> ir.Node:
    """Returns a node with one output. It has no name unless one is given, so that messages name its output."""
    return ir.node(operator, inputs, attributes, outputs=[ir.Value(name=output)], name=name)


def add_initializer(graph: ir.Graph, name: str, tensor: ir.TensorProtocol) -> ir.Value:
    graph.register_initializer(value := ir.Value(name=name, const_value=tensor))
    return value


def insert_cast(value: ir.Value, to: ir.DataType, renamed: str, name: str = "") -> ir.Value:
    """Renames a tensor and casts it where it is made. Returns the result, which takes its old name and uses."""
    graph, node = value.graph, new_node("Cast", [None], str(value.name), name, to=to)
    assert graph is not None
    (result,) = node.outputs
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    node.replace_input_with(0, value)
    result.dtype, result.shape = to, value.shape
    value.name, value.type, value.shape = renamed, None, None
    if producer := value.producer():
        graph.insert_after(producer, node)
    else:
        prepend_node(graph, node)
    return result


def prepend_node(graph: ir.Graph, node: ir.Node) -> None:
    if len(graph):
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)


def _copy_outer_outputs(subgraph: onnx.GraphProto) -> None:
    """Adds an Identity where a subgraph returns an outer tensor directly, which onnx-ir cannot represent."""
    own = set(defined_in(subgraph))
    for index, value in enumerate(subgraph.output):
        if value.name not in own:
            subgraph.node.append(onnx.helper.make_node("Identity", [value.name], [f"{value.name}/output{index}"]))
            value.name = subgraph.node[-1].output[0]
