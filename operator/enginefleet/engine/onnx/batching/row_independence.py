"""Whether the graph shows that each row of a batch is answered from that row alone.

The rows are followed from the inputs' first axis to the outputs'. What is not known to keep them apart mixes them.
"""

import math
from dataclasses import dataclass

import onnx

from enginefleet.engine.onnx.batching.operator_axes import mixes_along
from enginefleet.engine.onnx.batching.row_indices import RowIndexTracker
from enginefleet.engine.onnx.graph.nodes import describe_node
from enginefleet.engine.onnx.graph.operator_families import (
    RESHAPING,
)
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
    """Where a tensor has its rows. A reshape may have merged them with other axes, `outer` of which come first."""

    axis: int = 0
    outer: Size = 1


# Rows; or why they have been mixed; or None, for a tensor that is the same whatever the batch holds.
RowState = RowAxis | str | None

# The input that gives a shape, and so may hold the number of rows.
_SHAPE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Slice": 2, "Tile": 1}


def why_rows_mix(model: onnx.ModelProto, axes: InputAxes) -> str | None:
    firsts = {name: name_of(shape[0]) for name, shape in axes.shapes.items()}
    if not firsts:
        return "the model has no inputs"
    for name, first in firsts.items():
        if not first:
            return f"input {name!r} has no batch axis: its first is fixed, or follows from other axes"
    batch, *others = dict.fromkeys(filter(None, firsts.values()))
    joined = dict.fromkeys(others, symbol(batch))
    shapes = {name: tuple(substitute(size, joined) for size in shape) for name, shape in axes.shapes.items()}
    for name, shape in shapes.items():
        if batch in symbols_of(*shape[1:]):
            return f"another axis of input {name!r} must grow with the first"

    tracker = _RowTracker(infer_shapes(model, axes.info.types, shapes) if others else axes.info, batch)
    tracker.places = dict.fromkeys(shapes, RowAxis())
    tracker.walk(model.graph)
    for output in model.graph.output:
        if isinstance(place := tracker.places.get(output.name), str):
            return place
        if place != RowAxis() or name_of(tracker.info.shapes[output.name][0]) != batch:
            return f"output {output.name!r} does not have one row for each row of the inputs"
    return None


