"""The labelled requests that the accuracy check makes from the user's samples, and from outlier tokens.

An *outlier row* is a row of an embedding table that leads to unusually large activations. It may be the only token that
overflows FP16, and random ids would hardly ever include it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from enginefleet.engine.arrays import Arrays, Shapes, shapes_of
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits
from enginefleet.engine.task import BuildDecisions

OutlierRows = Mapping[str, Sequence[int]]
"""For each input that indexes an embedding table, its outlier rows, worst first."""

_MAX_SAMPLE_REQUESTS = _MAX_OUTLIER_REQUESTS = 24


def sample_requests(samples: Sequence[Arrays], profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    """Yields each sample that fits a profile whole, and then the others, split by rows into several requests."""
    pieces = (
        piece for index, sample in enumerate(samples) for piece in _split_rows(f"sample {index}", sample, profiles)
    )
    yield from (
        (f"sample {index}", sample) for index, sample in enumerate(samples) if _fits_a_profile(sample, profiles)
    )
    yield from islice(pieces, _MAX_SAMPLE_REQUESTS)


def outlier_requests(sampler: Sampler, decisions: BuildDecisions) -> Iterator[tuple[str, Arrays]]:
    """Yields requests that hold the outlier rows of the embedding tables."""
    if not (outliers := decisions.loud_rows):
        return
    worst = ", ".join(f"{rows[0]} in {name!r}" for name, rows in outliers.items())
    for index, profile in enumerate(decisions.profiles):
        smallest = _fewest_rows(profile, "min")
        yield f"the min shapes of profile {index}, with only {worst}", _filled(sampler, smallest, outliers)
        if not index:
            mixed = mixed_with_outliers(sampler.unpadded_at(_fewest_rows(profile, "opt")), outliers)
            for inputs in islice(mixed, _MAX_OUTLIER_REQUESTS):
                yield f"a request with the outlier rows of its embedding tables (first {worst})", inputs
        if (longest := _fewest_rows(profile, "max")) != smallest:
            yield f"the longest row of profile {index}, with only {worst}", _filled(sampler, longest, outliers)


def filled_with_outlier(inputs: Arrays, outliers: OutlierRows) -> Arrays:
    """Returns the request with each table's worst row at every position, so that no mean over tokens dilutes it."""
    return inputs | {name: np.full_like(inputs[name], rows[0]) for name, rows in outliers.items()}


def mixed_with_outliers(inputs: Arrays, outliers: OutlierRows) -> Iterator[Arrays]:
    """Yields enough requests to send each outlier row once, spread among the other tokens from the last one back."""
    room = {name: max(inputs[name].size // 2, 1) for name in outliers}
    for request in range(max(math.ceil(len(rows) / room[name]) for name, rows in outliers.items())):
        mixed = {name: inputs[name].copy() for name in outliers}
        for name, array in mixed.items():
            rows = outliers[name][request * room[name] :][: min(room[name], array.size)]
            array.flat[np.linspace(array.size - 1, 0, len(rows)).astype(int)] = rows
        yield inputs | mixed


def _filled(sampler: Sampler, shapes: Shapes, outliers: OutlierRows) -> Arrays:
    return filled_with_outlier(sampler.unpadded_at(shapes), outliers)


def _fewest_rows(profile: ResolvedProfile, corner: str) -> Shapes:
    """Returns the shapes of a profile's corner, with the smallest batch."""
    return {name: [shapes.min[0], *getattr(shapes, corner)[1:]] for name, shapes in profile.items()}


def _split_rows(label: str, sample: Arrays, profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    """Splits a sample that fits no profile into the largest batches that do."""
    if _fits_a_profile(sample, profiles):
        return
    rows = max(map(len, sample.values()))
    long = [name for name, array in sample.items() if len(array) == rows]
    for step in sorted({profile[long[0]].max[0] for profile in profiles} - {0}, reverse=True):
        if not _fits_a_profile(sample | {name: sample[name][:step] for name in long}, profiles):
            continue
        for start in range(0, rows, step):
            if _fits_a_profile(piece := sample | {name: sample[name][start : start + step] for name in long}, profiles):
                yield f"{label}, from row {start}", piece
        return


def _fits_a_profile(inputs: Arrays, profiles: Sequence[ResolvedProfile]) -> bool:
    return any(fits(shapes_of(inputs), profile) for profile in profiles)
