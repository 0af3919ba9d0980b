"""Follow the small tensors in which a graph computes shapes, and the positions that it counts."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx

from enginefleet.engine.onnx.graph.operator_families import DATA_MOVEMENT, RESHAPING
from enginefleet.engine.onnx.shapes.info import NotInferableError, OpView, Shape
from enginefleet.engine.onnx.shapes.symbolic import (
    Formula,
    Size,
    apply,
    divide,
    floor,
    larger,
    least,
    smaller,
    symbols_of,
)

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16)


def is_below(a: Size, b: Size) -> Size:
    if least(b - a) > 0 or least(a - b) >= 0:
        return least(b - a) > 0
    return apply(np.less, a, b, at_least=0, is_whole=True)


def choose(condition: Size, a: Size, b: Size) -> Size:
    if a == b or not isinstance(condition, Formula):
        return a if a == b or condition else b
    return apply(np.where, condition, a, b, at_least=min(least(a), least(b)), is_whole=True)


def _is_equal(a: Size, b: Size) -> Size:
    is_negative = any(not isinstance(size, Formula) and size < 0 for size in (a, b))
    # Exporters look for -1 among sizes, which is never there.
    if a == b or least(a - b) > 0 or least(b - a) > 0 or is_negative:
        return a == b
    return apply(np.equal, a, b, at_least=0, is_whole=True)


def _truncated(a: Size, b: Size) -> Size:
    return -divide(-a, b) if least(-a) > 0 else divide(a, b)


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": lambda a: larger(a, -a),
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a * b,
    "Ceil": lambda a: -floor(-a),
    "Equal": _is_equal,
    "Floor": floor,
    "Greater": lambda a, b: is_below(b, a),
    "GreaterOrEqual": lambda a, b: 1 - is_below(a, b),
    "Less": is_below,
    "LessOrEqual": lambda a, b: 1 - is_below(b, a),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Mod": lambda a, b: a - divide(a, b) * b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Not": lambda a: 1 - a,
    "Or": larger,
    "Pow": lambda a, b: apply(np.float_power, a, b),
    "Reciprocal": lambda a: apply(np.divide, 1, a),
    "Round": lambda a: apply(np.rint, a, is_whole=True),
    "Sqrt": lambda a: apply(np.sqrt, a),
    "Sub": lambda a, b: a - b,
    "Where": choose,
}
_FOLDS: dict[str, Callable[[Size, Size], Size]] = {
    "ReduceMax": larger,
    "ReduceMin": smaller,
    "ReduceProd": _ARITHMETIC["Mul"],
    "ReduceSum": _ARITHMETIC["Add"],
}


def value_of(step: OpView, shape: Shape) -> Any:
    """The values of the node's first output, whose shape is static, in any shape of that size."""
    if function := _ARITHMETIC.get(step.operator) or _by_type(step):
        return np.frompyfunc(function, len(step.inputs), 1)(*map(step.value, range(len(step.inputs))))
    if step.operator in RESHAPING or step.operator == "Identity":
        return step.value()
    if step.operator in _FOLDS and math.prod(shape) == 1:
        return reduce(_FOLDS[step.operator], step.value().flat)
    if step.operator in _REARRANGEMENTS:
        return _REARRANGEMENTS[step.operator](step, shape)
    raise NotInferableError


def _by_type(step: OpView) -> Callable[..., Size] | None:
    kind = step.facts.element_type(step.node.output[0])
    if step.operator == "Div":
        return (lambda a, b: apply(np.divide, a, b)) if kind in FLOATS else _truncated
    if step.operator != "Cast":
        return None
    if kind == onnx.TensorProto.BOOL:
        return lambda a: 1 - _is_equal(a, 0)
    return (lambda a: a) if kind in FLOATS else (lambda a: floor(a) if isinstance(a, Formula) else int(a))


def _sliced(step: OpView, shape: Shape) -> Any:
    values, starts, ends = step.value(), step.setting("starts", 1), step.setting("ends", 2)
    axes, strides = step.setting("axes", 3, range(len(starts))), step.setting("steps", 4, [1] * len(starts))
    for axis, *cut in zip(axes, starts, ends, strides, strict=True):
        values = values.take(range(values.shape[axis])[slice(*cut)], axis)
    return values


def _filled(step: OpView, shape: Shape) -> Any:
    fill = step.attribute("value")
    return np.full(shape, 0 if fill is None else onnx.numpy_helper.to_array(fill).item(), object)


_REARRANGEMENTS: dict[str, Callable[[OpView, Shape], Any]] = {
    "Concat": lambda step, _: np.concatenate([step.value(index) for index in range(len(step.inputs))], step.axis()),
    "ConstantOfShape": _filled,
    "Expand": lambda step, shape: np.broadcast_to(step.value(), shape),
    "Gather": lambda step, _: step.value().take(step.value(1).astype(int), step.axis()),
    "Range": lambda step, shape: [step.value().item() + step.value(2).item() * index for index in range(shape[0])],
    "Shape": lambda step, _: step.shape()[step.attribute("start", 0) : step.attribute("end")],
    "Size": lambda step, _: math.prod(step.shape()),
    "Slice": _sliced,
    "Transpose": lambda step, _: step.value().transpose(step.attribute("perm")),
}


def upper_bound_of(step: OpView) -> Size:
    """The largest value that the node's first output can hold, where it counts positions or is a mask."""
    tops = step.facts.tops
    if step.facts.element_type(step.node.output[0]) == onnx.TensorProto.BOOL:
        return 1
    if step.operator == "Range" and step.value(2).item() == 1:
        return step.value(1).item() - 1
    if step.operator in ("ArgMax", "ArgMin"):
        return step.shape()[step.axis()] - 1
    if not any(name in tops for name in step.inputs):
        raise NotInferableError
    if step.operator in DATA_MOVEMENT or step.operator == "Cast":
        return tops[step.inputs[0]]
    if step.operator == "CumSum":
        return tops[step.inputs[0]] * step.shape()[step.value(1).item()]
    if step.operator == "Sub":
        return tops[step.inputs[0]] - step.value(1).item()
    operands = [tops[name] if name in tops else step.value(index).item() for index, name in enumerate(step.inputs)]
    if step.operator == "Add" or (step.operator == "Mul" and min(map(least, operands)) >= 0):
        return _ARITHMETIC[step.operator](*operands)
    if step.operator == "Where" and symbols_of(*operands[1:]):
        return larger(*operands[1:])
    raise NotInferableError
