"""Propagates the values of the small tensors in which a graph computes shapes, and the upper bounds of positions."""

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
    """Returns `a` if the condition holds and `b` otherwise, as a formula if the condition is symbolic."""
    if a == b or not isinstance(condition, Formula):
        return a if a == b or condition else b
    return apply(np.where, condition, a, b, at_least=min(least(a), least(b)), is_whole=True)


def _is_equal(a: Size, b: Size) -> Size:
    is_negative = any(not isinstance(size, Formula) and size < 0 for size in (a, b))
    # Exporters compare sizes with -1, which no real size equals.
    if a == b or least(a - b) > 0 or least(b - a) > 0 or is_negative:
        return a == b
    return apply(np.equal, a, b, at_least=0, is_whole=True)


def _divide_towards_zero(a: Size, b: Size) -> Size:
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


def value_of(op: OpView, shape: Shape) -> Any:
    """Returns the values of the node's first output, whose static shape is `shape`. The caller reshapes them."""
    if function := _ARITHMETIC.get(op.operator) or _typed_arithmetic(op):
        return np.frompyfunc(function, len(op.inputs), 1)(*map(op.value, range(len(op.inputs))))
    if op.operator in RESHAPING or op.operator == "Identity":
        return op.value()
    if op.operator in _FOLDS and math.prod(shape) == 1:
        return reduce(_FOLDS[op.operator], op.value().flat)
    if op.operator in _REARRANGEMENTS:
        return _REARRANGEMENTS[op.operator](op, shape)
    raise NotInferableError


def _typed_arithmetic(op: OpView) -> Callable[..., Size] | None:
    """Returns the function for a Div or a Cast, which depends on the output's element type."""
    kind = op.info.element_type(op.node.output[0])
    if op.operator == "Div":
        return (lambda a, b: apply(np.divide, a, b)) if kind in FLOATS else _divide_towards_zero
    if op.operator != "Cast":
        return None
    if kind == onnx.TensorProto.BOOL:
        return lambda a: 1 - _is_equal(a, 0)
    return (lambda a: a) if kind in FLOATS else (lambda a: floor(a) if isinstance(a, Formula) else int(a))


def _sliced(op: OpView, shape: Shape) -> Any:
    values, starts, ends = op.value(), op.attribute_or_input("starts", 1), op.attribute_or_input("ends", 2)
    axes, strides = (
        op.attribute_or_input("axes", 3, range(len(starts))),
        op.attribute_or_input("steps", 4, [1] * len(starts)),
    )
    for axis, *cut in zip(axes, starts, ends, strides, strict=True):
        values = values.take(range(values.shape[axis])[slice(*cut)], axis)
    return values


def _filled(op: OpView, shape: Shape) -> Any:
    fill = op.attribute("value")
    return np.full(shape, 0 if fill is None else onnx.numpy_helper.to_array(fill).item(), object)


_REARRANGEMENTS: dict[str, Callable[[OpView, Shape], Any]] = {
    "Concat": lambda op, _: np.concatenate([op.value(index) for index in range(len(op.inputs))], op.axis()),
    "ConstantOfShape": _filled,
    "Expand": lambda op, shape: np.broadcast_to(op.value(), shape),
    "Gather": lambda op, _: op.value().take(op.value(1).astype(int), op.axis()),
    "Range": lambda op, shape: [op.value().item() + op.value(2).item() * index for index in range(shape[0])],
    "Shape": lambda op, _: op.shape()[op.attribute("start", 0) : op.attribute("end")],
    "Size": lambda op, _: math.prod(op.shape()),
    "Slice": _sliced,
    "Transpose": lambda op, _: op.value().transpose(op.attribute("perm")),
}


def upper_bound_of(op: OpView) -> Size:
    """Returns the largest value of the node's first output, if that holds positions or a mask."""
    upper_bounds = op.info.upper_bounds
    if op.info.element_type(op.node.output[0]) == onnx.TensorProto.BOOL:
        return 1
    if op.operator == "Range" and op.value(2).item() == 1:
        return op.value(1).item() - 1
    if op.operator in ("ArgMax", "ArgMin"):
        return op.shape()[op.axis()] - 1
    if not any(name in upper_bounds for name in op.inputs):
        raise NotInferableError
    if op.operator in DATA_MOVEMENT or op.operator == "Cast":
        return upper_bounds[op.inputs[0]]
    if op.operator == "CumSum":
        return upper_bounds[op.inputs[0]] * op.shape()[op.value(1).item()]
    if op.operator == "Sub":
        return upper_bounds[op.inputs[0]] - op.value(1).item()
    operands = [
        upper_bounds[name] if name in upper_bounds else op.value(index).item() for index, name in enumerate(op.inputs)
    ]
    if op.operator == "Add" or (op.operator == "Mul" and min(map(least, operands)) >= 0):
        return _ARITHMETIC[op.operator](*operands)
    if op.operator == "Where" and symbols_of(*operands[1:]):
        return larger(*operands[1:])
    raise NotInferableError
