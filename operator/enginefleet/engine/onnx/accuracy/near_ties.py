"""Near ties. Where scores differ by less than the tolerance, an engine may choose among them as it likes."""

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

_MOST_NUDGES, _FEWEST_NUDGES, _BYTES_OF_VARIANTS = 24, 4, 1 << 29
_MOST_SEARCHES = 300
_JUMP = 5  # tolerances; a value that nudging moves by less has made no other choice
_OVERLAP_FACTOR, _OVERLAP_MARGIN = "enginefleet/overlap", 2  # tolerances; an overlap has the errors of two boxes
_LIST_AXES = {"TopK": -1, "NonMaxSuppression": 0, "NonZero": 1}


@dataclass(frozen=True)
class TieMargin:
    tolerance: float
    is_wide: bool = False
    """Whether scores tie within all that one value may be off by, and not only within its usual error."""

    def margins(self, scores: NDArray[Any]) -> NDArray[Any]:
        """How far rounding may move each score. An offset that all scores share earns them little."""
        usable = np.where(scores > MASKED_IN_FP16, np.where(np.isfinite(scores), scores, np.nan), np.nan)
        if not scores.size:
            return usable
        utmost = LocalLimits(np.atleast_1d(usable), self.tolerance).allowance(LimitFactors.of_a_value(self.tolerance))
        utmost = np.where(np.isnan(usable), 0, utmost.reshape(scores.shape))
        return utmost if self.is_wide else np.minimum(_by_size(scores, self.tolerance), utmost / 2)

    def jumped(self, low: NDArray[Any], high: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.bool_]:
        if expected.dtype.kind != "f" or self.is_wide:
            return np.asarray(low != high)
        return np.asarray(high - low > _JUMP * _by_size(expected, self.tolerance))


class NearTies:
    """Splits the graph before its first choices. Nothing is loaded until an answer needs explaining."""

    def __init__(self, path: Path, natures: GraphTraits) -> None:
        self._path, self._natures = path, natures
        self._inputs: Arrays | None = None
        self._crossing: Arrays = {}

    def nearest_sound_answer(
        self, name: str, inputs: Arrays, actual: NDArray[Any], expected: NDArray[Any], nearness: TieMargin
    ) -> NDArray[Any]:
        """`expected`, with the engine's choices in place of the original's wherever those nearly tie."""
        if inputs is not self._inputs:
            self._inputs, self._crossing = inputs, self._split.head.run(self._split.fed(inputs), keep_scalars=True)
        nature, crossing = self._natures.outputs[name], self._crossing
        if nature.indices_of is not None and (node := self._split.nodes[nature.indices_of]).input[0] in crossing:
            return self._by_scores(node, crossing[node.input[0]], actual, expected, nearness)
        random = np.random.default_rng(0)
        margins = {n: nearness.margins(crossing[n]) for n in self._split.scores if crossing[n].dtype.kind == "f"}
        variants, lengths = [expected], set[int]()
        for _ in range(min(_MOST_NUDGES, _FEWEST_NUDGES + _BYTES_OF_VARIANTS // (expected.nbytes + 1))):
            nudged = {
                n: np.asarray(crossing[n] + margin * random.uniform(-1, 1, margin.shape), crossing[n].dtype)
                for n, margin in margins.items()
            }
            if self._split.suppresses:
                factor = 1 + _OVERLAP_MARGIN * min(nearness.tolerance, 0.05) * random.uniform(-1, 1)
                nudged[_OVERLAP_FACTOR] = np.array(factor, np.float32)
            answer = self._split.run_tail(crossing | nudged)
            variants.append(np.atleast_1d(answer[name]))
            lengths |= {answer[node.output[0]].shape[_axis(node)] for node in self._split.lists}
        axis = _list_axis([actual, *variants], lengths)
        if axis is not None:
            return _by_items(actual, variants, axis, nearness)
        if actual.shape != expected.shape:
            return expected
        low, high = np.minimum.reduce(variants), np.maximum.reduce(variants)
        return np.where(nearness.jumped(low, high, expected), np.clip(actual, low, high), expected)

    @cached_property
    def _split(self) -> "_Split":
        return _Split(self._path, self._natures.choices)

    def _by_scores(
        self,
        node: onnx.NodeProto,
        scores: NDArray[Any],
        actual: NDArray[Any],
        expected: NDArray[Any],
        nearness: TieMargin,
    ) -> NDArray[Any]:
        """An index is sound if the original's score there is nearly the one at the original's own index."""
        axis = _axis(node) % scores.ndim
        if actual.shape != expected.shape or not expected.size or scores.dtype.kind != "f":
            return expected
        shape = [*scores.shape[:axis], -1, *scores.shape[axis + 1 :]]
        chosen, best = actual.reshape(shape).astype(np.int64), expected.reshape(shape).astype(np.int64)
        exists = (chosen >= 0) & (chosen < scores.shape[axis])
        at_chosen, at_best = (np.take_along_axis(scores, at, axis) for at in (np.where(exists, chosen, 0), best))
        margins = np.take_along_axis(nearness.margins(scores), best, axis)
        ties = (at_chosen == at_best) | (np.abs(at_chosen - at_best) <= margins)
        once = np.diff(np.sort(chosen, axis), axis=axis).all(axis, keepdims=True)
        return np.where((exists & ties & once).reshape(expected.shape), actual, expected)


class _Split:
    """The head computes all that precedes the choices, once. The tail can then run many times on nudged scores."""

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
        crossing = sorted((read & before) - made - weights)
        # A suppression's boxes and limits are no scores.
        scored = (
            node.input[1:2] if node.op_type == "NonMaxSuppression" else node.input for node in self.nodes.values()
        )
        self.scores = sorted({name for names in scored for name in names if name in crossing} - constants)
        self.lists = [node for node in tail if node.op_type in _LIST_AXES]
        outputs = {value.name for value in graph.output} & made | {node.output[0] for node in self.lists}

        self.suppresses = any(map(_has_overlap_limit, tail))
        tail = [part for node in tail for part in _with_nudged_overlap(node)]
        self._tail = helper.make_model(
            helper.make_graph(tail, "tail", [], [onnx.ValueInfoProto(name=name) for name in outputs]),
            opset_imports=model.opset_import,
            ir_version=max(model.ir_version, 4),
        )
        self._tail.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in read)
        self._tail_session: OnnxRuntimeSession | None = None
        self._scalars = {value.name for value in graph.input if not value.type.tensor_type.shape.dim}
        graph.ClearField("output")
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in crossing)
        self.head = OnnxRuntimeSession(path, model)

    def fed(self, inputs: Arrays) -> Arrays:
        return {name: array.reshape(()) if name in self._scalars else array for name, array in inputs.items()}

    def run_tail(self, crossing: Arrays) -> Arrays:
        if not self._tail_session:  # only a run of the head tells the types
            for name, array in crossing.items():
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                self._tail.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * array.ndim))
            self._tail_session = OnnxRuntimeSession(self._path, self._tail)
        return self._tail_session.run(crossing, keep_scalars=True)


