"""Tells along which axes each operator mixes values, so that the input at one index affects the output at another."""

from collections.abc import Callable, Container

from enginefleet.engine.onnx.graph.operator_families import (
    BROADCASTING,
    POINTWISE,
    POOLS,
    RECURRENT,
    REDUCTIONS,
    RESHAPING,
    SOFTMAXES,
    family,
)
from enginefleet.engine.onnx.shapes.info import OpView

# These can mix along an axis only by changing its size, which the caller sees in the shapes.
_VISIBLE_IN_SHAPES = POINTWISE | BROADCASTING | REDUCTIONS | RESHAPING
_VISIBLE_IN_SHAPES |= family("Concat ConstantOfShape Expand Gemm MatMul OneHot Resize Split Tile Transpose Upsample")
_BATCH_FIRST = POOLS | family("""
    Attention Conv ConvTranspose DeformConv DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization InstanceNormalization LRN RotaryEmbedding SpaceToDepth STFT""")


def mixes_along(op: OpView, index: int, axis: int) -> bool:
    """Whether the node mixes values along this axis of this input. Raises LookupError for an unknown operator."""
    if op.operator in _VISIBLE_IN_SHAPES:
        return False
    if op.operator in _BATCH_FIRST:
        return axis != 0 or (index != 0 and op.operator not in ("Attention", "GridSample", "RotaryEmbedding"))
    if op.operator in RECURRENT:
        return index not in (0, 4, 5, 6) or axis != (0 if index == 4 or op.attribute("layout") else 1)
    if op.operator in _MULTI_INPUT_RULES:
        return _MULTI_INPUT_RULES[op.operator](op, index, axis)
    mixed = _MIXED_AXES[op.operator](op)
    return index != 0 or axis in mixed or axis - len(op.shape()) in mixed


def _from_axis(op: OpView, default: int) -> range:
    return range(op.axis(default), len(op.shape()))


def _padded_axes(op: OpView) -> list[int]:
    pads, axes = op.attribute_or_input("pads", 1), op.attribute_or_input("axes", 3, range(len(op.shape())))
    return [axis for index, axis in enumerate(axes) if pads[index] != 0 or pads[index + len(axes)] != 0]


def _strided_axes(op: OpView) -> list[int]:
    strides = op.attribute_or_input("steps", 4, [])
    return [
        axis
        for axis, by in zip(op.attribute_or_input("axes", 3, range(len(strides))), strides, strict=False)
        if by != 1
    ]


def _einsum_mixes(op: OpView, index: int, axis: int) -> bool:
    operands, arrow, result = op.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    letters = operands.split(",")[index]
    letter = letters.replace(".", "." * (len(op.shape(index)) - len(letters) + 1))[axis]
    return letter not in result if arrow else letter != "." and operands.count(letter) > 1


def _elements_mix(op: OpView, index: int, axis: int) -> bool:
    """The rule for GatherElements and ScatterElements, which pair elements in place along all other axes."""
    return axis == op.axis() or any(shape[axis] != op.shape(index)[axis] for shape in op.shapes())


def _coordinates_mix(op: OpView, index: int, axis: int) -> bool:
    return axis == len(op.shape(1)) - 1 if index else axis >= int(op.attribute("batch_dims", 0))


_MIXED_AXES: dict[str, Callable[[OpView], Container[int]]] = {
    **dict.fromkeys(SOFTMAXES, lambda op: [op.axis(-1)] if op.info.opset >= 13 else _from_axis(op, 1)),
    "BatchNormalization": lambda op: range(len(op.shape())) if any(op.node.output[1:]) else [1],
    "CumSum": lambda op: [int(op.value(1).item())],
    "LayerNormalization": lambda op: _from_axis(op, -1),
    "LpNormalization": lambda op: [op.axis(-1)],
    "MeanVarianceNormalization": lambda op: op.attribute("axes", [0, 2, 3]),
    "Pad": _padded_axes,
    "RMSNormalization": lambda op: _from_axis(op, -1),
    "Slice": _strided_axes,
    "TopK": lambda op: [op.axis(-1)],
    "Trilu": lambda op: [-2, -1],
}
_MULTI_INPUT_RULES: dict[str, Callable[[OpView, int, int], bool]] = {
    "Einsum": _einsum_mixes,
    "Gather": lambda op, index, axis: index == 0 and axis == op.axis(),
    "GatherElements": _elements_mix,
    "GatherND": _coordinates_mix,
    "ScatterElements": _elements_mix,
}
