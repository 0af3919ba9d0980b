"""Runs the float graph on the calibrating rows, and measures each layer's input and its share of the work."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, shapes_of
from enginefleet.engine.onnx.fp16.calibration.executor import Array, ChunkedExecutor, UnrunnableError
from enginefleet.engine.onnx.fp16.calibration.overflow import OverflowMonitor
from enginefleet.engine.onnx.graph.nodes import constants_of, key_of, operator
from enginefleet.engine.onnx.graph.operator_families import PRODUCTS
from enginefleet.engine.onnx.inputs.padding import real_tokens, token_masks
from enginefleet.engine.onnx.qdq.layers import Layer

# The upper bits of a float's magnitude are its bin. That gives 32 bins to each doubling, whatever the range is.
_BIN_SHIFT = 18
_BIN_EDGES = (np.arange(0x7F800000 >> _BIN_SHIFT, dtype=np.uint32) << _BIN_SHIFT).view(np.float32).astype(np.float64)
_INT8_STEPS = 127
_MOST_CLIPPING = 32 * 5  # bins
_MOST_WORK = 3e12  # multiplications


class Magnitudes:
    """A histogram of the magnitudes in one tensor."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_BIN_EDGES) - 1, np.int64)

    def add(self, values: Array) -> None:
        magnitudes = np.abs(values[values != 0], dtype=np.float32)
        bins = np.bincount(magnitudes.view(np.uint32) >> _BIN_SHIFT, minlength=len(self._counts))
        self._counts += bins[: len(self._counts)]  # without infinities

    @property
    def largest(self) -> float:
        return float(_BIN_EDGES[self._end]) if self._counts.any() else 0

    @property
    def best_for_int8(self) -> float:
        """The range at which rounding the values inside it and clipping the others give the least squared error."""
        if not self._counts.any():
            return 0
        counts, values = self._counts[: self._end], _BIN_EDGES[1 : self._end + 1]
        ranges = values[-_MOST_CLIPPING:, np.newaxis]
        rounding = np.minimum(values**2, (ranges / _INT8_STEPS) ** 2 / 12)
        errors: NDArray[np.float64] = np.where(values > ranges, (values - ranges) ** 2, rounding) @ counts
        return float(ranges[errors.argmin(), 0])

    @property
    def _end(self) -> int:
        return int(np.flatnonzero(self._counts)[-1]) + 1


@dataclass(frozen=True)
class Observations:
    """What the calibrating rows showed."""

    inputs: list[Magnitudes]
    """For each layer, the magnitudes of its input, without padding."""
    shares: list[float]
    """For each layer, its share of all multiplications with weights, including those that cannot be quantized."""
    work: float
    """The multiplications of an average request."""
    overflowing: set[str]
    """The tensors that exceed FP16's range."""


def observe(model: onnx.ModelProto, layers: Sequence[Layer], requests: Iterable[Arrays]) -> Observations:
    """Runs as many of the requests as a CPU does in a few minutes, and holds only a few tensors at a time."""
    executor, monitor, by_key = ChunkedExecutor(model), OverflowMonitor(), {layer.key: layer for layer in layers}
    weights = {name for name, tensor in constants_of(model).items() if len(tensor.dims) > 1}
    inputs = {layer.node.input[0]: Magnitudes() for layer in layers}
    with_weights: dict[str, float] = defaultdict(float)
    work, count = 0, 0
    for request in requests:
        masks = token_masks(request)
        for name in request.keys() & inputs.keys():
            inputs[name].add(_unpadded(request[name], masks))
        try:
            for result in executor.run(request):
                monitor.record(result, headroom=1)
                work += result.work
                for name in result.outputs.keys() & inputs.keys():
                    inputs[name].add(_unpadded(result.outputs[name], masks))
                if layer := by_key.get(key := key_of(result.node)):
                    with_weights[key] += (
                        result.outputs[key].size * math.prod(layer.weight_shape) / layer.output_channels
                    )
                elif operator(result.node) in PRODUCTS and not weights.isdisjoint(result.node.input):
                    with_weights[key] += result.work
        except UnrunnableError as error:
            message = f"the original graph itself fails on samples of shapes {shapes_of(request)}: {error}"
            raise Failure(Reason.INVALID_SAMPLES, message) from error
        count += 1
        if work > _MOST_WORK:
            break
    total = sum(with_weights.values()) or 1
    shares = [with_weights[layer.key] / total for layer in layers]
    return Observations([inputs[layer.node.input[0]] for layer in layers], shares, work / count, monitor.near_overflow)


def _unpadded(values: Array, masks: Arrays) -> Array:
    if values.ndim == 2:  # an exporter may have joined the rows and the tokens for a Gemm
        masks = {name: mask.reshape(-1, 1) for name, mask in masks.items()}
        values = values[:, np.newaxis]
    real = real_tokens(masks, values.shape) if values.ndim == 3 else None
    return values if real is None else values[real]