def _has_overlap_limit(node: onnx.NodeProto) -> bool:
    return node.op_type == "NonMaxSuppression" and any(node.input[3:4])


def _with_nudged_overlap(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Two boxes whose overlap is near the limit are a near tie too."""
    if not _has_overlap_limit(node):
        return [node]
    changed = onnx.NodeProto.FromString(node.SerializeToString())
    changed.input[3] = limit = f"{node.output[0]}/{_OVERLAP_FACTOR}"
    return [
        helper.make_node("Mul", [node.input[3], _OVERLAP_FACTOR], [f"{limit}/nudged"]),
        helper.make_node("Constant", [], [f"{limit}/most"], value=numpy_helper.from_array(np.array(1, np.float32))),
        helper.make_node("Min", [f"{limit}/nudged", f"{limit}/most"], [limit]),
        changed,
    ]


def _by_size(scores: NDArray[Any], tolerance: float) -> NDArray[Any]:
    """A value near zero is a difference of larger ones, and shares their error."""
    sizes = np.where(np.isfinite(scores) & (scores > MASKED_IN_FP16), np.abs(scores), 0).astype(np.float32)
    return np.asarray(tolerance * np.maximum(sizes, np.median(sizes[sizes > 0]) if sizes.any() else 0))


def _axis(node: onnx.NodeProto) -> int:
    return next(
        (attribute.i for attribute in node.attribute if attribute.name == "axis"), _LIST_AXES.get(node.op_type, 0)
    )


def _list_axis(arrays: list[NDArray[Any]], lengths: set[int]) -> int | None:
    """The axis along which an output lists what was chosen, if it does."""
    if len({array.ndim for array in arrays}) > 1:
        return None
    sizes = [set(along) for along in zip(*(array.shape for array in arrays), strict=True)]
    if varying := [axis for axis, along in enumerate(sizes) if len(along) > 1]:
        return varying[0]
    # The batch may be as long as the list by chance, so it comes last.
    return next((axis for axis in [*range(1, len(sizes)), 0] if sizes[axis] <= lengths - {0, 1}), None)


def _by_items(actual: NDArray[Any], variants: list[NDArray[Any]], axis: int, nearness: TieMargin) -> NDArray[Any]:
    """Each item whose place is open is held to the most similar item of any variant."""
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
        if not keeps_ranking(listed, [items(variant)[row] for variant in variants], nearness.tolerance):
            return expected
    settled = np.zeros(given.shape[:2], bool)
    first = [items(variant)[:, :known] for variant in variants]
    settled[:, :known] = ~nearness.jumped(np.minimum.reduce(first), np.maximum.reduce(first), first[0]).any(axis=2)
    sound = np.empty_like(given)
    sound[:, :known] = first[0]
    for row, candidates in enumerate(np.concatenate([items(variant) for variant in variants], axis=1)):
        open_places = np.flatnonzero(~settled[row])
        sound[row, open_places] = _most_similar(given[row, open_places], candidates)
    return sound.reshape(actual.shape)


def _most_similar(items: NDArray[Any], candidates: NDArray[Any]) -> NDArray[Any]:
    """In a long list only some are searched for, and each stands for those up to the next."""
    wide, candidates = items.astype(np.float64), np.unique(candidates, axis=0).astype(np.float64)
    step = len(items) // _MOST_SEARCHES + 1
    for start in range(0, len(items), step):
        offsets = candidates - wide[start]
        wide[start : start + step] += offsets[np.square(offsets).sum(axis=1).argmin()]
    return wide.astype(items.dtype)
