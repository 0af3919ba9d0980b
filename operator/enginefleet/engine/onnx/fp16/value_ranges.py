"""How far each float tensor's values may reach, judged from where they come from."""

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
_LARGEST_WHOLE_FP16 = 2048
_LARGE_GAIN = 64
_LOUDEST_PIXEL, _LOUDEST_SOUND = 255, 32768
_FEW_VALUES = 4  # a length, a rate, an image's size or a box

_BOUNDING = family("Atan Cos Erf Hardmax HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh") | RECURRENT
_TAMING = NORMS | family("BatchNormalization Log LogSoftmax ReduceLogSum ReduceLogSumExp")
_GROWING = family("Cosh CumProd CumSum Exp Pow ReduceL1 ReduceProd ReduceSum ReduceSumSquare Sinh Tan")
_LIMITING = family("Clip Max Min")


class ValueRange(IntEnum):
    """Where two meet, the result has the later one's."""

    CONSTANT = auto()
    BOUNDED = auto()
    """About 1 at most, as after a sigmoid."""
    NORMALIZED = auto()
    UNBOUNDED = auto()
    """At the scale of the inputs, since nothing has normalized it yet. It fits FP16, but its square may not."""
    RAW = auto()
    """As the client sent it, before any weights."""
    AMPLIFIED = auto()
    """Wide until the next weights."""
    EXTREME = auto()
    """It may be too large or too small for FP16."""
    ROOT = auto()
    """The root of something wide, as in a norm. Dividing by it gives usual values."""
    INVERSE = auto()
    """One over something wide. Multiplying by it gives usual values."""
    INDEX = auto()
    """From shapes, lengths and indices alone, which FP16 cannot even count beyond 2,048."""


