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


def mixes_along(step: OpView, index: int, axis: int) -> bool:
    """Whether the node works along this axis of this input. LookupError for an operator that is not known."""
    if step.operator in _PLAIN:
        return False
    if step.operator in _ROWS_FIRST:
        return axis != 0 or (index != 0 and step.operator not in ("Attention", "GridSample", "RotaryEmbedding"))
    if step.operator in RECURRENT:
        return index not in (0, 4, 5, 6) or axis != (0 if index == 4 or step.attribute("layout") else 1)
    if step.operator in _OF_SEVERAL_INPUTS:
        return _OF_SEVERAL_INPUTS[step.operator](step, index, axis)
    worked_on = _WORKED_ON[step.operator](step)
    return index != 0 or axis in worked_on or axis - len(step.shape()) in worked_on


def _from_axis(step: OpView, default: int) -> range:
    return range(step.axis(default), len(step.shape()))


def _padded(step: OpView) -> list[int]:
    pads, axes = step.setting("pads", 1), step.setting("axes", 3, range(len(step.shape())))
    return [axis for index, axis in enumerate(axes) if pads[index] != 0 or pads[index + len(axes)] != 0]


def _strided(step: OpView) -> list[int]:
    strides = step.setting("steps", 4, [])
    return [axis for axis, by in zip(step.setting("axes", 3, range(len(strides))), strides, strict=False) if by != 1]


def _einsum_crosses(step: OpView, index: int, axis: int) -> bool:
    operands, arrow, result = step.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    letters = operands.split(",")[index]
    letter = letters.replace(".", "." * (len(step.shape(index)) - len(letters) + 1))[axis]
    return letter not in result if arrow else letter != "." and operands.count(letter) > 1


def _elements_cross(step: OpView, index: int, axis: int) -> bool:
    """Along the other axes, each index meets the data in its own place."""
    return axis == step.axis() or any(shape[axis] != step.shape(index)[axis] for shape in step.shapes())


def _coordinates_cross(step: OpView, index: int, axis: int) -> bool:
    return axis == len(step.shape(1)) - 1 if index else axis >= int(step.attribute("batch_dims", 0))


_WORKED_ON: dict[str, Callable[[OpView], Container[int]]] = {
    **dict.fromkeys(SOFTMAXES, lambda step: [step.axis(-1)] if step.facts.opset >= 13 else _from_axis(step, 1)),
    "BatchNormalization": lambda step: range(len(step.shape())) if any(step.node.output[1:]) else [1],
    "CumSum": lambda step: [int(step.value(1).item())],
    "LayerNormalization": lambda step: _from_axis(step, -1),
    "LpNormalization": lambda step: [step.axis(-1)],
    "MeanVarianceNormalization": lambda step: step.attribute("axes", [0, 2, 3]),
    "Pad": _padded,
    "RMSNormalization": lambda step: _from_axis(step, -1),
    "Slice": _strided,
    "TopK": lambda step: [step.axis(-1)],
    "Trilu": lambda step: [-2, -1],
}
_OF_SEVERAL_INPUTS: dict[str, Callable[[OpView, int, int], bool]] = {
    "Einsum": _einsum_crosses,
    "Gather": lambda step, index, axis: index == 0 and axis == step.axis(),
    "GatherElements": _elements_cross,
    "GatherND": _coordinates_cross,
    "ScatterElements": _elements_cross,
}
