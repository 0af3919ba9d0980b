"""Makes a graph that was exported in FP16 or BF16 compute in FP32, which gives the results that it approximates."""

import numpy as np
import onnx
import onnx_ir as ir

from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes
from enginefleet.engine.onnx.graph.rewriting import insert_cast, to_ir, to_proto

_FLOAT, _NARROW = ir.DataType.FLOAT, "/enginefleet/narrow"
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "stash_type")


def has_type(model: onnx.ModelProto, kind: int) -> bool:
    """Whether an input, a constant or a cast brings this element type into the graph."""
    attributes = (attribute for node in all_nodes(model) for attribute in node.attribute)
    return (
        any(value.type.tensor_type.elem_type == kind for value in model.graph.input)
        or any(tensor.data_type == kind for graph in all_graphs(model.graph) for tensor in graph.initializer)
        or any(a.t.data_type == kind or (a.name in _TYPE_ATTRIBUTES and a.i == kind) for a in attributes)
    )


def upcast_to_fp32(model: onnx.ModelProto, kind: int) -> onnx.ModelProto:
    """Returns the model with each tensor of this type in FP32, inputs and outputs too. Functions are not changed."""
    edited = to_ir(model)
    for graph in list(edited.graphs()):
        for weight in list(graph.initializers.values()):
            if weight.const_value is not None and weight.const_value.dtype == kind:
                insert_cast(weight, _FLOAT, f"{weight.name}{_NARROW}")  # its values may be in another file
        for node in list(graph):
            _upcast_attributes(node, kind)
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.dtype == kind:
                value.dtype = _FLOAT
    return to_proto(edited)


def _upcast_attributes(node: ir.Node, kind: int) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attribute.value == kind:
            node.attributes.add(ir.AttrInt64(name, _FLOAT))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == kind:
            if isinstance(attribute.value, ir.ExternalTensor):
                insert_cast(node.outputs[0], _FLOAT, f"{node.outputs[0].name}{_NARROW}")
            else:
                node.attributes.add(ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32))))
