"""Follow `x[arange(batch), ...]`, in which each row picks from itself. Exporters build masks and pool tokens so."""

from dataclasses import dataclass, replace

from enginefleet.engine.onnx.graph.operator_families import RESHAPING
from enginefleet.engine.onnx.shapes.info import OpView
from enginefleet.engine.onnx.shapes.symbolic import Size, least, symbol, symbols_of
from enginefleet.engine.onnx.shapes.value_propagation import FLOATS

_KEEPING = RESHAPING | {"Cast", "Expand", "Identity", "Transpose"}


@dataclass(frozen=True)
class RowIndex:
    """A row's values are its number times `stride`, plus 0 to `spread`."""

    stride: Size = 1
    spread: Size = 0
    is_first_column: bool = False
    """Only the first values along the last axis are so."""


class RowIndexTracker:
    def __init__(self, batch: str) -> None:
        self._batch = batch
        self._of: dict[str, RowIndex] = {}
        self._positions: set[str] = set()  # from 0 to their top, whatever a client sends

    def note(self, op: OpView) -> bool:
        """Whether the node makes or hands on row numbers."""
        output = op.node.output[0]
        if self._gives_positions(op):
            self._positions.add(output)
        if op.info.element_type(output) not in FLOATS and (row_index := self._after(op)):
            self._of[output] = row_index
        return output in self._of

    def has(self, name: str) -> bool:
        return name in self._of

    def are_read_by(self, op: OpView) -> bool:
        return any(map(self.has, op.inputs))

    def picks_own_rows(self, op: OpView, axis: int) -> bool:
        """`axis` is where the first input has its rows."""
        if op.operator not in ("Gather", "GatherND") or op.inputs[0] in self._of:
            return False
        indices, rows = self._of[op.inputs[1]], op.shape()[axis]
        if rows != symbol(self._batch) * indices.stride or least(indices.stride - indices.spread) < 1:
            return False
        if op.operator == "Gather":
            return axis == op.axis() and not indices.is_first_column
        return axis == 0 and indices.is_first_column and not op.attribute("batch_dims")

    def _gives_positions(self, op: OpView) -> bool:
        if op.operator == "Range":
            start = op.info.value(op.inputs[0])
            return start is not None and least(start.item()) >= 0
        return op.operator in ("ArgMax", "ArgMin") or (op.operator in _KEEPING and op.inputs[0] in self._positions)

    def _after(self, op: OpView) -> RowIndex | None:
        values = [op.info.value(name) for name in op.inputs]
        if op.operator == "Range":
            given = [value if value is None else value.item() for value in values]
            return RowIndex() if given == [0, symbol(self._batch), 1] else None
        numbered = [index for index, name in enumerate(op.inputs) if name in self._of]
        if len(numbered) != 1 or (row_index := self._of[op.inputs[numbered[0]]]).is_first_column:
            return None
        if numbered == [0] and op.operator in _KEEPING:
            return row_index
        if numbered == [0] and op.operator == "Concat" and op.axis() == len(op.shape()) - 1:
            return replace(row_index, is_first_column=True) if op.shape()[-1] == 1 else None
        other, value = op.inputs[numbered[0] - 1], values[numbered[0] - 1]
        if op.operator == "Mul" and value is not None and value.size == 1 and least(factor := value.item()) >= 1:
            is_free = self._batch not in symbols_of(factor)
            return RowIndex(row_index.stride * factor, row_index.spread * factor) if is_free else None
        if op.operator == "Add" and other in self._positions and other in op.info.upper_bounds:
            return replace(row_index, spread=row_index.spread + op.info.upper_bounds[other])
        return None
