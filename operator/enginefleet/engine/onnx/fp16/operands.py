"""Tells which operands of a node may be FP16 or computed, according to ONNX's schemas and TensorRT's parser."""

from collections.abc import Sequence

import onnx

from enginefleet.engine.onnx.graph.nodes import schema_of, subgraphs
from enginefleet.engine.onnx.graph.operator_families import BROADCASTING, DATA_MOVEMENT, RECURRENT, family
from enginefleet.engine.onnx.shapes.info import OpView

_Parameter = onnx.defs.OpSchema.FormalParameter
_FLOAT = onnx.TensorProto.FLOAT
_NON_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
# The parser reads the values of many operands while it imports a node, and which ones varies by release. These are the
# operators for which it is known not to.
_ALL_AS_TENSORS = BROADCASTING | RECURRENT | family("Attention Concat Einsum Gemm LayerNormalization MatMul")
_CONVOLUTIONS = family("Conv ConvTranspose")


def may_be_computed(operator: str, index: int) -> bool:
    """Whether the parser accepts a Cast's result in place of a constant here. It does not for STFT's window."""
    if operator in _CONVOLUTIONS:
        return index < 2
    return operator in _ALL_AS_TENSORS or (index == 0 and operator in DATA_MOVEMENT | {"Cast"})


def half_operands(op: OpView) -> list[int]:
    """Returns the indices of the inputs to convert so that the node computes in FP16.

    The list is empty unless converting them makes all of the node's float outputs FP16.
    """
    schema, kind = schema_of(op.node, op.info.opset), op.info.element_type
    if not schema or subgraphs(op.node) or not all(kind(name) for name in (*op.inputs, *op.node.output) if name):
        return []
    may_be_half = {c.type_param_str for c in schema.type_constraints if "tensor(float16)" in c.allowed_type_strs}
    results = {parameter.type_str for parameter in _float_parameters(op, schema.outputs, op.node.output).values()}
    operands = _float_parameters(op, schema.inputs, op.inputs)
    if not results or not results <= may_be_half & {p.type_str for p in operands.values()} or _adds_fp32(op):
        return []
    # ONNX lets data differ in type, as Attention's V from its Q, but TensorRT does not. A parameter keeps its own type.
    return [
        index
        for index, parameter in operands.items()
        if parameter.type_str in results
        or (parameter.type_str in may_be_half and parameter.differentiation_category != _NON_DIFFERENTIABLE)
    ]


def _float_parameters(op: OpView, parameters: Sequence[_Parameter], names: Sequence[str]) -> dict[int, _Parameter]:
    """Maps the index of each FP32 tensor to its formal parameter. Only the last parameter can be variadic."""
    return {
        index: parameters[min(index, len(parameters) - 1)]
        for index, name in enumerate(names)
        if op.info.element_type(name) == _FLOAT
    }


def _adds_fp32(op: OpView) -> bool:
    """Whether the parser gives the node FP32 constants of its own: Celu's alpha, or a short sequence's padding."""
    return op.operator == "Celu" or (op.operator in RECURRENT and op.has(4))
