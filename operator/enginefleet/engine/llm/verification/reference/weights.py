"""Reads the tensors of safetensors files as FP32, one slice at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.verification.reference import NoReferenceError

Floats = NDArray[np.float32]

SLICE_VALUES = 1 << 23
_FP8 = "F8_E4M3"
_STORED = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", _FP8: "u1"}
_FP8_BLOCK = 128


@dataclass(frozen=True)
class _StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class SafetensorsReader:
    """Reads tensors by name. It avoids mmap, since mapped pages would count against the build's memory limit."""

    def __init__(self, directory: Path, names: Sequence[str]) -> None:
        self._tensors: dict[str, _StoredTensor] = {}
        for file in names:
            header, start = files.read_header(directory, file)
            for name, entry in header.items():
                offset, shape = start + entry["data_offsets"][0], tuple(entry["shape"])
                self._tensors[name] = _StoredTensor(directory / file, offset, entry["dtype"], shape)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(tensor.shape) for name, tensor in self._tensors.items()}

    def whole(self, name: str) -> Floats:
        tensor = self._find(name)
        return _read(tensor, 0, math.prod(tensor.shape)).reshape(tensor.shape)

    def look_up(self, name: str, rows: Sequence[int]) -> Floats:
        found = {row: self._rows(name, row, row + 1)[0] for row in set(rows)}
        return np.stack([found[row] for row in rows])

    def project(self, inputs: Floats, name: str) -> Floats:
        """Multiplies the inputs by the transpose of the named matrix, whose shape is [outputs, inputs]."""
        rows, columns = self._find(name).shape
        outputs, step = np.empty((len(inputs), rows), np.float32), max(SLICE_VALUES // columns, 1)
        for start in range(0, rows, step):
            outputs[:, start : start + step] = inputs @ self._rows(name, start, min(start + step, rows)).T
        return outputs

    def _rows(self, name: str, start: int, stop: int) -> Floats:
        tensor = self._find(name)
        rows, columns = tensor.shape
        if stop > rows:
            raise NoReferenceError(f"{name} has {rows} rows, and the prompts need {stop}")
        values = _read(tensor, start * columns, (stop - start) * columns).reshape(-1, columns)
        if tensor.dtype == _FP8:
            values *= self._scales(name, np.arange(start, stop))
        return values

    def _scales(self, name: str, wanted: NDArray[np.int_]) -> Floats:
        """Returns the FP8 scales of the wanted rows, which are stored per matrix, per row or per block."""
        rows, columns = self._find(name).shape
        scales = self.whole(f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale")
        if scales.size in (1, rows):
            return np.broadcast_to(scales.reshape(-1, 1), (rows, 1))[wanted]
        blocks = scales.reshape(math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK))
        return blocks[wanted // _FP8_BLOCK].repeat(_FP8_BLOCK, axis=1)[:, :columns]

    def _find(self, name: str) -> _StoredTensor:
        if not (tensor := self._tensors.get(name)):
            raise NoReferenceError(f"the reference looks for {name}, which the checkpoint lacks")
        if tensor.dtype not in _STORED:
            raise NoReferenceError(f"the reference does not read {tensor.dtype}, the type of {name}")
        return tensor


def _read(tensor: _StoredTensor, first: int, count: int) -> Floats:
    stored = np.dtype(_STORED[tensor.dtype])
    values = np.fromfile(tensor.path, stored, count, offset=tensor.offset + first * stored.itemsize)
    if tensor.dtype == "BF16":
        widened: NDArray[np.uint32] = np.left_shift(values, 16, dtype=np.uint32)
        return widened.view(np.float32)
    if tensor.dtype == _FP8:  # apart from the sign's position, its bits are those of an FP16 256 times smaller
        wide = values.astype(np.uint16)
        return ((wide & 0x80) << 8 | (wide & 0x7F) << 7).view(np.float16).astype(np.float32) * np.float32(256)
    return values.astype(np.float32, copy=False)
