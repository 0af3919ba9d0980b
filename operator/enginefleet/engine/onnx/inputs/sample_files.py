"""Reads the `.npz` file of `validation.samplesUri`. It is a tenant's, so it is never unpickled and has limits."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays

MOST_SAMPLES = 16
LARGEST_UNPACKED_BYTES = 256 << 20
_UNNAMED = "arr_0"  # from `np.savez(file, array)`
_FLOATS = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError, TokenError)


class _InvalidError(Exception):
    """A fault of the file, worded to follow "the file"."""


def numpy_type(tensor: Tensor) -> np.dtype[Any]:
    return np.dtype(_FLOATS.get(tensor.datatype, tensor.datatype.lower()))


def read_sample_file(
    path: Path, inputs: Sequence[Tensor], called: str = "the file of validation.samplesUri"
) -> list[Arrays]:
    """Returns the file's samples. `called` is how a message refers to the file.

    An array named `INPUT` belongs to the only sample, and one named `LABEL/INPUT` to the sample with that label.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            samples = _sample_entries(archive, inputs)
            return [
                {tensor.name: _read(archive, sample[tensor.name], tensor) for tensor in inputs} for sample in samples
            ]
    except _InvalidError as error:
        fault = str(error)
    except _UNREADABLE as error:
        fault = f"is damaged, or was not written by numpy.savez: {error}"
    except MemoryError:
        fault = "describes an array that is larger than the file"
    raise Failure(Reason.INVALID_SAMPLES, f"{called} {fault}")


def _sample_entries(archive: zipfile.ZipFile, inputs: Sequence[Tensor]) -> list[dict[str, zipfile.ZipInfo]]:
    names = [tensor.name for tensor in inputs]
    arrays = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
    samples: dict[str, dict[str, zipfile.ZipInfo]] = defaultdict(dict)
    for key, entry in arrays.items():
        label, _, name = ("", "", key) if key in names else key.partition("/")
        if name in names:
            samples[label][name] = entry
    if len(names) == 1 and list(arrays) == [_UNNAMED]:
        samples[""][names[0]] = arrays[_UNNAMED]

    if not samples or any(len(sample) < len(names) for sample in samples.values()):
        found = ", ".join(list(arrays)[:12])[:300] or "nothing"
        raise _InvalidError(f"holds {found}, but each sample needs the model's inputs: {', '.join(names)}")
    if len(samples) > MOST_SAMPLES:
        raise _InvalidError(f"holds {len(samples)} samples; the limit is {MOST_SAMPLES}")
    entries = [entry for sample in samples.values() for entry in sample.values()]
    # zipfile stops at an entry's stated size, but decompresses the other methods without a bound.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise _InvalidError("is compressed in another way than numpy.savez_compressed does it")
    if (size := sum(entry.file_size for entry in entries)) > LARGEST_UNPACKED_BYTES:
        raise _InvalidError(f"unpacks to {size >> 20} MiB; the limit is {LARGEST_UNPACKED_BYTES >> 20} MiB")
    return list(samples.values())


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, tensor: Tensor) -> NDArray[Any]:
    with archive.open(entry) as file:
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise _InvalidError(f"gives {tensor.name!r} as Python objects, which are never unpickled") from None
    return _typed(_shaped(array, tensor), tensor)


def _shaped(array: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    """Checks the array's shape. Its first axis may be left out, or hold more rows than one request takes."""
    given = list(array.shape)
    if array.ndim == len(tensor.shape) - 1 and tensor.shape[0] in (1, DYNAMIC):
        array = array[np.newaxis]
    fixed = zip(array.shape[1:], tensor.shape[1:], strict=False)
    if array.ndim != len(tensor.shape) or any(wanted not in (size, DYNAMIC) for size, wanted in fixed):
        raise _InvalidError(f"gives {tensor.name!r} the shape {given}, but the model has {tensor.shape}")
    if not len(array) or (tensor.shape[0] > 0 and len(array) % tensor.shape[0]):
        raise _InvalidError(f"gives {tensor.name!r} {len(array)} rows, but the model has the shape {tensor.shape}")
    return array


def _typed(array: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise _InvalidError(f"gives {tensor.name!r} values of type {array.dtype}, which are not real numbers")
    with np.errstate(all="ignore"):
        typed = array.astype(numpy_type(tensor), order="C", copy=False)
    # A mask may use minus infinity.
    kept = np.isfinite(typed) | np.isneginf(array) if tensor.datatype in _FLOATS else typed == array
    if not kept.all():
        raise _InvalidError(f"gives {tensor.name!r} the value {array[~kept][0]}, which is no valid {tensor.datatype}")
    return typed
