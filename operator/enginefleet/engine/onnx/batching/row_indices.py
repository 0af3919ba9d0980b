"""Recognizes `x[arange(batch), ...]`, in which each row reads only itself. Exporters use it for masks and pooling."""

from dataclasses import dataclass, replace

from enginefleet.engine.onnx.graph.operator_families import RESHAPING
from enginefleet.engine.onnx.shapes.info import OpView
from enginefleet.engine.onnx.shapes.symbolic import Size, least, symbol, symbols_of
from enginefleet.engine.onnx.shapes.value_propagation import FLOATS

_VALUE_PRESERVING = RESHAPING | {"Cast", "Expand", "Identity", "Transpose"}


@dataclass(frozen=True)
class RowIndex:
    """A tensor whose values in each row are the row's index times `stride`, plus 0 to `max_offset`."""

    stride: Size = 1
    max_offset: Size = 0
    is_first_column: bool = False
    """Whether that holds only for the first value along the last axis, as in GatherND's coordinates."""


class RowIndexTracker:
    """Tracks the tensors that hold row indices, as the nodes are visited in order."""

    def __init__(self, batch: str) -> None:
        self._batch = batch
        self._indices: dict[str, RowIndex] = {}
        self._positions: set[str] = set()  # tensors that stay between 0 and their upper bound, whatever a client sends

    def visit(self, op: OpView) -> bool:
        """Records the node's output, and returns whether it holds row indices."""
        output = op.node.output[0]
        if self._gives_positions(op):
            self._positions.add(output)
        if op.info.element_type(output) not in FLOATS and (row_index := self._output_index(op)):
            self._indices[output] = row_index
        return output in self._indices

    def has(self, name: str) -> bool:
        return name in self._indices

    def are_read_by(self, op: OpView) -> bool:
        return any(map(self.has, op.inputs))

    def picks_own_rows(self, op: OpView, axis: int) -> bool:
        """Whether the node is a gather in which each row reads only itself. `axis` is the data's batch axis."""
        if op.operator not in ("Gather", "GatherND") or op.inputs[0] in self._indices:
            return False
        indices, rows = self._indices[op.inputs[1]], op.shape()[axis]
        if rows != symbol(self._batch) * indices.stride or least(indices.stride - indices.max_offset) < 1:
            return False
        if op.operator == "Gather":
            return axis == op.axis() and not indices.is_first_column
        return axis == 0 and indices.is_first_column and not op.attribute("batch_dims")

    def _gives_positions(self, op: OpView) -> bool:
        if op.operator == "Range":
            start = op.info.value(op.inputs[0])
            return start is not None and least(start.item()) >= 0
        return op.operator in ("ArgMax", "ArgMin") or (
            op.operator in _VALUE_PRESERVING and op.inputs[0] in self._positions
        )

    def _output_index(self, op: OpView) -> RowIndex | None:
        values = [op.info.value(name) for name in op.inputs]
        if op.operator == "Range":
            given = [value if value is None else value.item() for value in values]
            return RowIndex() if given == [0, symbol(self._batch), 1] else None
        indexed = [index for index, name in enumerate(op.inputs) if name in self._indices]
        if len(indexed) != 1 or (row_index := self._indices[op.inputs[indexed[0]]]).is_first_column:
            return None
        if indexed == [0] and op.operator in _VALUE_PRESERVING:
            return row_index
        if indexed == [0] and op.operator == "Concat" and op.axis() == len(op.shape()) - 1:
            return replace(row_index, is_first_column=True) if op.shape()[-1] == 1 else None
        other, value = op.inputs[indexed[0] - 1], values[indexed[0] - 1]
        if op.operator == "Mul" and value is not None and value.size == 1 and least(factor := value.item()) >= 1:
            is_free = self._batch not in symbols_of(factor)
            return RowIndex(row_index.stride * factor, row_index.max_offset * factor) if is_free else None
        if op.operator == "Add" and other in self._positions and other in op.info.upper_bounds:
            return replace(row_index, max_offset=row_index.max_offset + op.info.upper_bounds[other])
        return None
