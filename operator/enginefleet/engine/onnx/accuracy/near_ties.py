"""Allows for near ties: where scores differ by less than the tolerance, an engine may choose any of them.

A tiny error in a score can make TopK, ArgMax, NonMaxSuppression or a threshold choose differently, and then the output
differs completely although the engine is correct. To learn which outputs are acceptable, the original graph is split
before its first choices, and the second half is run repeatedly on scores that are perturbed within the tolerance. Each
result is a *variant*, and the engine is measured against the variants that are nearest to its answer.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.accuracy.metrics.local_errors import LimitFactors, LocalLimits
from enginefleet.engine.onnx.accuracy.metrics.ranked_lists import keeps_ranking
from enginefleet.engine.onnx.accuracy.metrics.tolerance import MASKED_IN_FP16
from enginefleet.engine.onnx.accuracy.output_traits import GraphTraits
from enginefleet.engine.onnx.accuracy.quantization_error import float_graph
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.nodes import names_read

_MAX_VARIANTS, _MIN_VARIANTS, _BYTES_OF_VARIANTS = 24, 4, 1 << 29
_MAX_SEARCHES = 300
_JUMP = 5  # in tolerances; a value that a perturbation moves by less has not made another choice
_OVERLAP_FACTOR, _OVERLAP_MARGIN = "enginefleet/overlap", 2  # in tolerances; an IoU has the errors of two boxes
_LIST_AXES = {"TopK": -1, "NonMaxSuppression": 0, "NonZero": 1}


@dataclass(frozen=True)
class TieMargin:
    """How close two scores must be to count as tied."""

    tolerance: float
    is_wide: bool = False
    """Whether the margin is the whole limit for one value's error, instead of its typical error."""

    def margins(self, scores: NDArray[Any]) -> NDArray[Any]:
        """Returns how far rounding may move each score. An offset that all scores share adds little to that."""
        usable = np.where(scores > MASKED_IN_FP16, np.where(np.isfinite(scores), scores, np.nan), np.nan)
        if not scores.size:
            return usable
        largest = LocalLimits(np.atleast_1d(usable), self.tolerance).allowance(LimitFactors.of_a_value(self.tolerance))
        largest = np.where(np.isnan(usable), 0, largest.reshape(scores.shape))
        return largest if self.is_wide else np.minimum(_typical_error(scores, self.tolerance), largest / 2)

    def jumped(self, low: NDArray[Any], high: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        """Returns where the variants, which range from `low` to `high`, must have made different choices."""
        if expected.dtype.kind != "f" or self.is_wide:
            return np.asarray(low != high)
        return np.asarray(high - low > _JUMP * _typical_error(expected, self.tolerance))


class NearTies:
    """Finds the acceptable answers to a request. The graph is not loaded until an answer needs it."""

    def __init__(self, path: Path, traits: GraphTraits) -> None:
        self._path, self._traits = path, traits
        self._inputs: Arrays | None = None
        self._boundary: Arrays = {}

    def nearest_acceptable(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any], tie_margin: TieMargin
    ) -> NDArray[Any]:
        """Returns `expected`, with the engine's choices in place of the original's wherever those nearly tie."""
        if inputs is not self._inputs:
            self._inputs, self._boundary = (
                inputs,
                self._split.head.run(self._split.as_inputs(inputs), keep_scalars=True),
            )
        traits, boundary = self._traits.outputs[name], self._boundary
        if traits.indices_of is not None and (node := self._split.nodes[traits.indices_of]).input[0] in boundary:
            return self._acceptable_indices(node, boundary[node.input[0]], actual, expected, tie_margin)
        random = np.random.default_rng(0)
        margins = {n: tie_margin.margins(boundary[n]) for n in self._split.scores if boundary[n].dtype.kind == "f"}
        variants, lengths = [expected], set[int]()
        for _ in range(min(_MAX_VARIANTS, _MIN_VARIANTS + _BYTES_OF_VARIANTS // (expected.nbytes + 1))):
            perturbed = {
                n: np.asarray(boundary[n] + margin * random.uniform(-1, 1, margin.shape), boundary[n].dtype)
                for n, margin in margins.items()
            }
            if self._split.has_iou_threshold:
                factor = 1 + _OVERLAP_MARGIN * min(tie_margin.tolerance, 0.05) * random.uniform(-1, 1)
                perturbed[_OVERLAP_FACTOR] = np.array(factor, np.float32)
            answer = self._split.run_tail(boundary | perturbed)
            variants.append(np.atleast_1d(answer[name]))
            lengths |= {answer[node.output[0]].shape[_axis(node)] for node in self._split.lists}
        axis = _list_axis([actual, *variants], lengths)
        if axis is not None:
            return _acceptable_list(actual, variants, axis, tie_margin)
        if actual.shape != expected.shape:
            return expected
        low, high = np.minimum.reduce(variants), np.maximum.reduce(variants)
        return np.where(tie_margin.jumped(low, high, expected), np.clip(actual, low, high), expected)

    @cached_property
    def _split(self) -> "_SplitGraph":
        return _SplitGraph(self._path, self._traits.choices)

    def _acceptable_indices(
        self,
        node: onnx.NodeProto,
        scores: NDArray[Any],
        actual: NDArray[Any],
        expected: NDArray[Any],
        tie_margin: TieMargin,
    ) -> NDArray[Any]:
        """Accepts each index, once, at which the original's score nearly equals the score at its own choice."""
        axis = _axis(node) % scores.ndim
        if actual.shape != expected.shape or not expected.size or scores.dtype.kind != "f":
            return expected
        shape = [*scores.shape[:axis], -1, *scores.shape[axis + 1 :]]
        chosen, best = actual.reshape(shape).astype(np.int64), expected.reshape(shape).astype(np.int64)
        exists = (chosen >= 0) & (chosen < scores.shape[axis])
        at_chosen, at_best = (np.take_along_axis(scores, at, axis) for at in (np.where(exists, chosen, 0), best))
        margins = np.take_along_axis(tie_margin.margins(scores), best, axis)
        ties = (at_chosen == at_best) | (np.abs(at_chosen - at_best) <= margins)
        once = np.diff(np.sort(chosen, axis), axis=axis).all(axis, keepdims=True)
        return np.where((exists & ties & once).reshape(expected.shape), actual, expected)


class _SplitGraph:
    """A graph that is split before its choices.

    The head computes the tensors at the boundary once. The tail can then run many times on perturbed scores.
    """

    def __init__(self, path: Path, choices: list[int]) -> None:
        self._path, model = path, float_graph(path)
        graph = model.graph
        self.nodes = {index: onnx.NodeProto.FromString(graph.node[index].SerializeToString()) for index in choices}
        weights = {tensor.name for tensor in graph.initializer}
        constants = weights | {node.output[0] for node in graph.node if node.op_type == "Constant"}
        before = {value.name for value in graph.input} | {name for node in graph.node for name in node.output}
        tail, made = [], set[str]()
        for index, node in enumerate(graph.node):
            if index in self.nodes or not made.isdisjoint(names_read(node)):
                tail.append(node)
                made.update(node.output)
        read = {name for node in tail for name in names_read(node)}
        boundary = sorted((read & before) - made - weights)
        # Of the inputs of NonMaxSuppression, only the second holds scores.
        scored = (
            node.input[1:2] if node.op_type == "NonMaxSuppression" else node.input for node in self.nodes.values()
        )
        self.scores = sorted({name for names in scored for name in names if name in boundary} - constants)
        self.lists = [node for node in tail if node.op_type in _LIST_AXES]
        outputs = {value.name for value in graph.output} & made | {node.output[0] for node in self.lists}

        self.has_iou_threshold = any(map(_has_iou_threshold, tail))
        tail = [part for node in tail for part in _with_perturbed_iou_threshold(node)]
        self._tail = helper.make_model(
            helper.make_graph(tail, "tail", [], [onnx.ValueInfoProto(name=name) for name in outputs]),
            opset_imports=model.opset_import,
            ir_version=max(model.ir_version, 4),
        )
        self._tail.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in read)
        self._tail_session: OnnxRuntimeSession | None = None
        self._scalars = {value.name for value in graph.input if not value.type.tensor_type.shape.dim}
        graph.ClearField("output")
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in boundary)
        self.head = OnnxRuntimeSession(path, model)

    def as_inputs(self, inputs: Arrays) -> Arrays:
        return {name: array.reshape(()) if name in self._scalars else array for name, array in inputs.items()}

    def run_tail(self, boundary: Arrays) -> Arrays:
        if not self._tail_session:  # the types are known only once the head has run
            for name, array in boundary.items():
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                self._tail.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * array.ndim))
            self._tail_session = OnnxRuntimeSession(self._path, self._tail)
        return self._tail_session.run(boundary, keep_scalars=True)


