"""The input tensors of a request: generated, or read from the user's file and checked."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.interface import DYNAMIC, Interface, Tensor

LARGEST_REQUEST_BYTES = 256 << 20

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16),
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
}


class InputError(Exception):
    """The inputs cannot be read, or do not fit the model."""


@dataclass(frozen=True)
class TensorData:
    """A named tensor with its values and its Triton datatype."""

    name: str
    datatype: str
    array: NDArray[Any]

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)


def example_request(interface: Interface, examples: Mapping[str, Sequence[float | str]]) -> list[TensorData]:
    """Builds a request at the first profile's min shapes, which were verified. Inputs not in `examples` are zeros."""
    profile, values = next(iter(interface.accepted_shapes), {}), []
    for tensor in (tensor for tensor in interface.inputs if not tensor.optional):
        smallest = [1 if size == DYNAMIC else size for size in tensor.shape]
        shape = profile[tensor.name].min if tensor.name in profile else smallest
        _check_size(f"the smallest {tensor.name}", math.prod(shape) * DTYPES[tensor.datatype].itemsize)
        example = np.array(examples.get(tensor.name, [""] if tensor.datatype == "BYTES" else [0]))
        values.append(_as_sent(interface, tensor, np.resize(example.astype(DTYPES[tensor.datatype]), shape)))
    return values


def read_inputs(path: Path) -> dict[str, Any]:
    """Reads inputs by name from an `.npz` file, from JSON of nested lists, or from a request in Triton's JSON."""
    _check_size("it", path.stat().st_size)
    try:
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                _check_size("it", sum(member.file_size for member in archive.infolist()))
            with np.load(path) as arrays:
                return dict(arrays)
        given = json.loads(path.read_bytes())
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"it is not {'an .npz file' if path.suffix == '.npz' else 'JSON'}: {error}") from error
    if not isinstance(given, dict):
        raise InputError('it must be an object of inputs by name, such as {"x": [[1, 2, 3]]}')
    listed = given.get("inputs")
    if isinstance(listed, list) and listed and all(isinstance(entry, dict) for entry in listed):
        return {str(entry.get("name")): entry for entry in listed}
    return given


def checked_request(interface: Interface, given: Mapping[str, Any]) -> list[TensorData]:
    """Converts the user's inputs to the model's types, after checking their names, shapes and values."""
    known = [tensor.name for tensor in interface.inputs]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"the model has no input {unknown[0]!r}, only: {', '.join(known)}")
    if missing := [tensor.name for tensor in interface.inputs if not (tensor.optional or tensor.name in given)]:
        raise InputError(f"the model also needs: {', '.join(missing)}")
    tensors = [tensor for tensor in interface.inputs if tensor.name in given]
    arrays = {tensor.name: _converted(interface, tensor, given[tensor.name]) for tensor in tensors}
    _check_profiles(interface, {name: list(array.shape) for name, array in arrays.items()})
    return [_as_sent(interface, tensor, arrays[tensor.name]) for tensor in tensors]


def _converted(interface: Interface, tensor: Tensor, given: Any) -> NDArray[Any]:
    try:
        is_flat = isinstance(given, dict)
        array = np.atleast_1d(np.reshape(given["data"], given["shape"]) if is_flat else np.asarray(given))
    except KeyError as error:
        raise InputError(f"{tensor.name} has no {error}") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{tensor.name} is not a rectangular array: {error}") from error
    if _needs_extra_axis(interface, tensor) and array.shape[1:] == (1,):
        array = array[:, 0]
    pairs = zip(tensor.shape, array.shape, strict=False)
    if array.ndim != len(tensor.shape) or any(wanted not in (DYNAMIC, size) for wanted, size in pairs):
        free = ", where -1 is any size" * tensor.is_dynamic
        raise InputError(f"{tensor.name} has the shape {list(array.shape)}, but the model takes {tensor.shape}{free}")
    return _cast(tensor, array)


def _cast(tensor: Tensor, array: NDArray[Any]) -> NDArray[Any]:
    is_text = tensor.datatype == "BYTES"
    if array.size and array.dtype.kind not in ("US" if is_text else "biuf"):
        raise InputError(f"{tensor.name} must hold only {'text' if is_text else 'numbers'}")
    if is_text:
        return (
            np.char.decode(array, errors="replace").astype(object) if array.dtype.kind == "S" else array.astype(object)
        )
    with np.errstate(all="ignore"):
        cast = array.astype(DTYPES[tensor.datatype])
    is_kept = np.isfinite(cast) == np.isfinite(array) if is_float(tensor.datatype) else cast == array
    if not is_kept.all():
        raise InputError(f"{tensor.name} holds {array[~is_kept][0]}, which {tensor.datatype} cannot")
    return cast


def is_float(datatype: str) -> bool:
    return datatype.startswith(("FP", "BF"))


def _check_profiles(interface: Interface, shapes: Mapping[str, list[int]]) -> None:
    misfits = [
        [
            f"{name} has the shape {shapes[name]}, but the model accepts {accepted.min} to {accepted.max}"
            for name, accepted in profile.items()
            if name in shapes
            and not all(low <= n <= high for low, n, high in zip(accepted.min, shapes[name], accepted.max, strict=True))
        ]
        for profile in interface.accepted_shapes
    ]
    if misfits and all(misfits):
        others = " in the nearest of its profiles" * (len(misfits) > 1)
        raise InputError(f"{min(misfits, key=len)[0]}{others}")


def _needs_extra_axis(interface: Interface, tensor: Tensor) -> bool:
    """Whether the tensor has only a batch axis. Triton cannot serve that, so [batch] is sent as [batch, 1]."""
    return interface.max_batch_size > 0 and len(tensor.shape) == 1


def _as_sent(interface: Interface, tensor: Tensor, array: NDArray[Any]) -> TensorData:
    return TensorData(
        tensor.name, tensor.datatype, array[:, np.newaxis] if _needs_extra_axis(interface, tensor) else array
    )


def _check_size(what: str, size: int) -> None:
    if size > LARGEST_REQUEST_BYTES:
        raise InputError(f"{what} has {size >> 20} MiB, and this command sends {LARGEST_REQUEST_BYTES >> 20} at most")
