"""Checks that a graph computes each row of a batch from that row alone.

The batch axis is tracked from the inputs to the outputs. A node counts as mixing rows unless it is known not to.
"""

import math
from dataclasses import dataclass

import onnx

from enginefleet.engine.onnx.batching.operator_axes import mixes_along
from enginefleet.engine.onnx.batching.row_indices import RowIndexTracker
from enginefleet.engine.onnx.graph.nodes import describe_node
from enginefleet.engine.onnx.graph.operator_families import RESHAPING
from enginefleet.engine.onnx.shapes.axes import InputAxes
from enginefleet.engine.onnx.shapes.inference import (
    INFERENCE_ERRORS,
    carried_count,
    infer_shapes,
    possible_branches,
    scan_axis,
)
from enginefleet.engine.onnx.shapes.info import GraphInfo, NotInferableError, OpView, Shape
from enginefleet.engine.onnx.shapes.symbolic import (
    UNKNOWN,
    Size,
    divide_exactly,
    name_of,
    substitute,
    symbol,
    symbols_of,
)


@dataclass(frozen=True)
class RowAxis:
    """The axis that holds a tensor's rows.

    If a reshape has merged other axes into it, `outer` is the product of those that come before the rows.
    """

    axis: int = 0
    outer: Size = 1


# Where a tensor has its rows, or the reason why they are mixed, or None if it does not depend on the batch.
RowState = RowAxis | str | None

# For each operator, the input that holds a shape. It may contain the batch size without mixing rows.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Slice": 2, "Tile": 1}


def why_rows_mix(model: onnx.ModelProto, axes: InputAxes) -> str | None:
    """Returns why one row of a batch may affect another, or None if the graph shows that none can."""
    firsts = {name: name_of(shape[0]) for name, shape in axes.shapes.items()}
    if not firsts:
        return "the model has no inputs"
    for name, first in firsts.items():
        if not first:
            return f"input {name!r} has no batch axis: its first is fixed, or follows from other axes"
    batch, *others = dict.fromkeys(filter(None, firsts.values()))
    unified = dict.fromkeys(others, symbol(batch))
    shapes = {name: tuple(substitute(size, unified) for size in shape) for name, shape in axes.shapes.items()}
    for name, shape in shapes.items():
        if batch in symbols_of(*shape[1:]):
            return f"another axis of input {name!r} must grow with the first"

    tracker = _RowTracker(infer_shapes(model, axes.info.types, shapes) if others else axes.info, batch)
    tracker.states = dict.fromkeys(shapes, RowAxis())
    tracker.walk(model.graph)
    for output in model.graph.output:
        if isinstance(state := tracker.states.get(output.name), str):
            return state
        if state != RowAxis() or name_of(tracker.info.shapes[output.name][0]) != batch:
            return f"output {output.name!r} does not have one row for each row of the inputs"
    return None


