"""Inputs to verify an engine with: the user's own, or seeded ones that the graph can take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.build import SampleTensor
from enginefleet.api.network import Tensor
from enginefleet.engine.graph import ONNX_TYPES
from enginefleet.engine.profiles import ResolvedProfile, fits

Arrays = dict[str, NDArray[Any]]

_KEEP_VALUES = {
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


@dataclass(frozen=True)
class Case:
    label: str
    inputs: Arrays


class Sampler:
    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[Tensor], samples: Sequence[Mapping[str, SampleTensor]]
    ) -> None:
        self._types = {t.name: onnx.helper.tensor_dtype_to_np_dtype(ONNX_TYPES[t.datatype]) for t in inputs}
        self._table_rows = {tensor.name: _smallest_table(model.graph, tensor.name) for tensor in inputs}
        self._samples = [
            {name: np.reshape(t.data, t.shape).astype(self._types[name]) for name, t in sample.items()}
            for sample in samples
        ]

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    def cases(self, profiles: Sequence[ResolvedProfile]) -> Iterator[Case]:
        """Each profile's smallest, usual and largest shapes, then each sample that fits as it is."""
        seen = []
        for index, profile in enumerate(profiles):
            for corner in ("min", "opt", "max"):
                shapes = {name: getattr(shape_range, corner) for name, shape_range in profile.items()}
                if shapes not in seen:
                    seen.append(shapes)
                    yield Case(f"the {corner} shapes of profile {index}", self.at(shapes))
        for index, sample in enumerate(self._samples):
            if any(fits({name: array.shape for name, array in sample.items()}, p) for p in profiles):
                yield Case(f"sample {index}", sample)

    def at(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        if self._samples:
            return {name: self._tiled(name, shape) for name, shape in shapes.items()}
        return self.seeded_at(shapes)

    def seeded_at(self, shapes: Mapping[str, Sequence[int]]) -> Arrays:
        random = np.random.default_rng(0)
        return {name: self._seeded(name, shape, random).astype(self._types[name]) for name, shape in shapes.items()}

    def _tiled(self, name: str, shape: Sequence[int]) -> NDArray[Any]:
        def wrapped(array: NDArray[Any]) -> NDArray[Any]:
            sizes = [len(array), *shape[1:]]
            return array[np.ix_(*(np.arange(want) % have for want, have in zip(sizes, array.shape, strict=True)))]

        rows = np.concatenate([wrapped(sample[name]) for sample in self._samples])
        return rows[np.arange(shape[0]) % len(rows)]

    def _seeded(self, name: str, shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
        kind, rows = self._types[name], self._table_rows[name]
        if "mask" in name.lower() or kind == np.bool_:
            return _padded_mask(shape, random)
        if not np.issubdtype(kind, np.integer):
            return random.standard_normal(shape, dtype=np.float32)
        if "position" in name.lower():
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if rows:
            return random.integers(0, rows, shape)
        if kind.itemsize == 1:  # pixels or quantized values
            return random.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, endpoint=True)
        return np.ones(shape)  # valid as an index, a length, a count or a divisor


def _padded_mask(shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
    """Ones, then padding, as a tokenizer makes them. A row of zeros would make attention meaningless."""
    width = shape[-1]
    lengths = random.integers((width + 1) // 2, width, (*shape[:-1], 1), endpoint=True)
    return np.arange(width) < lengths


def _smallest_table(graph: onnx.GraphProto, name: str) -> int | None:
    """The size of the smallest embedding table that this input indexes."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    tables |= {n.output[0]: n.attribute[0].t.dims for n in graph.node if n.op_type == "Constant"}
    aliases, sizes = {name}, []
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        elif node.op_type == "Gather" and node.input[1] in aliases and tables.get(node.input[0]):
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            sizes.append(tables[node.input[0]][axis])
    return min(sizes, default=None)
