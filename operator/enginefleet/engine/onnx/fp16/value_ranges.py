"""How far each float tensor's values may reach, judged from where they come from."""

import math
from enum import IntEnum, auto

import onnx

from enginefleet.engine.onnx.graph.normalize import subgraphs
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
    USUAL = auto()
    LOUD = auto()
    """At the scale of the inputs, since nothing has normalized it yet. It fits FP16, but its square may not."""
    RAW = auto()
    """As the client sent it, before any weights."""
    FADING = auto()
    """Wide until the next weights."""
    WIDE = auto()
    """It may be too large or too small for FP16."""
    ROOT = auto()
    """The root of something wide, as in a norm. Dividing by it gives usual values."""
    INVERSE = auto()
    """One over something wide. Multiplying by it gives usual values."""
    EXACT = auto()
    """From shapes, lengths and indices alone, which FP16 cannot even count beyond 2,048."""


class RangeEstimates:
    def __init__(self, model: onnx.ModelProto, facts: GraphInfo) -> None:
        self._facts = facts
        self.origins = {name: name for name, tensor in facts.constants.items() if tensor.data_type == FLOAT}
        """The float constant whose values a tensor holds, however they were moved."""
        self.peaks = {name: peak(facts.constants[name]) for name in self.origins}
        self._of = dict.fromkeys(facts.constants, ValueRange.CONSTANT)
        self._of |= {value.name: self._of_input(value.name) for value in model.graph.input}
        has_sound = any(guess_input_kind(value.name) in SOUNDS for value in model.graph.input)
        self._loudest = _LOUDEST_SOUND if has_sound else _LOUDEST_PIXEL
        self._shares: set[str] = set()  # what comes from a softmax, and so adds up to 1
        self._walk(model.graph)

    def __getitem__(self, name: str) -> ValueRange:
        return self._of.get(name, ValueRange.RAW)

    def floats(self, step: OpView) -> list[str]:
        """The inputs whose values take part in the result."""
        names = step.inputs[:1] if step.operator in ("CastLike", "Resize", "Upsample") else step.inputs
        return [name for name in names if self._facts.element_type(name) == FLOAT]

    def size(self, name: str) -> int:
        return math.prod(self._facts.constants[self.origins[name]].dims)

    def unfit(self, step: OpView) -> list[str]:
        """The node's constants that FP16 cannot hold. A bias too small for it is no loss."""
        return [
            name
            for index, name in enumerate(step.inputs)
            if name in self.origins
            and (largest := self.peaks[self.origins[name]])
            and (largest > LARGEST_FP16 or (largest < SMALLEST_FP16 and self._is_factor(step, index)))
        ]

    def _is_factor(self, step: OpView, index: int) -> bool:
        if step.operator in PRODUCTS:
            return index < 2
        return step.operator not in ("Add", "Sub") or self.size(step.inputs[index]) == 1

    def _of_input(self, name: str) -> ValueRange:
        row = self._facts.shapes[name][1:]
        is_few = len(row) < 2 and not symbols_of(*row) and math.prod(row) <= _FEW_VALUES
        return ValueRange.EXACT if is_few or guess_input_kind(name) in COUNTS else ValueRange.RAW

    def _walk(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            step, inner = OpView(node, self._facts), subgraphs(node)
            # What a loop carries may add up, round after round.
            entering = max([ValueRange.RAW, *(min(self[name], ValueRange.WIDE) for name in self.floats(step))])
            for body in inner:
                self._of.update((value.name, entering) for value in body.input)
                self._walk(body)
            leaving = [min(self[value.name], ValueRange.WIDE) for body in inner for value in body.output]
            self._of.update(dict.fromkeys(node.output, max(leaving) if leaving else self._result(step)))
            if step.operator == "Softmax" or (step.operator not in PRODUCTS and self._shares & set(step.inputs)):
                self._shares.update(node.output)
            if _hands_on(step) and step.inputs[0] in self.origins and self[node.output[0]] is ValueRange.CONSTANT:
                self.origins.update(dict.fromkeys(node.output, self.origins[step.inputs[0]]))

    def _result(self, step: OpView) -> ValueRange:
        if not any(self._facts.element_type(name) == FLOAT for name in step.node.output):
            is_constant = all(self[name] is ValueRange.CONSTANT for name in step.inputs if name)
            return ValueRange.CONSTANT if is_constant else ValueRange.USUAL
        if (reach := self._of_constants(step)) is not None:
            return reach
        if not self.floats(step) or step.operator == "Range":
            return self._from_nothing(step)
        if step.operator in _BOUNDING or self._is_clipped(step):
            return ValueRange.BOUNDED
        if step.operator in _TAMING or step.operator == "DequantizeLinear":
            return self._calm(step)
        given = [self[name] for name in self.floats(step) if self[name] is not ValueRange.CONSTANT]
        return self._of_product(step, given) if step.operator in PRODUCTS else self._of_arithmetic(step, given)

    def _of_constants(self, step: OpView) -> ValueRange | None:
        if _hands_on(step) and step.inputs[0] in self.origins:
            return (
                ValueRange.CONSTANT
                if step.operator != "Gather" or self[step.inputs[1]] is ValueRange.CONSTANT
                else None
            )
        values = self._facts.values.get(step.node.output[0])
        if values is not None and not symbols_of(*values.flat):
            return (
                ValueRange.WIDE
                if any(_LARGE_GAIN < abs(value) < math.inf for value in values.flat)
                else ValueRange.CONSTANT
            )
        if self.floats(step) and all(self[name] is ValueRange.CONSTANT for name in step.inputs if name):
            return ValueRange.WIDE if self._has_extreme_constant(step) else ValueRange.CONSTANT
        return None

    def _from_nothing(self, step: OpView) -> ValueRange:
        """Of a float that is not made from floats."""
        if step.operator == "ConstantOfShape":
            fill = step.attribute("value")
            return ValueRange.WIDE if fill is not None and peak(fill) > _LARGEST_WHOLE_FP16 else ValueRange.BOUNDED
        if step.operator not in ("Cast", "CastLike", "Range"):
            return ValueRange.RAW
        if self._facts.tops.get(step.inputs[0]) == 1:
            return ValueRange.BOUNDED
        kind = self._facts.element_type(step.inputs[0])
        if kind != onnx.TensorProto.INT64 and self[step.inputs[0]] is ValueRange.CONSTANT and step.operator != "Range":
            return ValueRange.CONSTANT  # weights that are stored in another type
        return (
            ValueRange.RAW
            if kind in (onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16)
            else ValueRange.EXACT
        )

    def _is_clipped(self, step: OpView) -> bool:
        if step.operator != "Clip" or self.unfit(step):
            return False
        peaks = [self.peaks.get(name, math.inf) for name in [*step.inputs, "", ""][1:3]]
        return max(peaks if step.has(1) else [abs(step.attribute(side, math.inf)) for side in ("min", "max")]) <= 8

    def _of_product(self, step: OpView, given: list[ValueRange]) -> ValueRange:
        reach, weights = (
            max(given, default=ValueRange.USUAL),
            [name for name in step.inputs[:2] if name in self.origins],
        )
        shapes = [self._facts.constants[self.origins[name]].dims for name in weights]
        if set(given) == {ValueRange.EXACT} and all(math.prod(dims) == max(dims, default=1) for dims in shapes):
            return ValueRange.EXACT  # positions times frequencies
        if self.unfit(step) or self._is_square(step, given) or self._is_long_sum(step):
            return ValueRange.WIDE
        if reach > ValueRange.RAW:
            return ValueRange.LOUD if reach is ValueRange.FADING else ValueRange.FADING
        for name, dims in zip(weights, shapes, strict=True):
            terms = math.prod(dims[1:]) if "Conv" in step.operator else max(dims, default=1)
            largest = self.peaks[self.origins[name]]
            if largest > _LARGE_GAIN or (
                reach is ValueRange.RAW and largest * terms**0.5 * self._loudest > LARGEST_FP16
            ):
                return ValueRange.FADING
        return ValueRange.LOUD if reach >= ValueRange.LOUD else ValueRange.USUAL

    def _of_arithmetic(self, step: OpView, given: list[ValueRange]) -> ValueRange:
        if set(given) == {ValueRange.EXACT}:
            return ValueRange.EXACT
        if (reach := self._of_norm(step, given)) is not None:
            return reach
        reach = max((ValueRange.WIDE if each is ValueRange.EXACT else each for each in given), default=ValueRange.USUAL)
        grows = step.operator in _GROWING and (step.operator != "Pow" or reach is not ValueRange.BOUNDED)
        if grows or self._is_square(step, given) or self._has_extreme_constant(step):
            return ValueRange.WIDE
        if self.unfit(step):  # an epsilon or a bound, which must last until it is used
            return max(reach, ValueRange.RAW)
        if reach is ValueRange.RAW and min(given) < ValueRange.RAW:
            return ValueRange.LOUD
        return reach if step.operator in DATA_MOVEMENT and given else max(reach, self._calm(step))

    def _calm(self, step: OpView) -> ValueRange:
        """Unless its constants hold outliers."""
        has_outliers = any(self.peaks.get(self.origins.get(name, ""), 0) > _LARGE_GAIN for name in step.inputs)
        return ValueRange.LOUD if has_outliers else ValueRange.USUAL

    def _is_long_sum(self, step: OpView) -> bool:
        """A product that adds up along a dynamic axis, as masked pooling does."""
        if step.operator not in ("Einsum", "MatMul") or self._shares & set(step.inputs):
            return False
        given, result = (self._facts.shapes.get(name, ()) for name in (step.inputs[0], step.node.output[0]))
        summed = given[-1:] if step.operator == "MatMul" else [size for size in given if size not in result]
        return len(step.inputs) == 1 or bool(symbols_of(*summed))

    def _of_norm(self, step: OpView, given: list[ValueRange]) -> ValueRange | None:
        """The steps of a norm that is spelled out."""
        first, last = self[step.inputs[0]], self[step.inputs[-1]]
        exponent = self._facts.value(step.inputs[-1]) if step.operator == "Pow" else None
        power = {"Sqrt": 0.5, "Reciprocal": -1}.get(step.operator, 1 if exponent is None else max(exponent.flat))
        if step.operator == "ReduceL2" or (not symbols_of(power) and 0 < power < 1 and first >= ValueRange.FADING):
            return ValueRange.INVERSE if first is ValueRange.INVERSE else ValueRange.ROOT
        if (not symbols_of(power) and power < 0) or (step.operator == "Div" and first is ValueRange.CONSTANT):
            return ValueRange.INVERSE
        if step.operator == "Mul" and len(given) == 2 and given.count(ValueRange.INVERSE) == 1:
            return ValueRange.USUAL
        if step.operator == "Div" and (
            last is ValueRange.ROOT or (last is ValueRange.WIDE and first < ValueRange.FADING)
        ):
            return ValueRange.USUAL
        return None

    def _is_square(self, step: OpView, given: list[ValueRange]) -> bool:
        if step.operator not in ("Attention", "Einsum", "Gemm", "MatMul", "Mul") or len(given) < 2:
            return False
        return min(given[:2]) >= (ValueRange.USUAL if step.inputs[0] == step.inputs[1] else ValueRange.LOUD)

    def _has_extreme_constant(self, step: OpView) -> bool:
        if step.operator in _LIMITING:
            return False
        peaks = [self.peaks[self.origins[name]] for name in self.floats(step) if name in self.origins]
        if step.operator == "Div":
            peaks = [1 / largest for largest in peaks if largest]
        if step.operator in ("Mul", "Div"):
            return bool(self.unfit(step)) or max(peaks, default=0) > _LARGE_GAIN
        return max(peaks, default=0) > _LARGEST_WHOLE_FP16


def _hands_on(step: OpView) -> bool:
    return step.operator in DATA_MOVEMENT or (step.operator == "Cast" and step.attribute("to") == FLOAT)