class RangeEstimates:
    def __init__(self, model: onnx.ModelProto, info: GraphInfo) -> None:
        self._info = info
        self.origins = {name: name for name, tensor in info.constants.items() if tensor.data_type == FLOAT}
        """The float constant whose values a tensor holds, however they were moved."""
        self.peaks = {name: peak(info.constants[name]) for name in self.origins}
        self._of = dict.fromkeys(info.constants, ValueRange.CONSTANT)
        self._of |= {value.name: self._of_input(value.name) for value in model.graph.input}
        has_sound = any(guess_input_kind(value.name) in SOUNDS for value in model.graph.input)
        self._loudest = _LOUDEST_SOUND if has_sound else _LOUDEST_PIXEL
        self._shares: set[str] = set()  # what comes from a softmax, and so adds up to 1
        self._walk(model.graph)

    def __getitem__(self, name: str) -> ValueRange:
        return self._of.get(name, ValueRange.RAW)

    def floats(self, op: OpView) -> list[str]:
        """The inputs whose values take part in the result."""
        names = op.inputs[:1] if op.operator in ("CastLike", "Resize", "Upsample") else op.inputs
        return [name for name in names if self._info.element_type(name) == FLOAT]

    def size(self, name: str) -> int:
        return math.prod(self._info.constants[self.origins[name]].dims)

    def unfit(self, op: OpView) -> list[str]:
        """The node's constants that FP16 cannot hold. A bias too small for it is no loss."""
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
            # What a loop carries may add up, round after round.
            entering = max([ValueRange.RAW, *(min(self[name], ValueRange.EXTREME) for name in self.floats(op))])
            for body in inner:
                self._of.update((value.name, entering) for value in body.input)
                self._walk(body)
            leaving = [min(self[value.name], ValueRange.EXTREME) for body in inner for value in body.output]
            self._of.update(dict.fromkeys(node.output, max(leaving) if leaving else self._result(op)))
            if op.operator == "Softmax" or (op.operator not in PRODUCTS and self._shares & set(op.inputs)):
                self._shares.update(node.output)
            if _hands_on(op) and op.inputs[0] in self.origins and self[node.output[0]] is ValueRange.CONSTANT:
                self.origins.update(dict.fromkeys(node.output, self.origins[op.inputs[0]]))

    def _result(self, op: OpView) -> ValueRange:
        if not any(self._info.element_type(name) == FLOAT for name in op.node.output):
            is_constant = all(self[name] is ValueRange.CONSTANT for name in op.inputs if name)
            return ValueRange.CONSTANT if is_constant else ValueRange.NORMALIZED
        if (reach := self._of_constants(op)) is not None:
            return reach
        if not self.floats(op) or op.operator == "Range":
            return self._from_nothing(op)
        if op.operator in _BOUNDING or self._is_clipped(op):
            return ValueRange.BOUNDED
        if op.operator in _TAMING or op.operator == "DequantizeLinear":
            return self._calm(op)
        given = [self[name] for name in self.floats(op) if self[name] is not ValueRange.CONSTANT]
        return self._of_product(op, given) if op.operator in PRODUCTS else self._of_arithmetic(op, given)

    def _of_constants(self, op: OpView) -> ValueRange | None:
        if _hands_on(op) and op.inputs[0] in self.origins:
            return ValueRange.CONSTANT if op.operator != "Gather" or self[op.inputs[1]] is ValueRange.CONSTANT else None
        values = self._info.values.get(op.node.output[0])
        if values is not None and not symbols_of(*values.flat):
            return (
                ValueRange.EXTREME
                if any(_LARGE_GAIN < abs(value) < math.inf for value in values.flat)
                else ValueRange.CONSTANT
            )
        if self.floats(op) and all(self[name] is ValueRange.CONSTANT for name in op.inputs if name):
            return ValueRange.EXTREME if self._has_extreme_constant(op) else ValueRange.CONSTANT
        return None

    def _from_nothing(self, op: OpView) -> ValueRange:
        """Of a float that is not made from floats."""
        if op.operator == "ConstantOfShape":
            fill = op.attribute("value")
            return ValueRange.EXTREME if fill is not None and peak(fill) > _LARGEST_WHOLE_FP16 else ValueRange.BOUNDED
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
        if op.operator != "Clip" or self.unfit(op):
            return False
        peaks = [self.peaks.get(name, math.inf) for name in [*op.inputs, "", ""][1:3]]
        return max(peaks if op.has(1) else [abs(op.attribute(side, math.inf)) for side in ("min", "max")]) <= 8

    def _of_product(self, op: OpView, given: list[ValueRange]) -> ValueRange:
        reach, weights = (
            max(given, default=ValueRange.NORMALIZED),
            [name for name in op.inputs[:2] if name in self.origins],
        )
        shapes = [self._info.constants[self.origins[name]].dims for name in weights]
        if set(given) == {ValueRange.INDEX} and all(math.prod(dims) == max(dims, default=1) for dims in shapes):
            return ValueRange.INDEX  # positions times frequencies
        if self.unfit(op) or self._is_square(op, given) or self._is_long_sum(op):
            return ValueRange.EXTREME
        if reach > ValueRange.RAW:
            return ValueRange.UNBOUNDED if reach is ValueRange.AMPLIFIED else ValueRange.AMPLIFIED
        for name, dims in zip(weights, shapes, strict=True):
            terms = math.prod(dims[1:]) if "Conv" in op.operator else max(dims, default=1)
            largest = self.peaks[self.origins[name]]
            if largest > _LARGE_GAIN or (
                reach is ValueRange.RAW and largest * terms**0.5 * self._loudest > LARGEST_FP16
            ):
                return ValueRange.AMPLIFIED
        return ValueRange.UNBOUNDED if reach >= ValueRange.UNBOUNDED else ValueRange.NORMALIZED

    def _of_arithmetic(self, op: OpView, given: list[ValueRange]) -> ValueRange:
        if set(given) == {ValueRange.INDEX}:
            return ValueRange.INDEX
        if (reach := self._of_norm(op, given)) is not None:
            return reach
        reach = max(
            (ValueRange.EXTREME if each is ValueRange.INDEX else each for each in given), default=ValueRange.NORMALIZED
        )
        grows = op.operator in _GROWING and (op.operator != "Pow" or reach is not ValueRange.BOUNDED)
        if grows or self._is_square(op, given) or self._has_extreme_constant(op):
            return ValueRange.EXTREME
        if self.unfit(op):  # an epsilon or a bound, which must last until it is used
            return max(reach, ValueRange.RAW)
        if reach is ValueRange.RAW and min(given) < ValueRange.RAW:
            return ValueRange.UNBOUNDED
        return reach if op.operator in DATA_MOVEMENT and given else max(reach, self._calm(op))

    def _calm(self, op: OpView) -> ValueRange:
        """Unless its constants hold outliers."""
        has_outliers = any(self.peaks.get(self.origins.get(name, ""), 0) > _LARGE_GAIN for name in op.inputs)
        return ValueRange.UNBOUNDED if has_outliers else ValueRange.NORMALIZED

    def _is_long_sum(self, op: OpView) -> bool:
        """A product that adds up along a dynamic axis, as masked pooling does."""
        if op.operator not in ("Einsum", "MatMul") or self._shares & set(op.inputs):
            return False
        given, result = (self._info.shapes.get(name, ()) for name in (op.inputs[0], op.node.output[0]))
        summed = given[-1:] if op.operator == "MatMul" else [size for size in given if size not in result]
        return len(op.inputs) == 1 or bool(symbols_of(*summed))

    def _of_norm(self, op: OpView, given: list[ValueRange]) -> ValueRange | None:
        """The steps of a norm that is spelled out."""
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
        peaks = [self.peaks[self.origins[name]] for name in self.floats(op) if name in self.origins]
        if op.operator == "Div":
            peaks = [1 / largest for largest in peaks if largest]
        if op.operator in ("Mul", "Div"):
            return bool(self.unfit(op)) or max(peaks, default=0) > _LARGE_GAIN
        return max(peaks, default=0) > _LARGEST_WHOLE_FP16


def _hands_on(op: OpView) -> bool:
    return op.operator in DATA_MOVEMENT or (op.operator == "Cast" and op.attribute("to") == FLOAT)
