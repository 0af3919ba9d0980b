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

    def note(self, step: OpView) -> bool:
        """Whether the node makes or hands on row numbers."""
        output = step.node.output[0]
        if self._gives_positions(step):
            self._positions.add(output)
        if step.facts.element_type(output) not in FLOATS and (numbering := self._after(step)):
            self._of[output] = numbering
        return output in self._of

    def has(self, name: str) -> bool:
        return name in self._of

    def are_read_by(self, step: OpView) -> bool:
        return any(map(self.has, step.inputs))

    def picks_own_rows(self, step: OpView, axis: int) -> bool:
        """`axis` is where the first input has its rows."""
        if step.operator not in ("Gather", "GatherND") or step.inputs[0] in self._of:
            return False
        indices, rows = self._of[step.inputs[1]], step.shape()[axis]
        if rows != symbol(self._batch) * indices.stride or least(indices.stride - indices.spread) < 1:
            return False
        if step.operator == "Gather":
            return axis == step.axis() and not indices.is_first_column
        return axis == 0 and indices.is_first_column and not step.attribute("batch_dims")

    def _gives_positions(self, step: OpView) -> bool:
        if step.operator == "Range":
            start = step.facts.value(step.inputs[0])
            return start is not None and least(start.item()) >= 0
        return step.operator in ("ArgMax", "ArgMin") or (
            step.operator in _KEEPING and step.inputs[0] in self._positions
        )

    def _after(self, step: OpView) -> RowIndex | None:
        values = [step.facts.value(name) for name in step.inputs]
        if step.operator == "Range":
            given = [value if value is None else value.item() for value in values]
            return RowIndex() if given == [0, symbol(self._batch), 1] else None
        numbered = [index for index, name in enumerate(step.inputs) if name in self._of]
        if len(numbered) != 1 or (numbering := self._of[step.inputs[numbered[0]]]).is_first_column:
            return None
        if numbered == [0] and step.operator in _KEEPING:
            return numbering
        if numbered == [0] and step.operator == "Concat" and step.axis() == len(step.shape()) - 1:
            return replace(numbering, is_first_column=True) if step.shape()[-1] == 1 else None
        other, value = step.inputs[numbered[0] - 1], values[numbered[0] - 1]
        if step.operator == "Mul" and value is not None and value.size == 1 and least(factor := value.item()) >= 1:
            is_free = self._batch not in symbols_of(factor)
            return RowIndex(numbering.stride * factor, numbering.spread * factor) if is_free else None
        if step.operator == "Add" and other in self._positions and other in step.facts.tops:
            return replace(numbering, spread=numbering.spread + step.facts.tops[other])
        return None
