"""What the graph says of each output that bears on how two runs of it can be compared."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx

from enginefleet.engine.onnx.graph.nodes import inner_nodes, names_read

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_CHOICES = {"TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression"}
_STEPS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Floor", "Ceil", "Sign"}
# What follows these is a measurement. Before them a value may be a count or an id, where a step is no near tie.
_ROUNDING = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention"),
    *("Sigmoid", "Softmax", "Tanh", "LayerNormalization"),
}
_KEEP_ORDER = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_REARRANGE = {*_KEEP_ORDER, "Transpose", "Slice", "Gather", "ReduceMax", "TopK", "QuantizeLinear", "DequantizeLinear"}
_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}


@dataclass(frozen=True)
class OutputTraits:
    """Nodes are given by their index in the graph."""

    random: int | None = None
    """A random node that it depends on."""
    choice: int | None = None
    """A node that it depends on, and whose result jumps where two values nearly tie."""
    indices_of: int | None = None
    """The TopK, ArgMax or ArgMin whose indices it is."""
    has_other_ties: bool = False
    """Whether it also depends on near ties that nudging the first scores does not reach."""
    has_steps: bool = False
    """Whether it depends on any comparison or rounding to whole numbers."""
    follows_suppression: bool = False
    is_probability: bool = False
    from_inputs: bool = False
    is_rounded: bool = False


@dataclass(frozen=True)
class GraphTraits:
    outputs: dict[str, OutputTraits]
    choices: list[int]
    """Every node whose result jumps at a near tie."""
    probabilities: set[str]
    """Every tensor that holds probabilities."""


def traits_of(graph: onnx.GraphProto) -> GraphTraits:
    weights = {tensor.name for tensor in graph.initializer}
    known = {value.name: OutputTraits(from_inputs=True) for value in graph.input if value.name not in weights}
    choices = []
    for index, node in enumerate(graph.node):
        read = [known[name] for name in names_read(node) if name in known]
        nature = _inherited(index, node, read)
        first = known.get(node.input[0], OutputTraits()) if node.input else OutputTraits()
        if node.op_type in ("Sigmoid", "Softmax") or (node.op_type in _REARRANGE and first.is_probability):
            nature = replace(nature, is_probability=True)
        if node.op_type in _KEEP_ORDER:
            nature = replace(nature, indices_of=first.indices_of)
        known |= dict.fromkeys(node.output, nature)
        if _jumps(node, nature):
            choices.append(index)
            is_direct = node.op_type in ("TopK", "ArgMax", "ArgMin") and nature.choice is None
            # Only the last output: the values of a TopK move as little as its input does.
            # A suppression also compares the overlap of boxes.
            others = nature.has_other_ties or nature.choice is not None or node.op_type == "NonMaxSuppression"
            known[node.output[-1]] = OutputTraits(
                nature.random,
                index,
                index if is_direct else None,
                others,
                has_steps=True,
                follows_suppression=nature.follows_suppression,
                from_inputs=True,
            )
    outputs = {value.name: known.get(value.name, OutputTraits()) for value in graph.output}
    return GraphTraits(outputs, choices, {name for name, nature in known.items() if nature.is_probability})


def _inherited(index: int, node: onnx.NodeProto, read: list[OutputTraits]) -> OutputTraits:
    if node.op_type in ("Shape", "Size"):
        return OutputTraits()
    operators = {inner.op_type for inner in inner_nodes(node)}
    random = index if operators & _RANDOM else _first(nature.random for nature in read)
    choice = _first(nature.choice for nature in read)
    from_inputs = any(nature.from_inputs for nature in read)
    is_rounded = any(nature.is_rounded for nature in read) or (from_inputs and bool(operators & _ROUNDING))
    steps = [inner for inner in inner_nodes(node) if _is_step(inner) or inner.op_type in _CHOICES]
    # A body is not split at its choices, and the scores of a later choice are no longer counted as rounded.
    is_hidden = any(inner.op_type in _CHOICES for inner in steps if inner is not node)
    is_hidden |= any(inner.op_type in _STEPS for inner in steps) and choice is not None
    return OutputTraits(
        random,
        choice,
        has_other_ties=is_hidden or any(nature.has_other_ties for nature in read),
        has_steps=bool(steps) or any(nature.has_steps for nature in read),
        follows_suppression="NonMaxSuppression" in operators or any(nature.follows_suppression for nature in read),
        from_inputs=from_inputs,
        is_rounded=is_rounded,
    )


def _jumps(node: onnx.NodeProto, nature: OutputTraits) -> bool:
    return nature.from_inputs if node.op_type in _CHOICES else nature.is_rounded and _is_step(node)


def _is_step(node: onnx.NodeProto) -> bool:
    to_whole = node.op_type == "Cast" and any(a.name == "to" and a.i not in _FLOATS for a in node.attribute)
    return to_whole or node.op_type in _STEPS


def _first(indices: Iterable[int | None]) -> int | None:
    return next((index for index in indices if index is not None), None)
