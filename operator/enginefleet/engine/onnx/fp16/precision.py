"""Chooses the nodes that compute in FP16, and the constants that are stored in FP16."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

import onnx

from enginefleet.engine.onnx.fp16.operands import half_operands, may_be_computed
from enginefleet.engine.onnx.fp16.value_ranges import FLOAT, LARGEST_FP16, SMALLEST_FP16, RangeEstimates, ValueRange
from enginefleet.engine.onnx.graph.nodes import all_graphs, in_execution_order, key_of
from enginefleet.engine.onnx.graph.operator_families import (
    DATA_MOVEMENT,
    NORMS,
    PRODUCTS,
    REDUCTIONS,
    SOFTMAXES,
    family,
)
from enginefleet.engine.onnx.shapes.info import GraphInfo, OpView

SHAPE_READERS = family("Shape Size")
_WANTED_FP16_SHARE = 0.9
_SMALLEST_WEIGHT = 8  # elements; a smaller constant is a parameter, not a weight

# These sum or divide internally, or their results are used like indices.
_ALWAYS_FP32 = NORMS | SOFTMAXES | (REDUCTIONS - family("ReduceMax ReduceMin"))
_ALWAYS_FP32 |= family("""
    Cast CastLike Ceil DequantizeLinear Floor GlobalAveragePool GlobalLpPool GridSample Log LpPool Mod NonMaxSuppression
    Pow QuantizeLinear Range Reciprocal RoiAlign Round Softplus Sqrt STFT TopK""")
_SQUARING, _MAGNITUDE_PRESERVING = family("Pow ReduceL2 ReduceSumSquare"), DATA_MOVEMENT | family("Cast Concat Neg")


@dataclass(frozen=True)
class MixedPrecision:
    """The parts of a graph that are converted to FP16."""

    half_inputs: dict[str, list[int]]
    """For the key of each node that computes in FP16, the indices of its FP16 inputs."""
    half_constants: frozenset[str]
    fp32_nodes: list[str]
    """The names of the float nodes that stay in FP32."""


def choose_precision(
    model: onnx.ModelProto, info: GraphInfo, kept: Set[str], near_overflow: Set[str]
) -> MixedPrecision:
    """Chooses FP16 for each node where it is both safe and useful.

    The nodes whose keys are in `kept` stay in FP32 with their weights, as do those that touch a tensor in
    `near_overflow`.
    """
    ranges = RangeEstimates(model, info)
    ops = [OpView(node, info) for node in in_execution_order(model.graph)]
    ops = [op for op in ops if op.operator not in SHAPE_READERS and _touches_floats(op)]
    dequantized = {op.node.output[0] for op in ops if op.operator == "DequantizeLinear"}
    outputs = {value.name for graph in all_graphs(model.graph) for value in graph.output}
    transforms = _fourier_transforms(ops, ranges)

    half_inputs: dict[str, list[int]] = {}
    read_in_half: set[str] = set()
    for op in reversed(ops):
        has_weights = op.operator in PRODUCTS or (op.operator == "Gather" and op.inputs[0] in ranges.origins)
        # FP16 saves nothing if the result is cast back at once, and may lose a value such as a tiny probability.
        is_worthwhile = has_weights or not read_in_half.isdisjoint(op.node.output)
        is_quantized = not dequantized.isdisjoint(op.inputs[1:2] if op.operator in PRODUCTS else op.inputs)
        is_allowed = not (key_of(op.node) in kept or key_of(op.node) in transforms or is_quantized)
        is_allowed = is_allowed and near_overflow.isdisjoint([*ranges.float_inputs(op), *op.node.output])
        if is_worthwhile and is_allowed and _is_safe(op, ranges) and (indices := half_operands(op)):
            half_inputs[key_of(op.node)] = indices
            read_in_half.update(op.inputs[index] for index in indices)

    fp32_nodes = [op.node.name or key_of(op.node) for op in ops if key_of(op.node) not in half_inputs]
    return MixedPrecision(half_inputs, _half_constants(ops, half_inputs, kept, ranges, outputs), fp32_nodes)


def _touches_floats(op: OpView) -> bool:
    kinds = {op.info.element_type(name) for name in (*op.inputs, *op.node.output) if name}
    return FLOAT in kinds or onnx.TensorProto.UNDEFINED in kinds


def _fourier_transforms(ops: list[OpView], ranges: RangeEstimates) -> set[str]:
    """Returns the keys of the matrix products of a raw input whose results are squared next.

    Such a product is usually a Fourier transform, which can add up a whole window in phase.
    """
    squared: set[str] = set()
    for op in reversed(ops):
        squares = op.operator in _SQUARING or (op.operator == "Mul" and len(set(op.inputs)) == 1)
        if squares or (op.operator in _MAGNITUDE_PRESERVING and not squared.isdisjoint(op.node.output)):
            squared.update(op.inputs)
    products = (op for op in ops if op.operator in PRODUCTS and key_of(op.node) in squared)
    return {
        key_of(op.node) for op in products if any(ranges[name] is ValueRange.RAW for name in ranges.float_inputs(op))
    }


def _is_safe(op: OpView, ranges: RangeEstimates) -> bool:
    given = [ranges[name] for name in ranges.float_inputs(op)]
    result = ranges[key_of(op.node)]
    if (
        op.operator in _ALWAYS_FP32
        or ranges.unrepresentable(op)
        or result is ValueRange.CONSTANT
        or result >= ValueRange.RAW
    ):
        return False
    if op.operator == "Div" and ranges[op.inputs[1]] is not ValueRange.CONSTANT:
        return False
    return max(given, default=ValueRange.EXTREME) <= (
        ValueRange.RAW if op.operator in PRODUCTS else ValueRange.UNBOUNDED
    )


def _half_constants(
    ops: list[OpView], half_inputs: dict[str, list[int]], kept: Set[str], ranges: RangeEstimates, outputs: set[str]
) -> frozenset[str]:
    """Returns the constants to store in FP16.

    Those that only FP16 nodes read come first. Then, largest first and up to the wanted share of all weights, come
    those whose readers need FP32 for its range and not for its precision.
    """
    readers: dict[str, list[bool]] = defaultdict(list)
    fp32_only = set(outputs)
    for op in ops:
        key = key_of(op.node)
        is_precise = (
            key in kept or ranges[key] is ValueRange.INDEX or op.operator in ("QuantizeLinear", "DequantizeLinear")
        )
        for index, name in enumerate(op.inputs):
            if origin := ranges.origins.get(name):
                if key not in ranges.origins:
                    readers[origin].append(index in half_inputs.get(key, ()))
                needs_fp32 = index not in half_inputs.get(key, ()) and not may_be_computed(op.operator, index)
                if is_precise or name not in ranges.float_inputs(op) or needs_fp32:
                    fp32_only.add(origin)
    fp32_only |= {ranges.origins[name] for name in outputs & ranges.origins.keys()}
    sizes = {name: ranges.size(name) for name in readers}
    halved = {name for name in sizes.keys() - fp32_only if all(readers[name])}
    missing = _WANTED_FP16_SHARE * sum(sizes.values()) - sum(sizes[name] for name in halved)
    for name in sorted(sizes.keys() - fp32_only - halved, key=lambda name: (-sizes[name], name)):
        if missing > 0 and sizes[name] >= _SMALLEST_WEIGHT and SMALLEST_FP16 <= ranges.peaks[name] <= LARGEST_FP16:
            halved.add(name)
            missing -= sizes[name]
    return frozenset(halved)
