"""Make a graph that was exported in FP16 or BF16 compute in FP32, which shows what it was meant to give."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "stash_type")


def has_type(model: onnx.ModelProto, kind: int) -> bool:
    """Whether an input, a constant or a cast brings this element type into the graph."""
    attributes = (attribute for node in all_nodes(model) for attribute in node.attribute)
    return (
        any(value.type.tensor_type.elem_type == kind for value in model.graph.input)
        or any(tensor.data_type == kind for graph in all_graphs(model.graph) for tensor in graph.initializer)
        or any(a.t.data_type == kind or (a.name in _TYPE_ATTRIBUTES and a.i == kind) for a in attributes)
    )


def upcast_to_fp32(model: onnx.ModelProto, kind: int) -> None:
    """Every tensor of this type becomes FP32, in place, also an input or an output. Functions are left alone."""
    model.ir_version = max(model.ir_version, 4)  # before it, every initializer had to be an input too
    for graph in reversed(list(all_graphs(model.graph))):
        _widen_weights(graph, kind)
        for index in reversed(range(len(graph.node))):
            _widen_attributes(graph, index, kind)
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == kind:
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def _widen_weights(graph: onnx.GraphProto, kind: int) -> None:
    """With casts, since the values may be in another file."""
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == kind}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    for name, tensor in weights.items():
        tensor.name = _insert_cast(graph, 0, name)


def _widen_attributes(graph: onnx.GraphProto, index: int, kind: int) -> None:
    node = graph.node[index]
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i == kind:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == kind and attribute.t.data_location == TensorProto.EXTERNAL:
            node.output[0] = _insert_cast(graph, index + 1, node.output[0])
        elif attribute.t.data_type == kind:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))


def _insert_cast(graph: onnx.GraphProto, index: int, name: str) -> str:
    """Returns the name that the narrow tensor is to take."""
    narrow = f"{name}/enginefleet/narrow"
    graph.node.insert(index, helper.make_node("Cast", [narrow], [name], to=TensorProto.FLOAT))
    return narrow
