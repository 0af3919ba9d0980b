"""Estimates the range of each float tensor from the operators that produce it, without running the graph."""

import math
from enum import IntEnum, auto

import onnx

from enginefleet.engine.onnx.graph.nodes import subgraphs
from enginefleet.engine.onnx.graph.operator_families import DATA_MOVEMENT, NORMS, PRODUCTS, RECURRENT, family
from enginefleet.engine.onnx.graph.weights import peak
from enginefleet.engine.onnx.inputs.name_hints import COUNTS, SOUNDS, guess_input_kind
from enginefleet.engine.onnx.shapes.info import GraphInfo, OpView
from enginefleet.engine.onnx.shapes.symbolic import symbols_of

FLOAT = onnx.TensorProto.FLOAT
LARGEST_FP16, SMALLEST_FP16 = 65504, 2**-14
_LARGEST_EXACT_FP16_INTEGER = 2048
_LARGE_GAIN = 64
_MAX_PIXEL, _MAX_AUDIO_SAMPLE = 255, 32768
_FEW_VALUES = 4  # a length, a rate, an image's size or a box

_BOUNDING = family("Atan Cos Erf Hardmax HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh") | RECURRENT
_NORMALIZING = NORMS | family("BatchNormalization Log LogSoftmax ReduceLogSum ReduceLogSumExp")
_GROWING = family("Cosh CumProd CumSum Exp Pow ReduceL1 ReduceProd ReduceSum ReduceSumSquare Sinh Tan")
_LIMITING = family("Clip Max Min")


class ValueRange(IntEnum):
    """A class of magnitudes. When an operator combines two, its result gets the one that is listed later."""

    CONSTANT = auto()
    BOUNDED = auto()
    """The values are at most about 1, as after a sigmoid."""
    NORMALIZED = auto()
    """The values are moderate, as after a normalization."""
    UNBOUNDED = auto()
    """Nothing has normalized the values yet, so they scale with the inputs. They fit FP16, but squares may not."""
    RAW = auto()
    """The values are as the client sent them, before any weights."""
    AMPLIFIED = auto()
    """The values may be out of FP16's range until the next product with weights."""
    EXTREME = auto()
    """The values may be too large or too small for FP16."""
    ROOT = auto()
    """The root of an extreme value, as inside a normalization. Dividing by it gives normalized values."""
    INVERSE = auto()
    """The reciprocal of an extreme value. Multiplying by it gives normalized values."""
    INDEX = auto()
    """The values come only from shapes, lengths and indices. FP16 cannot count exactly beyond 2,048."""


