"""Along which axes each operator works, so that values at one index affect those at another."""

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

# These work across an axis only by changing its size, which shows in the shapes.
_PLAIN = POINTWISE | BROADCASTING | REDUCTIONS | RESHAPING
_PLAIN |= family("Concat ConstantOfShape Expand Gemm MatMul OneHot Resize Split Tile Transpose Upsample")
_ROWS_FIRST = POOLS | family("""
    Attention Conv ConvTranspose DeformConv DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
    GroupNormalization InstanceNormalization LRN RotaryEmbedding SpaceToDepth STFT""")


def mixes_along(op: OpView, index: int, axis: int) -> bool:
    """Whether the node works along this axis of this input. LookupError for an operator that is not known."""
    if op.operator in _PLAIN:
        return False
    if op.operator in _ROWS_FIRST:
        return axis != 0 or (index != 0 and op.operator not in ("Attention", "GridSample", "RotaryEmbedding"))
    if op.operator in RECURRENT:
        return index not in (0, 4, 5, 6) or axis != (0 if index == 4 or op.attribute("layout") else 1)
    if op.operator in _OF_SEVERAL_INPUTS:
        return _OF_SEVERAL_INPUTS[op.operator](op, index, axis)
    worked_on = _WORKED_ON[op.operator](op)
    return index != 0 or axis in worked_on or axis - len(op.shape()) in worked_on


def _from_axis(op: OpView, default: int) -> range:
    return range(op.axis(default), len(op.shape()))


def _padded(op: OpView) -> list[int]:
    pads, axes = op.attribute_or_input("pads", 1), op.attribute_or_input("axes", 3, range(len(op.shape())))
    return [axis for index, axis in enumerate(axes) if pads[index] != 0 or pads[index + len(axes)] != 0]


def _strided(op: OpView) -> list[int]:
    strides = op.attribute_or_input("steps", 4, [])
    return [
        axis
        for axis, by in zip(op.attribute_or_input("axes", 3, range(len(strides))), strides, strict=False)
        if by != 1
    ]


def _einsum_crosses(op: OpView, index: int, axis: int) -> bool:
    operands, arrow, result = op.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    letters = operands.split(",")[index]
    letter = letters.replace(".", "." * (len(op.shape(index)) - len(letters) + 1))[axis]
    return letter not in result if arrow else letter != "." and operands.count(letter) > 1


def _elements_cross(op: OpView, index: int, axis: int) -> bool:
    """Along the other axes, each index meets the data in its own place."""
    return axis == op.axis() or any(shape[axis] != op.shape(index)[axis] for shape in op.shapes())


def _coordinates_cross(op: OpView, index: int, axis: int) -> bool:
    return axis == len(op.shape(1)) - 1 if index else axis >= int(op.attribute("batch_dims", 0))


_WORKED_ON: dict[str, Callable[[OpView], Container[int]]] = {
    **dict.fromkeys(SOFTMAXES, lambda op: [op.axis(-1)] if op.info.opset >= 13 else _from_axis(op, 1)),
    "BatchNormalization": lambda op: range(len(op.shape())) if any(op.node.output[1:]) else [1],
    "CumSum": lambda op: [int(op.value(1).item())],
    "LayerNormalization": lambda op: _from_axis(op, -1),
    "LpNormalization": lambda op: [op.axis(-1)],
    "MeanVarianceNormalization": lambda op: op.attribute("axes", [0, 2, 3]),
    "Pad": _padded,
    "RMSNormalization": lambda op: _from_axis(op, -1),
    "Slice": _strided,
    "TopK": lambda op: [op.axis(-1)],
    "Trilu": lambda op: [-2, -1],
}
_OF_SEVERAL_INPUTS: dict[str, Callable[[OpView, int, int], bool]] = {
    "Einsum": _einsum_crosses,
    "Gather": lambda op, index, axis: index == 0 and axis == op.axis(),
    "GatherElements": _elements_cross,
    "GatherND": _coordinates_cross,
    "ScatterElements": _elements_cross,
}
