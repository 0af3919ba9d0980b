"""Choose the nodes that may compute in FP16, and the constants that may be stored so."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass

import onnx

from enginefleet.engine.onnx.fp16.operands import half_operands, may_be_computed
from enginefleet.engine.onnx.fp16.value_ranges import FLOAT, LARGEST_FP16, SMALLEST_FP16, RangeEstimates, ValueRange
from enginefleet.engine.onnx.graph.nodes import all_graphs
from enginefleet.engine.onnx.graph.normalize import in_execution_order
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
_BULK = 0.9
_SMALLEST_WEIGHT = 8  # values; a smaller constant is a setting

# They add up or divide inside, or their results are as good as indices.
_DELICATE = NORMS | SOFTMAXES | (REDUCTIONS - family("ReduceMax ReduceMin"))
_DELICATE |= family("""
    Cast CastLike Ceil DequantizeLinear Floor GlobalAveragePool GlobalLpPool GridSample Log LpPool Mod NonMaxSuppression
    Pow QuantizeLinear Range Reciprocal RoiAlign Round Softplus Sqrt STFT TopK""")
_SQUARING, _PASSING = family("Pow ReduceL2 ReduceSumSquare"), DATA_MOVEMENT | family("Cast Concat Neg")


@dataclass(frozen=True)
class MixedPrecision:
    half_inputs: dict[str, list[int]]
    """For each node that computes in FP16, known by its first output: the inputs that it takes in FP16."""
    half_constants: frozenset[str]
    fp32_nodes: list[str]


def key_of(node: onnx.NodeProto) -> str:
    return next(filter(None, node.output), "")


def choose_precision(model: onnx.ModelProto, facts: GraphInfo, kept: Set[str], loud: Set[str]) -> MixedPrecision:
    """`kept` has the keys of the nodes that stay in FP32 with their weights. `loud` tensors are too large for FP16."""
    reaches = RangeEstimates(model, facts)
    steps = [OpView(node, facts) for node in in_execution_order(model.graph)]
    steps = [step for step in steps if step.operator not in SHAPE_READERS and _touches_floats(step)]
    dequantized = {step.node.output[0] for step in steps if step.operator == "DequantizeLinear"}
    outputs = {value.name for graph in all_graphs(model.graph) for value in graph.output}
    spectra = _spectra(steps, reaches)

    half_inputs: dict[str, list[int]] = {}
    read_in_half: set[str] = set()
    for step in reversed(steps):
        is_weighty = step.operator in PRODUCTS or (step.operator == "Gather" and step.inputs[0] in reaches.origins)
        # FP16 would save nothing where the result is cast back at once, and may lose it: a tiny probability, say.
        is_worthwhile = is_weighty or not read_in_half.isdisjoint(step.node.output)
        is_quantized = not dequantized.isdisjoint(step.inputs[1:2] if step.operator in PRODUCTS else step.inputs)
        is_free = not (key_of(step.node) in kept or key_of(step.node) in spectra or is_quantized)
        is_free = is_free and loud.isdisjoint([*reaches.floats(step), *step.node.output])
        if is_worthwhile and is_free and _is_safe(step, reaches) and (indices := half_operands(step)):
            half_inputs[key_of(step.node)] = indices
            read_in_half.update(step.inputs[index] for index in indices)

    fp32_nodes = [step.node.name or key_of(step.node) for step in steps if key_of(step.node) not in half_inputs]
    return MixedPrecision(half_inputs, _half_constants(steps, half_inputs, kept, reaches, outputs), fp32_nodes)


def _touches_floats(step: OpView) -> bool:
    kinds = {step.facts.element_type(name) for name in (*step.inputs, *step.node.output) if name}
    return FLOAT in kinds or onnx.TensorProto.UNDEFINED in kinds


def _spectra(steps: list[OpView], reaches: RangeEstimates) -> set[str]:
    """The products of a raw input that are squared at once. A Fourier transform adds a whole window up in phase."""
    squared: set[str] = set()
    for step in reversed(steps):
        squares = step.operator in _SQUARING or (step.operator == "Mul" and len(set(step.inputs)) == 1)
        if squares or (step.operator in _PASSING and not squared.isdisjoint(step.node.output)):
            squared.update(step.inputs)
    products = (step for step in steps if step.operator in PRODUCTS and key_of(step.node) in squared)
    return {
        key_of(step.node) for step in products if any(reaches[name] is ValueRange.RAW for name in reaches.floats(step))
    }


def _is_safe(step: OpView, reaches: RangeEstimates) -> bool:
    given = [reaches[name] for name in reaches.floats(step)]
    result = reaches[key_of(step.node)]
    if step.operator in _DELICATE or reaches.unfit(step) or result is ValueRange.CONSTANT or result >= ValueRange.RAW:
        return False
    if step.operator == "Div" and reaches[step.inputs[1]] is not ValueRange.CONSTANT:
        return False
    return max(given, default=ValueRange.WIDE) <= (ValueRange.RAW if step.operator in PRODUCTS else ValueRange.LOUD)


def _half_constants(
    steps: list[OpView], half_inputs: dict[str, list[int]], kept: Set[str], reaches: RangeEstimates, outputs: set[str]
) -> frozenset[str]:
    """Those that only FP16 nodes read. Then the largest that FP32 nodes need for range alone, up to the bulk."""
    readers: dict[str, list[bool]] = defaultdict(list)
    precious = set(outputs)
    for step in steps:
        key = key_of(step.node)
        is_precise = (
            key in kept or reaches[key] is ValueRange.EXACT or step.operator in ("QuantizeLinear", "DequantizeLinear")
        )
        for index, name in enumerate(step.inputs):
            if origin := reaches.origins.get(name):
                if key not in reaches.origins:
                    readers[origin].append(index in half_inputs.get(key, ()))
                needs_fp32 = index not in half_inputs.get(key, ()) and not may_be_computed(step.node, index)
                if is_precise or name not in reaches.floats(step) or needs_fp32:
                    precious.add(origin)
    precious |= {reaches.origins[name] for name in outputs & reaches.origins.keys()}
    sizes = {name: reaches.size(name) for name in readers}
    halved = {name for name in sizes.keys() - precious if all(readers[name])}
    lacking = _BULK * sum(sizes.values()) - sum(sizes[name] for name in halved)
    for name in sorted(sizes.keys() - precious - halved, key=lambda name: (-sizes[name], name)):
        if lacking > 0 and sizes[name] >= _SMALLEST_WEIGHT and SMALLEST_FP16 <= reaches.peaks[name] <= LARGEST_FP16:
            halved.add(name)
            lacking -= sizes[name]
    return frozenset(halved)