class RangeEstimates:
    """The estimated ValueRange of each tensor in a graph, by name."""

    def __init__(self, model: onnx.ModelProto, info: GraphInfo) -> None:
        self._info = info
        self.origins = {name: name for name, tensor in info.constants.items() if tensor.data_type == FLOAT}
        """For each tensor that only rearranges a float constant, the name of that constant."""
        self.peaks = {name: peak(info.constants[name]) for name in self.origins}
        self._ranges = dict.fromkeys(info.constants, ValueRange.CONSTANT)
        self._ranges |= {value.name: self._of_input(value.name) for value in model.graph.input}
        has_sound = any(guess_input_kind(value.name) in SOUNDS for value in model.graph.input)
        self._max_input = _MAX_AUDIO_SAMPLE if has_sound else _MAX_PIXEL
        self._softmax_weights: set[str] = set()  # tensors that come from a softmax, and so add up to 1
        self._walk(model.graph)

    def __getitem__(self, name: str) -> ValueRange:
        return self._ranges.get(name, ValueRange.RAW)

    def float_inputs(self, op: OpView) -> list[str]:
        """Returns the node's FP32 inputs whose values affect its result."""
        names = op.inputs[:1] if op.operator in ("CastLike", "Resize", "Upsample") else op.inputs
        return [name for name in names if self._info.element_type(name) == FLOAT]

    def size(self, name: str) -> int:
        """Returns the number of elements in the constant that a tensor comes from."""
        return math.prod(self._info.constants[self.origins[name]].dims)

    def unrepresentable(self, op: OpView) -> list[str]:
        """Returns the node's constants that are out of FP16's range. A bias that is too small does not count."""
        return [
            name
            for index, name in enumerate(op.inputs)
            if name in self.origins
            and (largest := self.peaks[self.origins[name]])
            and (largest > LARGEST_FP16 or (largest < SMALLEST_FP16 and self._is_factor(op, index)))
        ]

    def _is_factor(self, op: OpView, index: int) -> bool:
        if op.operator in PRODUCTS:
            return index < 2
        return op.operator not in ("Add", "Sub") or self.size(op.inputs[index]) == 1

    def _of_input(self, name: str) -> ValueRange:
        row = self._info.shapes[name][1:]
        is_few = len(row) < 2 and not symbols_of(*row) and math.prod(row) <= _FEW_VALUES
        return ValueRange.INDEX if is_few or guess_input_kind(name) in COUNTS else ValueRange.RAW

    def _walk(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            op, inner = OpView(node, self._info), subgraphs(node)
            # A loop-carried value may grow with every iteration.
            entering = max([ValueRange.RAW, *(min(self[name], ValueRange.EXTREME) for name in self.float_inputs(op))])
            for body in inner:
                self._ranges.update((value.name, entering) for value in body.input)
                self._walk(body)
            leaving = [min(self[value.name], ValueRange.EXTREME) for body in inner for value in body.output]
            self._ranges.update(dict.fromkeys(node.output, max(leaving) if leaving else self._result(op)))
            if op.operator == "Softmax" or (op.operator not in PRODUCTS and self._softmax_weights & set(op.inputs)):
                self._softmax_weights.update(node.output)
            if _only_moves_values(op) and op.inputs[0] in self.origins and self[node.output[0]] is ValueRange.CONSTANT:
                self.origins.update(dict.fromkeys(node.output, self.origins[op.inputs[0]]))

    def _result(self, op: OpView) -> ValueRange:
        if not any(self._info.element_type(name) == FLOAT for name in op.node.output):
            is_constant = all(self[name] is ValueRange.CONSTANT for name in op.inputs if name)
            return ValueRange.CONSTANT if is_constant else ValueRange.NORMALIZED
        if (value_range := self._of_constants(op)) is not None:
            return value_range
        if not self.float_inputs(op) or op.operator == "Range":
            return self._of_non_floats(op)
        if op.operator in _BOUNDING or self._is_clipped(op):
            return ValueRange.BOUNDED
        if op.operator in _NORMALIZING or op.operator == "DequantizeLinear":
            return self._normalized_range(op)
        given = [self[name] for name in self.float_inputs(op) if self[name] is not ValueRange.CONSTANT]
        return self._of_product(op, given) if op.operator in PRODUCTS else self._of_arithmetic(op, given)

    def _of_constants(self, op: OpView) -> ValueRange | None:
        if _only_moves_values(op) and op.inputs[0] in self.origins:
            return ValueRange.CONSTANT if op.operator != "Gather" or self[op.inputs[1]] is ValueRange.CONSTANT else None
        values = self._info.values.get(op.node.output[0])
        if values is not None and not symbols_of(*values.flat):
            return (
                ValueRange.EXTREME
                if any(_LARGE_GAIN < abs(value) < math.inf for value in values.flat)
                else ValueRange.CONSTANT
            )
        if self.float_inputs(op) and all(self[name] is ValueRange.CONSTANT for name in op.inputs if name):
            return ValueRange.EXTREME if self._has_extreme_constant(op) else ValueRange.CONSTANT
        return None

    def _of_non_floats(self, op: OpView) -> ValueRange:
        """Returns the range of a float output that is not computed from float inputs."""
        if op.operator == "ConstantOfShape":
            fill = op.attribute("value")
            return (
                ValueRange.EXTREME
                if fill is not None and peak(fill) > _LARGEST_EXACT_FP16_INTEGER
                else ValueRange.BOUNDED
            )
        if op.operator not in ("Cast", "CastLike", "Range"):
            return ValueRange.RAW
        if self._info.upper_bounds.get(op.inputs[0]) == 1:
            return ValueRange.BOUNDED
        kind = self._info.element_type(op.inputs[0])
        if kind != onnx.TensorProto.INT64 and self[op.inputs[0]] is ValueRange.CONSTANT and op.operator != "Range":
            return ValueRange.CONSTANT  # weights that are stored in another type
        return (
            ValueRange.RAW
            if kind in (onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16)
            else ValueRange.INDEX
        )

    def _is_clipped(self, op: OpView) -> bool:
        if op.operator != "Clip" or self.unrepresentable(op):
            return False
        peaks = [self.peaks.get(name, math.inf) for name in [*op.inputs, "", ""][1:3]]
        return max(peaks if op.has(1) else [abs(op.attribute(side, math.inf)) for side in ("min", "max")]) <= 8

    def _of_product(self, op: OpView, given: list[ValueRange]) -> ValueRange:
        value_range, weights = (
            max(given, default=ValueRange.NORMALIZED),
            [name for name in op.inputs[:2] if name in self.origins],
        )
        shapes = [self._info.constants[self.origins[name]].dims for name in weights]
        if set(given) == {ValueRange.INDEX} and all(math.prod(dims) == max(dims, default=1) for dims in shapes):
            return ValueRange.INDEX  # positions times frequencies
        if self.unrepresentable(op) or self._is_square(op, given) or self._is_long_sum(op):
            return ValueRange.EXTREME
        if value_range > ValueRange.RAW:
            return ValueRange.UNBOUNDED if value_range is ValueRange.AMPLIFIED else ValueRange.AMPLIFIED
        for name, dims in zip(weights, shapes, strict=True):
            terms = math.prod(dims[1:]) if "Conv" in op.operator else max(dims, default=1)
            largest = self.peaks[self.origins[name]]
            if largest > _LARGE_GAIN or (
                value_range is ValueRange.RAW and largest * terms**0.5 * self._max_input > LARGEST_FP16
            ):
                return ValueRange.AMPLIFIED
        return ValueRange.UNBOUNDED if value_range >= ValueRange.UNBOUNDED else ValueRange.NORMALIZED

    def _of_arithmetic(self, op: OpView, given: list[ValueRange]) -> ValueRange:
        if set(given) == {ValueRange.INDEX}:
            return ValueRange.INDEX
        if (value_range := self._of_norm(op, given)) is not None:
            return value_range
        value_range = max(
            (ValueRange.EXTREME if each is ValueRange.INDEX else each for each in given), default=ValueRange.NORMALIZED
        )
        grows = op.operator in _GROWING and (op.operator != "Pow" or value_range is not ValueRange.BOUNDED)
        if grows or self._is_square(op, given) or self._has_extreme_constant(op):
            return ValueRange.EXTREME
        if self.unrepresentable(op):  # an epsilon or a bound, which must stay FP32 until it is used
            return max(value_range, ValueRange.RAW)
        if value_range is ValueRange.RAW and min(given) < ValueRange.RAW:
            return ValueRange.UNBOUNDED
        return value_range if op.operator in DATA_MOVEMENT and given else max(value_range, self._normalized_range(op))

    def _normalized_range(self, op: OpView) -> ValueRange:
        """Returns NORMALIZED, or UNBOUNDED if the node's constants hold outliers."""
        has_outliers = any(self.peaks.get(self.origins.get(name, ""), 0) > _LARGE_GAIN for name in op.inputs)
        return ValueRange.UNBOUNDED if has_outliers else ValueRange.NORMALIZED

    def _is_long_sum(self, op: OpView) -> bool:
        """Whether the node is a product that sums along a dynamic axis, as masked pooling does."""
        if op.operator not in ("Einsum", "MatMul") or self._softmax_weights & set(op.inputs):
            return False
        given, result = (self._info.shapes.get(name, ()) for name in (op.inputs[0], op.node.output[0]))
        summed = given[-1:] if op.operator == "MatMul" else [size for size in given if size not in result]
        return len(op.inputs) == 1 or bool(symbols_of(*summed))

    def _of_norm(self, op: OpView, given: list[ValueRange]) -> ValueRange | None:
        """Returns the range if the node is one step of a normalization that is written as basic operators."""
        first, last = self[op.inputs[0]], self[op.inputs[-1]]
        exponent = self._info.value(op.inputs[-1]) if op.operator == "Pow" else None
        power = {"Sqrt": 0.5, "Reciprocal": -1}.get(op.operator, 1 if exponent is None else max(exponent.flat))
        if op.operator == "ReduceL2" or (not symbols_of(power) and 0 < power < 1 and first >= ValueRange.AMPLIFIED):
            return ValueRange.INVERSE if first is ValueRange.INVERSE else ValueRange.ROOT
        if (not symbols_of(power) and power < 0) or (op.operator == "Div" and first is ValueRange.CONSTANT):
            return ValueRange.INVERSE
        if op.operator == "Mul" and len(given) == 2 and given.count(ValueRange.INVERSE) == 1:
            return ValueRange.NORMALIZED
        if op.operator == "Div" and (
            last is ValueRange.ROOT or (last is ValueRange.EXTREME and first < ValueRange.AMPLIFIED)
        ):
            return ValueRange.NORMALIZED
        return None

    def _is_square(self, op: OpView, given: list[ValueRange]) -> bool:
        if op.operator not in ("Attention", "Einsum", "Gemm", "MatMul", "Mul") or len(given) < 2:
            return False
        return min(given[:2]) >= (ValueRange.NORMALIZED if op.inputs[0] == op.inputs[1] else ValueRange.UNBOUNDED)

    def _has_extreme_constant(self, op: OpView) -> bool:
        if op.operator in _LIMITING:
            return False
        peaks = [self.peaks[self.origins[name]] for name in self.float_inputs(op) if name in self.origins]
        if op.operator == "Div":
            peaks = [1 / largest for largest in peaks if largest]
        if op.operator in ("Mul", "Div"):
            return bool(self.unrepresentable(op)) or max(peaks, default=0) > _LARGE_GAIN
        return max(peaks, default=0) > _LARGEST_EXACT_FP16_INTEGER


def _only_moves_values(op: OpView) -> bool:
    return op.operator in DATA_MOVEMENT or (op.operator == "Cast" and op.attribute("to") == FLOAT)
