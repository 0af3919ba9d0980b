"""Finds the few nodes whose rounding to FP16 harms the outputs, although none of their values overflows.

Attention scores of 18,000 are an example: FP16 holds them in steps of 16, and the softmax after them needs fractions.
Cancellation and underflow are others. The squared errors of separate nodes add up, so the search rounds one group of
nodes at a time and bisects the worst group.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from enginefleet.engine.onnx.accuracy.metrics.tolerance import nearest_resolvable, relative_error
from enginefleet.engine.onnx.accuracy.output_traits import traits_of
from enginefleet.engine.onnx.fp16.calibration.executor import Array, ChunkedExecutor, NodeEdits, UnrunnableError
from enginefleet.engine.onnx.fp16.precision import MixedPrecision
from enginefleet.engine.onnx.graph.nodes import in_execution_order, key_of

_GOOD_ENOUGH, _AT_RISK = 0.003, 0.006  # the accuracy check allows 0.01, and real inputs are harder
_TOTAL_WORK, _MAX_RUNS = 1.5e12, 64
# The shares of the graph's work that may return to FP32: without a further search, to gain a margin of accuracy,
# and to avoid failing the accuracy check.
_CHEAP, _MODERATE, _EXPENSIVE = 0.03, 0.1, 0.5


@dataclass(frozen=True)
class _Group:
    """Some nodes, with the squared output error when only they are rounded, and their share of the graph's work."""

    keys: Sequence[str]
    squared_error: float
    share: float


def sensitive_nodes(model: onnx.ModelProto, precision: MixedPrecision, inputs: Mapping[str, Array]) -> set[str]:
    """Returns the keys of the nodes that should stay in FP32, or none if the graph is too costly or cannot run."""
    try:
        return _SensitivitySearch(model, precision, inputs).run()
    except UnrunnableError:
        return set()


class _SensitivitySearch:
    def __init__(self, model: onnx.ModelProto, precision: MixedPrecision, inputs: Mapping[str, Array]) -> None:
        self._executor, self._inputs, self._half_nodes = ChunkedExecutor(model), inputs, precision.half_inputs.keys()
        self._rounded = _rounded_inputs(model, precision)
        self._compared = _compared_tensors(model.graph)
        self._work: dict[str, int] = {}
        self._expected: dict[str, Array] = {}
        work = 0
        for result in self._executor.run(inputs):
            key = key_of(result.node)
            self._work[key] = self._work.get(key, 0) + result.work
            self._expected |= {n: a for n, a in result.outputs.items() if n in self._compared and a.dtype.kind == "f"}
            if (work := work + result.work) > _TOTAL_WORK / 4:
                raise UnrunnableError("one run is too much work")
        self._total = max(work, 1)
        self._runs_left = min(_TOTAL_WORK // self._total, _MAX_RUNS)

    def run(self) -> set[str]:
        keys = [key for key in self._work if key in self._rounded]
        if not (keys and self._expected):
            return set()
        whole = best = rest = self._group(keys)
        is_at_risk = whole.squared_error > _AT_RISK**2
        # Errors add up only roughly, so what is left is searched again.
        while rest.squared_error > _GOOD_ENOUGH**2 and self._runs_left > 2:
            kept, share = set[str](), whole.share - rest.share
            for group in self._culprits(rest):
                share += group.share
                if share <= _MODERATE or (is_at_risk and (share <= _EXPENSIVE or len(group.keys) == 1)):
                    kept.update(group.keys)
            if not kept:
                break
            rest = self._group([key for key in rest.keys if key not in kept])
            # An error that is spread over all nodes is inherent in FP16, and is left to the accuracy check.
            best = rest if rest.squared_error < best.squared_error / 2 else best
        return set(keys) - set(best.keys)

    def _culprits(self, whole: _Group) -> list[_Group]:
        """Bisects a group until the parts that cause its error are cheap or single nodes, and returns those."""
        groups = [whole]
        while True:
            worst = _worst(groups)
            divisible = [group for group in worst if len(group.keys) > 1]
            if self._runs_left < 3 or not divisible or sum(group.share for group in worst) <= _CHEAP:
                return worst
            groups.remove(group := max(divisible, key=lambda group: group.share))
            middle = len(group.keys) // 2
            halves = [self._group(group.keys[:middle]), self._group(group.keys[middle:])]
            # An error that shows only when both halves are rounded is shared out between them.
            gain = max(group.squared_error / (sum(half.squared_error for half in halves) or math.inf), 1)
            groups += [replace(half, squared_error=half.squared_error * gain) for half in halves]

    def _group(self, keys: Sequence[str]) -> _Group:
        """Runs the graph with these nodes rounded, and measures the error."""
        edits = NodeEdits({key: self._rounded[key] for key in keys}, self._half_nodes & set(keys))
        errors = [0.0]
        self._runs_left -= 1
        for result in self._executor.run(self._inputs, edits):
            for name in result.outputs.keys() & self._expected.keys():
                if result.outputs[name].shape == self._expected[name].shape:
                    errors.append(self._error(name, result.outputs[name]))
        return _Group(keys, max(errors) ** 2, sum(self._work[key] for key in keys) / self._total)

    def _error(self, name: str, actual: Array) -> float:
        expected = self._expected[name]
        with np.errstate(all="ignore"):
            if self._compared[name] and np.isfinite(actual).all():
                expected = nearest_resolvable(actual, expected, _GOOD_ENOUGH, is_probability=True, in_fp16=False)
            error = relative_error(actual, expected)
        return min(error, 1) if math.isfinite(error) else 1


def _worst(groups: Sequence[_Group]) -> list[_Group]:
    """Returns the groups that must stay in FP32 for the rest to be accurate enough, most error per work first."""
    worst = sorted(groups, key=lambda group: -group.squared_error / group.share)
    allowed = _GOOD_ENOUGH**2
    for group in worst[::-1]:
        if group.squared_error <= allowed:
            allowed -= group.squared_error
            worst.remove(group)
    return worst


def _rounded_inputs(model: onnx.ModelProto, precision: MixedPrecision) -> dict[str, Sequence[int]]:
    """Returns each node's inputs that FP16 rounds. An FP32 node has some too, if its weights are stored in FP16."""
    rounded: dict[str, Sequence[int]] = {
        key_of(node): stored
        for node in in_execution_order(model.graph)
        if (stored := [index for index, name in enumerate(node.input) if name in precision.half_constants])
    }
    return rounded | precision.half_inputs


def _compared_tensors(graph: onnx.GraphProto) -> dict[str, bool]:
    """Returns the tensors whose error is measured, each with whether it holds probabilities.

    An output after a selection, such as TopK, jumps at any near tie, so the scores before it are compared instead.
    """
    natures = traits_of(graph)
    scores = {name: False for index in natures.choices[:1] for name in graph.node[index].input}
    return scores | {name: nature.is_probability for name, nature in natures.outputs.items() if nature.choice is None}
