"""Sends every row of every embedding table through the graph, since one token of 32,000 may be all that overflows."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx

from enginefleet.engine.onnx.fp16.calibration.executor import Array, NodeEdits, NodeResult
from enginefleet.engine.onnx.fp16.precision import SHAPE_READERS
from enginefleet.engine.onnx.graph.nodes import in_execution_order, key_of, names_read
from enginefleet.engine.onnx.graph.operator_families import DATA_MOVEMENT, PRODUCTS
from enginefleet.engine.onnx.inputs.graph_hints import InputUsage
from enginefleet.engine.onnx.shapes.info import GraphInfo

RunRequest = Callable[[NodeEdits, float], Iterator[NodeResult]]
"""A function that runs one request with the given edits, until the given work is spent."""

_TOTAL_WORK, _MIN_REQUEST_WORK = 2e12, 2e9
_ENDS, _SUSPECTS = 256, 1024  # vocabularies keep their special tokens at either end
_OUTLIERS, _MASK_FILL = 12, 1e9
_NOT_WEIGHTS = (onnx.TensorProto.BOOL, onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class _EmbeddingTable:
    """The queue of one table's rows that are still to be sent, and the activations seen for each row."""

    def __init__(self, rows: int) -> None:
        self.peaks = np.zeros(rows, np.float32)
        """The largest activation that each row led to."""
        self.ratios = np.zeros(rows)
        """Each row's largest ratio to the median of its request, in any tensor."""
        self.last: Array = np.zeros(0, int)
        """The indices of the latest request."""
        self._queue: Array = np.zeros(0, int)
        self._sent = 0

    @property
    def requests_left(self) -> int:
        return max(math.ceil((len(self._queue) - self._sent) / self.last.size), 0) if self.last.size else 0

    def enqueue(self, *, only_suspects: bool) -> None:
        """Queues the suspect rows, and then the others unless `only_suspects` is set.

        Each group is shuffled, since special tokens are neighbours in a table but not in a text.
        """
        rows, random = np.arange(len(self.peaks)), np.random.default_rng(0)
        parts = [self.outliers(_OUTLIERS), [*rows[:_ENDS], *rows[-_ENDS:]], self.outliers(_SUSPECTS)]
        shuffled = [random.permutation(part) for part in parts]
        queue = np.concatenate(shuffled if only_suspects else [*shuffled, random.permutation(rows)])
        self._queue, self._sent = queue[np.sort(np.unique(queue, return_index=True)[1])], 0

    def next_indices(self, table: Array, own: Array) -> Array:
        """Returns the next rows of the queue, in the shape of the indices that the graph computed."""
        if not self._queue.size:
            others = tuple(range(1, table.ndim))
            self.peaks[:] = np.nan_to_num(np.maximum(table.max(others), -table.min(others).astype(float)), posinf=0)
            self.enqueue(only_suspects=False)
        self.last = self._queue[(self._sent + np.arange(own.size)) % len(self._queue)].reshape(own.shape)
        self._sent += own.size
        return self.last.astype(own.dtype)

    def record(self, peaks: Array | None) -> None:
        if peaks is not None:
            # An attention mask's fill value is equally large at every token, and would hide their differences.
            np.fmax.at(self.peaks, self.last.ravel(), np.where(peaks < _MASK_FILL, peaks, 0))
            np.fmax.at(self.ratios, self.last.ravel(), peaks.astype(float) / max(float(np.median(peaks)), 1e-6))

    def outliers(self, count: int) -> list[int]:
        """Returns the rows with the highest peaks and those with the highest ratios, interleaved."""
        ranked = [np.argsort(-scores, kind="stable")[:count] for scores in (self.peaks, self.ratios)]
        return list(dict.fromkeys(np.stack(ranked, axis=1).ravel().tolist()))


def find_tables(model: onnx.ModelProto, info: GraphInfo, uses: InputUsage) -> dict[str, int]:
    """Returns the row count for the key of each Gather that reads weights at indices computed from the inputs."""
    from_values, tables = {value.name for value in model.graph.input}, {}
    for node in in_execution_order(model.graph):
        if node.op_type not in SHAPE_READERS and not from_values.isdisjoint(names_read(node)):
            from_values.update(node.output)
            if (rows := uses.table_rows(node)) and info.element_type(node.input[0]) not in _NOT_WEIGHTS:
                tables[key_of(node)] = rows
    return tables


def outlier_rows(sizes: Mapping[str, int], run: RunRequest) -> dict[str, list[int]]:
    """Returns the rows of each table that lead to the largest activations.

    If the work budget is too small for all, every row goes through the first layers, and the suspects through all.
    """
    tables = {key: _EmbeddingTable(rows) for key, rows in sizes.items()}
    full_run = _send(tables, run, _TOTAL_WORK / 8)
    if _requests_left(tables) * full_run <= _TOTAL_WORK:
        _send_the_rest(tables, run, _TOTAL_WORK, full_run)
    else:
        _send_the_rest(tables, run, _TOTAL_WORK * 3 / 4, min(full_run, _MIN_REQUEST_WORK))
        for table in tables.values():
            table.enqueue(only_suspects=True)
        _send_the_rest(tables, run, _TOTAL_WORK / 4, full_run)
    return {key: table.outliers(_OUTLIERS) for key, table in tables.items()}


def _send_the_rest(tables: Mapping[str, _EmbeddingTable], run: RunRequest, work: float, least_share: float) -> None:
    while (left := _requests_left(tables)) and work > 0:
        work -= _send(tables, run, max(work / left, least_share))
        if _requests_left(tables) >= left:  # the request did not get as far as the table
            return


def _requests_left(tables: Mapping[str, _EmbeddingTable]) -> int:
    return max(table.requests_left for table in tables.values())


def _send(tables: Mapping[str, _EmbeddingTable], run: RunRequest, max_work: float) -> int:
    """Runs one request with the next rows of each table, and returns the work that it took."""
    edits = NodeEdits(indices={key: table.next_indices for key, table in tables.items()})
    work, sources_of = 0, dict[str, frozenset[str]]()
    for result in run(edits, max_work):
        work += result.work
        node, key = result.node, key_of(result.node)
        if node.op_type in SHAPE_READERS:
            continue
        sources = frozenset({key} & tables.keys()).union(*(sources_of.get(name, ()) for name in node.input))
        sources_of.update(dict.fromkeys(node.output, sources))
        is_informative = (
            key in tables or node.op_type in PRODUCTS or (len(sources) < 3 and node.op_type not in DATA_MOVEMENT)
        )
        if is_informative and key and result.outputs[key].dtype.kind == "f":
            shapes = {tables[source].last.shape for source in sources}
            peaks = {shape: _token_peaks(result.outputs[key], shape) for shape in shapes}
            for source in sources:
                tables[source].record(peaks[tables[source].last.shape])
    return work


def _token_peaks(tensor: Array, tokens: tuple[int, ...]) -> Array | None:
    """Returns the largest magnitude at each token, or None if the tensor has no axes that match the tokens' shape."""
    for sizes in ([size for size in tokens if size > 1], [math.prod(tokens)]):
        axes: list[int] = []
        for size in sizes:
            axes += [axis for axis, own in enumerate(tensor.shape) if own == size and axis not in axes][:1]
        if len(axes) == len(sizes) and tensor.size:
            others = tuple(axis for axis in range(tensor.ndim) if axis not in axes)
            peaks: Array = np.maximum(tensor.max(others, keepdims=True), -tensor.min(others, keepdims=True))
            return np.nan_to_num(peaks.transpose([*axes, *others]).ravel(), posinf=0)
    return None
