"""Keeps a model's large tensors on disk, so that memory holds only the graph and one tensor at a time.

A tensor on disk is ONNX external data whose location is an absolute path.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.loading import all_tensors, read_graph

_LARGEST_INLINE = 1024  # values; shape inference and TensorRT's parser must see the small ones
_LARGEST_INLINE_BIAS = 1 << 18  # quantized biases and their scales are rewritten in memory
_CHUNK_BYTES = 16 << 20
_ALIGNMENT = 64


def load_structure(path: Path, spill: Path) -> onnx.ModelProto:
    """Reads a model, and moves the large tensors that are stored inside its file to the file `spill`."""
    model = read_graph(path)
    with spill.absolute().open("wb") as file:
        for tensor in all_tensors(model):
            try:
                _move_to_disk_or_memory(tensor, path.parent, file)
            except (KeyError, TypeError, ValueError) as error:
                raise Failure(Reason.CORRUPT_ONNX, f"tensor {tensor.name!r} cannot be read: {error}") from error
    # Protobuf gives no memory back while any part of a message lives.
    return onnx.ModelProto.FromString(model.SerializeToString())


def _move_to_disk_or_memory(tensor: onnx.TensorProto, directory: Path, spill: IO[bytes]) -> None:
    """Puts a large tensor on disk and a small one in memory, and checks that its data fits its shape."""
    is_matrix, count = len(tensor.dims) > 1 and tensor.data_type != onnx.TensorProto.INT32, math.prod(tensor.dims)
    is_large = count > (_LARGEST_INLINE if is_matrix else _LARGEST_INLINE_BIAS)
    if is_on_disk(tensor):
        location, offset, length = _extent(tensor)
        _set_external_data(tensor, str(directory.absolute() / location), offset, length)
        if not is_large:
            tensor.raw_data = b"".join(_chunks(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    elif is_large and (tensor.HasField("raw_data") or tensor.data_type == onnx.TensorProto.FLOAT):
        offset, data = spill.tell(), tensor.raw_data if tensor.HasField("raw_data") else read(tensor).tobytes()
        tensor.ClearField("float_data")  # where older exporters put the values
        _set_external_data(tensor, spill.name, offset, spill.write(data))
    if not is_on_disk(tensor):
        read(tensor)
    elif (length := _extent(tensor)[2]) != 4 * count and tensor.data_type == onnx.TensorProto.FLOAT:
        raise ValueError(f"it has {length} bytes for {count} values")


def is_on_disk(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def read(tensor: onnx.TensorProto) -> NDArray[Any]:
    if is_on_disk(tensor):
        tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=b"".join(_chunks(tensor)))
    return onnx.numpy_helper.to_array(tensor)


def memory_mapped(tensor: onnx.TensorProto) -> NDArray[Any]:
    """Returns the tensor's values, mapped from disk where possible, so that they take memory only while in use."""
    kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if not is_on_disk(tensor) or (extent := _extent(tensor))[2] != math.prod(tensor.dims) * kind.itemsize:
        return read(tensor)
    values = np.memmap(extent[0], kind, "r", extent[1], tuple(tensor.dims))
    return np.require(values, requirements=["ALIGNED", "ENSUREARRAY"])


def peak(tensor: onnx.TensorProto) -> float:
    """Returns the largest finite magnitude in an FP32 tensor."""
    parts = (np.frombuffer(chunk, np.float32) for chunk in _chunks(tensor)) if is_on_disk(tensor) else [read(tensor)]
    return max((float(np.max(np.abs(part), initial=0, where=np.isfinite(part))) for part in parts), default=0)


def weights_beside(path: Path) -> Path:
    """Returns the path of the external data file that `save` writes for a model."""
    return path.with_name(f"{path.name}.weights")


def save(model: onnx.ModelProto, path: Path, halved: frozenset[str] = frozenset()) -> None:
    """Writes the model, with its large tensors in a file beside it. The FP32 tensors named in `halved` become FP16."""
    weights = weights_beside(path)
    with weights.open("wb") as file:
        for tensor in all_tensors(model):
            halve = tensor.name in halved
            if is_on_disk(tensor):
                _copy(tensor, file, weights.name, halve)
            elif halve:
                tensor.CopyFrom(onnx.numpy_helper.from_array(read(tensor).astype(np.float16), tensor.name))
    if not weights.stat().st_size:
        weights.unlink()
    path.write_bytes(model.SerializeToString())


def _copy(tensor: onnx.TensorProto, file: IO[bytes], location: str, halve: bool) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    for chunk in _chunks(tensor):
        file.write(np.frombuffer(chunk, np.float32).astype(np.float16).tobytes() if halve else chunk)
    _set_external_data(tensor, location, offset, file.tell() - offset)
    if halve:
        tensor.data_type = onnx.TensorProto.FLOAT16


def _chunks(tensor: onnx.TensorProto) -> Iterator[bytes]:
    location, offset, length = _extent(tensor)
    with Path(location).open("rb") as file:
        file.seek(offset)
        for start in range(0, length, _CHUNK_BYTES):
            yield file.read(min(_CHUNK_BYTES, length - start))


def _extent(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """Returns the file, offset and length of a tensor's external data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return (
        entries["location"],
        int(entries.get("offset", 0)),
        int(entries.get("length", math.prod(tensor.dims) * width)),
    )


def _set_external_data(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