class _RowTracker:
    def __init__(self, info: GraphInfo, batch: str) -> None:
        self.info, self.batch = info, batch
        self.places: dict[str, RowState] = {}
        self._row_indices = RowIndexTracker(batch)

    def walk(self, graph: onnx.GraphProto) -> None:
        for node in graph.node:
            op = OpView(node, self.info)
            rule = {"If": self._if, "Loop": self._loop, "Scan": self._loop}.get(op.operator, self._plain)
            try:
                places = rule(op)
            except INFERENCE_ERRORS:
                places = [f"it is not known whether {describe_node(node)} keeps the rows apart"] * len(node.output)
            self.places.update((name, place) for name, place in zip(node.output, places, strict=True) if name)
        for name in filter(self._row_indices.has, (value.name for value in graph.output)):
            self.places[name] = f"{name!r} tells a row's place in the batch"

    def _plain(self, op: OpView) -> list[RowState]:
        count = len(op.node.output)
        places = {index: place for index, name in enumerate(op.inputs) if (place := self.places.get(name))}
        if op.operator == "CastLike":
            places.pop(1, None)
        makes_row_indices = self._row_indices.note(op)
        if makes_row_indices and op.operator == "Range":
            return [RowAxis()]
        if not places:
            return [None] * count
        if (symbols := self._symbols_in(op.node.output[0])) is not None:
            counted = f"the number of rows enters the answer, through {describe_node(op.node)}"
            return [counted if self.batch in symbols else None] * count
        if (index := _SHAPE_INPUT.get(op.operator, -1)) in places and self._symbols_in(op.inputs[index]):
            del places[index]
        if mixed := [place for place in places.values() if isinstance(place, str)]:
            return [mixed[0]] * count
        rows = {index: place for index, place in places.items() if isinstance(place, RowAxis)}
        if self._row_indices.are_read_by(op) and not makes_row_indices:
            data = rows.pop(0, None)
            if not (data and data.outer == 1 and self._row_indices.picks_own_rows(op, data.axis)):
                return [f"a row's place in the batch enters the answer, through {describe_node(op.node)}"] * count
        is_crossing = any(mixes_along(op, index, place.axis) for index, place in rows.items())
        crossed = f"{describe_node(op.node)} works across the first axis"
        return [
            None if not name else crossed if is_crossing else self._follow(op, rows, name) or crossed
            for name in op.node.output
        ]

    def _symbols_in(self, name: str) -> frozenset[str] | None:
        """What a tensor's values follow from, if that is the inputs' shapes alone."""
        values = self.info.values.get(name)
        return None if values is None or UNKNOWN in (symbols := symbols_of(*values.flat)) else symbols

    def _follow(self, op: OpView, rows: dict[int, RowAxis], output: str) -> RowAxis | None:
        shape = self.info.shapes[output]
        found = [axis for axis, size in enumerate(shape) if self.batch in symbols_of(size)]
        if len(found) != 1:
            if UNKNOWN in symbols_of(*shape):
                raise NotInferableError
            return None
        axis = found[0]
        if op.operator in RESHAPING and 0 in rows:
            return self._reshaped(op.shape(), rows[0], shape, axis)
        if not rows:  # one value, spread over the batch
            is_spread = op.operator in ("ConstantOfShape", "Expand", "Tile")
            return RowAxis(axis) if is_spread and divide_exactly(shape[axis], symbol(self.batch)) else None
        layouts = {(op.shape(index)[place.axis], place.outer) for index, place in rows.items()}
        size, outer = layouts.pop()
        return RowAxis(axis, outer) if size == shape[axis] and not layouts else None

    def _reshaped(self, before: Shape, rows: RowAxis, after: Shape, axis: int) -> RowAxis | None:
        outer = divide_exactly(math.prod(before[: rows.axis]) * rows.outer, math.prod(after[:axis]))
        inner = outer and divide_exactly(after[axis], outer * symbol(self.batch))
        return RowAxis(axis, outer) if inner and self.batch not in symbols_of(inner) else None

    def _if(self, op: OpView) -> list[RowState]:
        if condition := self.places.get(op.inputs[0]):
            reason = (
                condition if isinstance(condition, str) else f"{describe_node(op.node)} decides for the whole batch"
            )
            return [reason] * len(op.node.output)
        possible = possible_branches(op)
        for branch in possible:
            self.walk(branch)
        pairs = zip(possible[0].output, possible[-1].output, strict=True)
        return [_agreed(self.places.get(a.name), self.places.get(b.name)) for a, b in pairs]

    def _loop(self, op: OpView) -> list[RowState]:
        body, count, skipped = op.attribute("body"), carried_count(op), 2 if op.operator == "Loop" else 0
        if self._row_indices.are_read_by(op):
            raise NotInferableError
        entering = [self.places.get(name) for name in op.inputs]
        for index, place in enumerate(entering[count:], count):
            axis = scan_axis(op, "input", index - count) % len(op.shape(index))
            if isinstance(place, RowAxis) and place.axis == axis:
                return [f"{describe_node(op.node)} works across the first axis"] * len(op.node.output)
            if isinstance(place, RowAxis):
                entering[index] = RowAxis(place.axis - (place.axis > axis), place.outer)
        self.places.update(zip((value.name for value in body.input), entering, strict=True))
        self.walk(body)
        leaving = [self.places.get(value.name) for value in body.output]
        if skipped and (leaving.pop(0) or any(entering[:skipped])):
            return [f"the batch as a whole may decide how often {describe_node(op.node)} runs"] * len(op.node.output)
        places = [_agreed(a, b) for a, b in zip(entering[skipped:count], leaving, strict=False)]
        if mixed := [place for place in places if isinstance(place, str)]:
            return [mixed[0]] * len(op.node.output)  # the next round may carry it anywhere
        for index, (place, name) in enumerate(list(zip(leaving, op.node.output, strict=True))[len(places) :]):
            axis = scan_axis(op, "output", index) % len(self.info.shapes[name])
            places.append(
                RowAxis(place.axis + (place.axis >= axis), place.outer) if isinstance(place, RowAxis) else place
            )
        return places


def _agreed(a: RowState, b: RowState) -> RowState:
    if a != b and not isinstance(a, str) and not isinstance(b, str):
        raise NotInferableError
    return a if isinstance(a, str) else b
