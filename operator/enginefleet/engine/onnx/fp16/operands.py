"""What the operators' schemas and NVIDIA's parser allow for a node's operands."""

from collections.abc import Sequence

import onnx

from enginefleet.engine.onnx.graph.nodes import operator, schema_of, subgraphs
from enginefleet.engine.onnx.graph.operator_families import BROADCASTING, DATA_MOVEMENT, RECURRENT, family
from enginefleet.engine.onnx.shapes.info import OpView

_Parameter = onnx.defs.OpSchema.FormalParameter
_FLOAT = onnx.TensorProto.FLOAT
_SETTING = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
# The parser reads the values of many operands while it imports a node, and which ones varies by release. So these
# list where it is known not to.
_ALL_AS_TENSORS = BROADCASTING | RECURRENT | family("Attention Concat Einsum Gemm LayerNormalization MatMul")
_CONVOLUTIONS = family("Conv ConvTranspose")


def may_be_computed(node: onnx.NodeProto, index: int) -> bool:
    """Whether the parser takes a Cast's result in place of a constant. It does not for an STFT's window, say."""
    if operator(node) in _CONVOLUTIONS:
        return index < 2
    return operator(node) in _ALL_AS_TENSORS or (index == 0 and operator(node) in DATA_MOVEMENT | {"Cast"})


def half_operands(op: OpView) -> list[int]:
    """The inputs that the node takes in FP16 if it computes so. None, unless that makes all its float results FP16."""
    schema, kind = schema_of(op.node, op.info.opset), op.info.element_type
    if not schema or subgraphs(op.node) or not all(kind(name) for name in (*op.inputs, *op.node.output) if name):
        return []
    may_be_half = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}
    results = {parameter.type_str for parameter in _floats(op, schema.outputs, op.node.output).values()}
    operands = _floats(op, schema.inputs, op.inputs)
    if not results or not results <= may_be_half & {p.type_str for p in operands.values()} or _adds_fp32(op):
        return []
    # ONNX lets data differ in type, as Attention's V from its Q, but TensorRT does not. A setting keeps its own type.
    return [
        index
        for index, parameter in operands.items()
        if parameter.type_str in results
        or (parameter.type_str in may_be_half and parameter.differentiation_category != _SETTING)
    ]


def _floats(op: OpView, parameters: Sequence[_Parameter], names: Sequence[str]) -> dict[int, _Parameter]:
    """A variadic parameter is the last."""
    return {
        index: parameters[min(index, len(parameters) - 1)]
        for index, name in enumerate(names)
        if op.info.element_type(name) == _FLOAT
    }


def _adds_fp32(op: OpView) -> bool:
    """Whether the parser gives the node FP32 constants of its own: Celu's alpha, or a short sequence's padding."""
    return op.operator == "Celu" or (op.operator in RECURRENT and op.has(4))