class _RowTracker:
    def __init__(self, info: GraphInfo, batch: str) -> None:
        self.info, self.batch = info, batch
        self.states: dict[str, RowState] = {}
        self._row_indices = RowIndexTracker(batch)

    def walk(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            op = OpView(node, self.info)
            rule = {"If": self._if, "Loop": self._loop, "Scan": self._loop}.get(op.operator, self._operator)
            try:
                states = rule(op)
            except INFERENCE_ERRORS:
                states = [f"it is not known whether {describe_node(node)} keeps the rows apart"] * len(node.output)
            self.states.update((name, state) for name, state in zip(node.output, states, strict=True) if name)
        for name in filter(self._row_indices.has, (value.name for value in graph.output)):
            self.states[name] = f"{name!r} tells a row's place in the batch"

    def _operator(self, op: OpView) -> list[RowState]:
        count = len(op.node.output)
        states = {index: state for index, name in enumerate(op.inputs) if (state := self.states.get(name))}
        if op.operator == "CastLike":
            states.pop(1, None)
        makes_row_indices = self._row_indices.visit(op)
        if makes_row_indices and op.operator == "Range":
            return [RowAxis()]
        if not states:
            return [None] * count
        if (symbols := self._symbols_in(op.node.output[0])) is not None:
            counted = f"the number of rows enters the answer, through {describe_node(op.node)}"
            return [counted if self.batch in symbols else None] * count
        if (index := _SHAPE_INPUT.get(op.operator, -1)) in states and self._symbols_in(op.inputs[index]):
            del states[index]
        if mixed := [state for state in states.values() if isinstance(state, str)]:
            return [mixed[0]] * count
        rows = {index: state for index, state in states.items() if isinstance(state, RowAxis)}
        if self._row_indices.are_read_by(op) and not makes_row_indices:
            data = rows.pop(0, None)
            if not (data and data.outer == 1 and self._row_indices.picks_own_rows(op, data.axis)):
                return [f"a row's place in the batch enters the answer, through {describe_node(op.node)}"] * count
        is_mixing = any(mixes_along(op, index, state.axis) for index, state in rows.items())
        mixing = f"{describe_node(op.node)} works across the first axis"
        return [
            None if not name else mixing if is_mixing else self._output_rows(op, rows, name) or mixing
            for name in op.node.output
        ]

    def _symbols_in(self, name: str) -> frozenset[str] | None:
        """Returns the axes that a tensor's values depend on, or None if they depend on more than the inputs' shapes."""
        values = self.info.values.get(name)
        return None if values is None or UNKNOWN in (symbols := symbols_of(*values.flat)) else symbols

    def _output_rows(self, op: OpView, rows: dict[int, RowAxis], output: str) -> RowAxis | None:
        """Returns where an output has its rows, or None if the node does not keep them whole."""
        shape = self.info.shapes[output]
        found = [axis for axis, size in enumerate(shape) if self.batch in symbols_of(size)]
        if len(found) != 1:
            if UNKNOWN in symbols_of(*shape):
                raise NotInferableError
            return None
        axis = found[0]
        if op.operator in RESHAPING and 0 in rows:
            return self._reshaped(op.shape(), rows[0], shape, axis)
        if not rows:  # a value that is repeated for every row
            is_spread = op.operator in ("ConstantOfShape", "Expand", "Tile")
            return RowAxis(axis) if is_spread and divide_exactly(shape[axis], symbol(self.batch)) else None
        layouts = {(op.shape(index)[state.axis], state.outer) for index, state in rows.items()}
        size, outer = layouts.pop()
        return RowAxis(axis, outer) if size == shape[axis] and not layouts else None

    def _reshaped(self, before: Shape, rows: RowAxis, after: Shape, axis: int) -> RowAxis | None:
        outer = divide_exactly(math.prod(before[: rows.axis]) * rows.outer, math.prod(after[:axis]))
        inner = outer and divide_exactly(after[axis], outer * symbol(self.batch))
        return RowAxis(axis, outer) if inner and self.batch not in symbols_of(inner) else None

    def _if(self, op: OpView) -> list[RowState]:
        if condition := self.states.get(op.inputs[0]):
            reason = (
                condition if isinstance(condition, str) else f"{describe_node(op.node)} decides for the whole batch"
            )
            return [reason] * len(op.node.output)
        possible = possible_branches(op)
        for branch in possible:
            self.walk(branch)
        pairs = zip(possible[0].output, possible[-1].output, strict=True)
        return [_merge(self.states.get(a.name), self.states.get(b.name)) for a, b in pairs]

    def _loop(self, op: OpView) -> list[RowState]:
        body, count, skipped = op.attribute("body"), carried_count(op), 2 if op.operator == "Loop" else 0
        if self._row_indices.are_read_by(op):
            raise NotInferableError
        entering = [self.states.get(name) for name in op.inputs]
        for index, state in enumerate(entering[count:], count):
            axis = scan_axis(op, "input", index - count) % len(op.shape(index))
            if isinstance(state, RowAxis) and state.axis == axis:
                return [f"{describe_node(op.node)} works across the first axis"] * len(op.node.output)
            if isinstance(state, RowAxis):
                entering[index] = RowAxis(state.axis - (state.axis > axis), state.outer)
        self.states.update(zip((value.name for value in body.input), entering, strict=True))
        self.walk(body)
        leaving = [self.states.get(value.name) for value in body.output]
        if skipped and (leaving.pop(0) or any(entering[:skipped])):
            return [f"the batch as a whole may decide how often {describe_node(op.node)} runs"] * len(op.node.output)
        states = [_merge(a, b) for a, b in zip(entering[skipped:count], leaving, strict=False)]
        if mixed := [state for state in states if isinstance(state, str)]:
            return [mixed[0]] * len(op.node.output)  # the next iteration may carry it into any output
        for index, (state, name) in enumerate(list(zip(leaving, op.node.output, strict=True))[len(states) :]):
            axis = scan_axis(op, "output", index) % len(self.info.shapes[name])
            states.append(
                RowAxis(state.axis + (state.axis >= axis), state.outer) if isinstance(state, RowAxis) else state
            )
        return states


def _merge(a: RowState, b: RowState) -> RowState:
    """Returns the state of a tensor that comes from either of two branches or iterations."""
    if a != b and not isinstance(a, str) and not isinstance(b, str):
        raise NotInferableError
    return a if isinstance(a, str) else b