def _has_iou_threshold(node: onnx.NodeProto) -> bool:
    return node.op_type == "NonMaxSuppression" and any(node.input[3:4])


def _with_perturbed_iou_threshold(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Returns the node with its IoU threshold scaled by an extra input: an IoU near the threshold is a near tie too."""
    if not _has_iou_threshold(node):
        return [node]
    changed = onnx.NodeProto.FromString(node.SerializeToString())
    changed.input[3] = limit = f"{node.output[0]}/{_OVERLAP_FACTOR}"
    return [
        helper.make_node("Mul", [node.input[3], _OVERLAP_FACTOR], [f"{limit}/nudged"]),
        helper.make_node("Constant", [], [f"{limit}/most"], value=numpy_helper.from_array(np.array(1, np.float32))),
        helper.make_node("Min", [f"{limit}/nudged", f"{limit}/most"], [limit]),
        changed,
    ]


def _typical_error(scores: NDArray[Any], tolerance: float) -> NDArray[Any]:
    """Returns each score's typical error. One near zero is a difference of larger values, and has their error."""
    sizes = np.where(np.isfinite(scores) & (scores > MASKED_IN_FP16), np.abs(scores), 0).astype(np.float32)
    return np.asarray(tolerance * np.maximum(sizes, np.median(sizes[sizes > 0]) if sizes.any() else 0))


def _axis(node: onnx.NodeProto) -> int:
    return next(
        (attribute.i for attribute in node.attribute if attribute.name == "axis"), _LIST_AXES.get(node.op_type, 0)
    )


def _list_axis(arrays: list[NDArray[Any]], lengths: set[int]) -> int | None:
    """Returns the axis along which an output lists the chosen items, or None if it is no such list."""
    if len({array.ndim for array in arrays}) > 1:
        return None
    sizes = [set(along) for along in zip(*(array.shape for array in arrays), strict=True)]
    if varying := [axis for axis, along in enumerate(sizes) if len(along) > 1]:
        return varying[0]
    # The batch may be as long as the list by chance, so it comes last.
    return next((axis for axis in [*range(1, len(sizes)), 0] if sizes[axis] <= lengths - {0, 1}), None)


def _acceptable_list(
    actual: NDArray[Any], variants: list[NDArray[Any]], axis: int, tie_margin: TieMargin
) -> NDArray[Any]:
    """Returns the expected list, with the most similar item of any variant at each place where the variants differ."""
    expected, counts = variants[0], [variant.shape[axis] for variant in variants]
    others = {array.shape[:axis] + array.shape[axis + 1 :] for array in (actual, *variants)}
    if len(others) > 1 or not min(counts) <= actual.shape[axis] <= max(counts):
        return expected
    if not actual.size:
        return actual

    def items(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))

    given, known = items(actual), min(counts)
    for row, listed in enumerate(given):
        if not keeps_ranking(listed, [items(variant)[row] for variant in variants], tie_margin.tolerance):
            return expected
    settled = np.zeros(given.shape[:2], bool)
    first = [items(variant)[:, :known] for variant in variants]
    settled[:, :known] = ~tie_margin.jumped(np.minimum.reduce(first), np.maximum.reduce(first), first[0]).any(axis=2)
    acceptable = np.empty_like(given)
    acceptable[:, :known] = first[0]
    for row, candidates in enumerate(np.concatenate([items(variant) for variant in variants], axis=1)):
        open_places = np.flatnonzero(~settled[row])
        acceptable[row, open_places] = _most_similar(given[row, open_places], candidates)
    return acceptable.reshape(actual.shape)


def _most_similar(items: NDArray[Any], candidates: NDArray[Any]) -> NDArray[Any]:
    """Returns the nearest candidate to each item.

    In a long list only every nth item is searched for, and its offset applies to the items up to the next.
    """
    wide, candidates = items.astype(np.float64), np.unique(candidates, axis=0).astype(np.float64)
    step = len(items) // _MAX_SEARCHES + 1
    for start in range(0, len(items), step):
        offsets = candidates - wide[start]
        wide[start : start + step] += offsets[np.square(offsets).sum(axis=1).argmin()]
    return wide.astype(items.dtype)
