"""FP16 as conversion 1 makes it, for the revisions that still have that one. `half.py` has the current one."""

from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16

from enginefleet.diagnosis import Failure, Reason

_LARGEST_FP16 = 65504
_MASK_FILL = -1e9  # this and below is how exporters spell minus infinity


def convert_to_fp16(source: Path, directory: Path) -> Path:
    """Write an FP16 copy with the same input and output types, and return its path."""
    # Without its external data, any model is within protobuf's 2 GiB, as these two steps need.
    model = onnx.load(source, format="protobuf", load_external_data=False)
    if model.functions:  # the converter does not look inside them
        model = onnx.inliner.inline_local_functions(model)
    model = onnx.shape_inference.infer_shapes(model)
    onnx.load_external_data_for_model(model, str(source.parent))

    _spell_constants_as_tensors(model.graph)
    too_large = [(name, t, values) for name, t in _weights(model.graph) if (values := _beyond_fp16(t)).size]
    # For an operator that it keeps in FP32, the converter puts casts in the main graph, even from a subgraph.
    nested = {node.op_type for outer in model.graph.node for node in _inner_nodes(outer)}
    kept = [operator for operator in DEFAULT_OP_BLOCK_LIST if operator not in nested]
    convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True, op_block_list=kept)
    for name, tensor, values in too_large:
        if tensor.data_type == onnx.TensorProto.FLOAT16:
            _judge_clamping(name, tensor, values)

    _sort(model.graph)
    converted = directory / "fp16.onnx"
    onnx.save(model, converted, save_as_external_data=True, location="fp16.weights")
    return converted


def _spell_constants_as_tensors(graph: onnx.GraphProto) -> None:
    """The converter knows only that form, and would leave the others in FP32."""
    for node in graph.node:
        for attribute in node.attribute:
            _spell_constants_as_tensors(attribute.g)
            if node.op_type == "Constant" and attribute.name in ("value_float", "value_floats"):
                values = np.array(onnx.helper.get_attribute_value(attribute), np.float32)
                attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(values)))


def _weights(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            yield from _weights(attribute.g)
            if attribute.HasField("t"):
                yield node.output[0], attribute.t


def _beyond_fp16(tensor: onnx.TensorProto) -> NDArray[Any]:
    values = onnx.numpy_helper.to_array(tensor).ravel() if tensor.data_type == tensor.FLOAT else np.empty(0)
    return np.extract((np.abs(values) > _LARGEST_FP16) & np.isfinite(values), values)


def _judge_clamping(name: str, tensor: onnx.TensorProto, values: NDArray[Any]) -> None:
    """A mask's fill or a bound may be clamped. Weights may not: no sample need touch the row that changed."""
    fact = f"tensor {name!r} holds {values[np.abs(values).argmax()]:g}, and FP16 ends at {_LARGEST_FP16}"
    if np.prod(tensor.dims) > 1 and values.max() > _MASK_FILL:
        raise Failure(Reason.ACCURACY_LOSS, f"{fact}, so this model cannot use precision fp16")
    print(f"Clamped: {fact}")


def _sort(graph: onnx.GraphProto) -> None:
    """The converter appends its casts, and ONNX Runtime's own sort overlooks what a subgraph reads."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [producers[name] for user in (node, *_inner_nodes(node)) for name in user.input if name in producers]
        for index, node in enumerate(nodes)
    }
    ordered = onnx.GraphProto(node=[nodes[index] for index in TopologicalSorter(needs).static_order()])
    graph.ClearField("node")
    graph.node.extend(ordered.node)


def _inner_nodes(outer: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for attribute in outer.attribute:
        for node in attribute.g.node:
            yield node
            yield from _inner_nodes(node)
