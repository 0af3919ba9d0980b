"""Finds in the graph why an output could differ between two correct runs.

An output may depend on a random operator, or on a *choice*: a node such as TopK, ArgMax or a threshold, whose result
jumps when two values are nearly equal. The comparison must allow for those, and only where they occur.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import onnx

from enginefleet.engine.onnx.graph.nodes import inner_nodes, names_read

_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_CHOICES = {"TopK", "ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression"}
_STEPS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Floor", "Ceil", "Sign"}
# The results of these carry rounding error. Before them a value may be a count or an id, which compares exactly.
_INEXACT = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN", "Attention"),
    *("Sigmoid", "Softmax", "Tanh", "LayerNormalization"),
}
_KEEP_ORDER = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_REARRANGE = {*_KEEP_ORDER, "Transpose", "Slice", "Gather", "ReduceMax", "TopK", "QuantizeLinear", "DequantizeLinear"}
_FLOAT_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE}


@dataclass(frozen=True)
class OutputTraits:
    """What a tensor depends on. Nodes are given by their index in the graph."""

    random: int | None = None
    """A random node that the tensor depends on."""
    choice: int | None = None
    """A choice that the tensor depends on."""
    indices_of: int | None = None
    """The TopK, ArgMax or ArgMin node whose indices the tensor holds."""
    has_untested_ties: bool = False
    """Whether it also depends on near ties that perturbing the scores of the first choices cannot reach."""
    has_steps: bool = False
    """Whether it depends on any comparison, choice or rounding to integers."""
    follows_suppression: bool = False
    """Whether it depends on a NonMaxSuppression."""
    is_probability: bool = False
    from_inputs: bool = False
    """Whether it depends on the values of a request, and not only on shapes and weights."""
    is_inexact: bool = False
    """Whether it carries the rounding error of arithmetic on a request's values."""


@dataclass(frozen=True)
class GraphTraits:
    """The traits of each output, with the graph's choices and probabilities."""

    outputs: dict[str, OutputTraits]
    choices: list[int]
    """The index of every node whose result jumps at a near tie."""
    probabilities: set[str]
    """The name of every tensor that holds probabilities."""


def traits_of(graph: onnx.GraphProto) -> GraphTraits:
    """Propagates traits from a graph's inputs to its outputs."""
    weights = {tensor.name for tensor in graph.initializer}
    known = {value.name: OutputTraits(from_inputs=True) for value in graph.input if value.name not in weights}
    choices = []
    for index, node in enumerate(graph.node):
        read = [known[name] for name in names_read(node) if name in known]
        traits = _inherited(index, node, read)
        first = known.get(node.input[0], OutputTraits()) if node.input else OutputTraits()
        if node.op_type in ("Sigmoid", "Softmax") or (node.op_type in _REARRANGE and first.is_probability):
            traits = replace(traits, is_probability=True)
        if node.op_type in _KEEP_ORDER:
            traits = replace(traits, indices_of=first.indices_of)
        known |= dict.fromkeys(node.output, traits)
        if _is_choice(node, traits):
            choices.append(index)
            is_direct = node.op_type in ("TopK", "ArgMax", "ArgMin") and traits.choice is None
            # Only the last output jumps: the values of a TopK move as little as its input does.
            # NonMaxSuppression also has near ties in the overlap of boxes.
            others = traits.has_untested_ties or traits.choice is not None or node.op_type == "NonMaxSuppression"
            known[node.output[-1]] = OutputTraits(
                traits.random,
                index,
                index if is_direct else None,
                others,
                has_steps=True,
                follows_suppression=traits.follows_suppression,
                from_inputs=True,
            )
    outputs = {value.name: known.get(value.name, OutputTraits()) for value in graph.output}
    return GraphTraits(outputs, choices, {name for name, traits in known.items() if traits.is_probability})


def _inherited(index: int, node: onnx.NodeProto, read: list[OutputTraits]) -> OutputTraits:
    """Returns the traits of a node's outputs, from its operator and the traits of the tensors that it reads."""
    if node.op_type in ("Shape", "Size"):
        return OutputTraits()
    operators = {inner.op_type for inner in inner_nodes(node)}
    random = index if operators & _RANDOM else _first(traits.random for traits in read)
    choice = _first(traits.choice for traits in read)
    from_inputs = any(traits.from_inputs for traits in read)
    is_inexact = any(traits.is_inexact for traits in read) or (from_inputs and bool(operators & _INEXACT))
    steps = [inner for inner in inner_nodes(node) if _is_step(inner) or inner.op_type in _CHOICES]
    # Choices inside a subgraph cannot be perturbed, and nor can a threshold that follows another choice.
    is_hidden = any(inner.op_type in _CHOICES for inner in steps if inner is not node)
    is_hidden |= any(inner.op_type in _STEPS for inner in steps) and choice is not None
    return OutputTraits(
        random,
        choice,
        has_untested_ties=is_hidden or any(traits.has_untested_ties for traits in read),
        has_steps=bool(steps) or any(traits.has_steps for traits in read),
        follows_suppression="NonMaxSuppression" in operators or any(traits.follows_suppression for traits in read),
        from_inputs=from_inputs,
        is_inexact=is_inexact,
    )


def _is_choice(node: onnx.NodeProto, traits: OutputTraits) -> bool:
    return traits.from_inputs if node.op_type in _CHOICES else traits.is_inexact and _is_step(node)


def _is_step(node: onnx.NodeProto) -> bool:
    to_whole = node.op_type == "Cast" and any(a.name == "to" and a.i not in _FLOAT_TYPES for a in node.attribute)
    return to_whole or node.op_type in _STEPS


def _first(indices: Iterable[int | None]) -> int | None:
    return next((index for index in indices if index is not None), None)
