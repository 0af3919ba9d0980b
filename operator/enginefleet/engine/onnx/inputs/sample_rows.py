"""Divides the rows of the user's samples into those that calibrate, and held-out ones that only judge.

The division depends only on the rows' values, so every node makes the same. A file that is sorted by class or length
is divided as evenly as a shuffled one, and a row that occurs twice cannot be on both sides.
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginefleet.api.interface import Tensor
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.arrays import Arrays, Shapes, shapes_of, value_count
from enginefleet.engine.onnx.inputs.padding import real_tokens, token_masks
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits

FEWEST_ROWS, MOST_ROWS = 16, 512
_ROWS_OF_A_REQUEST, _VALUES_OF_A_REQUEST = 8, 2**21  # a CPU holds every activation of a request


class Division(NamedTuple):
    calibrating: list[Arrays]
    held_out: list[Arrays]


def divide(rows: Sequence[Arrays]) -> Division:
    """Takes what `distinct_rows` returns."""
    if len(rows) < FEWEST_ROWS:
        message = (
            f"the samples have {len(rows)} different row{'s' * (len(rows) != 1)}, but int8, fp8 and auto need at least"
            f" {FEWEST_ROWS}: half of them calibrate, and the others judge the result. Give a few hundred real inputs"
            " in validation.samplesUri"
        )
        raise FieldFailure(Reason.INVALID_SAMPLES, "spec.validation", message)
    return Division(list(rows[0::2]), list(rows[1::2]))


def distinct_rows(samples: Sequence[Arrays], inputs: Sequence[Tensor], *, rows_mix: bool) -> list[Arrays]:
    """Returns up to MOST_ROWS different rows in the order of their hashes, each as the smallest request that has it.

    With `rows_mix` the first axis may be time, so the samples stay whole if there are enough of them.
    """
    is_whole = rows_mix and len(samples) >= FEWEST_ROWS
    rows = samples if is_whole else (row for sample in samples for row in _rows(sample, inputs))
    kept: dict[bytes, Arrays] = {}
    for row in rows:
        kept.setdefault(_digest(row), row)
        if len(kept) > 2 * MOST_ROWS:
            kept = {digest: kept[digest] for digest in sorted(kept)[:MOST_ROWS]}
    return [kept[digest] for digest in sorted(kept)[:MOST_ROWS]]


def as_requests(rows: Sequence[Arrays], profiles: Sequence[ResolvedProfile], *, rows_mix: bool) -> list[Arrays]:
    """Joins rows of one shape into small batches. A batch that fits no profile is repeated or cut to fit one."""
    batches: list[list[Arrays]] = []
    newest: dict[str, list[Arrays]] = {}
    for row in rows:
        batch = newest.get(key := repr(shapes_of(row)))
        if not batch or rows_mix or not _has_room(shapes_of(row), len(batch) + 1, profiles):
            batch = newest[key] = []
            batches.append(batch)
        batch.append(row)
    joined = ({name: np.concatenate([row[name] for row in batch]) for name in batch[0]} for batch in batches)
    return [_fitted(request, profiles) for request in joined]


def _rows(sample: Arrays, inputs: Sequence[Tensor]) -> Iterator[Arrays]:
    """Splits the inputs that have the most rows. The others, such as a threshold, go with every row."""
    steps = {tensor.name: max(tensor.shape[0], 1) for tensor in inputs}
    counts = {name: len(sample[name]) // step for name, step in steps.items()}
    most = max(counts.values())
    for index in range(most):
        yield {
            name: sample[name][index * step : (index + 1) * step] if counts[name] == most else sample[name]
            for name, step in steps.items()
        }


def _digest(row: Arrays) -> bytes:
    """Hashes the row without its padding, since one text may be padded to several lengths."""
    digest, masks = hashlib.sha256(), token_masks(row)
    for name in sorted(row):
        real = real_tokens(masks, row[name].shape)
        digest.update((row[name] if real is None else row[name][real]).tobytes())
    return digest.digest()


def _has_room(row: Shapes, count: int, profiles: Sequence[ResolvedProfile]) -> bool:
    batch = {name: [shape[0] * count, *shape[1:]] for name, shape in row.items()}
    profile = _nearest_profile(batch, profiles)
    if any(shape[0] > profile[name].max[0] for name, shape in batch.items()):
        return False
    is_needed = any(shape[0] <= profile[name].min[0] for name, shape in batch.items())
    return is_needed or (count <= _ROWS_OF_A_REQUEST and value_count(batch) <= _VALUES_OF_A_REQUEST)


def _nearest_profile(shapes: Shapes, profiles: Sequence[ResolvedProfile]) -> ResolvedProfile:
    """Returns the profile for which the rows must change least, and among those, their number."""

    def distance(profile: ResolvedProfile) -> tuple[int, int]:
        changes = [np.abs(np.clip(s, profile[name].min, profile[name].max) - s) for name, s in shapes.items()]
        return sum(change[1:].sum() for change in changes), sum(change[0] for change in changes)

    return min(profiles, key=distance)


def _fitted(request: Arrays, profiles: Sequence[ResolvedProfile]) -> Arrays:
    profile = _nearest_profile(shapes := shapes_of(request), profiles)
    if fits(shapes, profile):
        return request
    return {name: _resized(a, np.clip(a.shape, profile[name].min, profile[name].max)) for name, a in request.items()}


def _resized(array: NDArray[Any], shape: NDArray[Any]) -> NDArray[Any]:
    if not array.size:
        return np.zeros(tuple(shape), array.dtype)
    return array[np.ix_(*(np.arange(want) % have for want, have in zip(shape, array.shape, strict=True)))]
