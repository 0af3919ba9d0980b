"""The requests that an engine must answer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from enginefleet.engine.arrays import Arrays, Shapes, shapes_of
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import ResolvedProfile, fits
from enginefleet.engine.task import Decisions

OutlierRows = Mapping[str, Sequence[int]]

_MOST_SAMPLE_REQUESTS = _MOST_LOUD_REQUESTS = 24


def corner_shapes(profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Shapes]]:
    """Each profile's smallest, usual and largest shapes, once."""
    seen = []
    for index, profile in enumerate(profiles):
        for corner in ("min", "opt", "max"):
            shapes = {name: getattr(shape_range, corner) for name, shape_range in profile.items()}
            if shapes not in seen:
                seen.append(shapes)
                yield f"the {corner} shapes of profile {index}", shapes


def sample_requests(samples: Sequence[Arrays], profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    """Each sample that a profile takes as it is, and then the others in as many requests as their rows need."""
    parts = (part for index, sample in enumerate(samples) for part in _parts(f"sample {index}", sample, profiles))
    yield from ((f"sample {index}", sample) for index, sample in enumerate(samples) if _fit(sample, profiles))
    yield from islice(parts, _MOST_SAMPLE_REQUESTS)


def outlier_requests(sampler: Sampler, decisions: Decisions) -> Iterator[tuple[str, Arrays]]:
    """The rows of embedding tables that lead to the largest values, which random ids would hardly ever draw."""
    if not (loud := decisions.loud_rows):
        return
    loudest = ", ".join(f"{rows[0]} in {name!r}" for name, rows in loud.items())
    for index, profile in enumerate(decisions.profiles):
        smallest = _fewest_rows(profile, "min")
        yield f"the min shapes of profile {index}, with only {loudest}", _filled(sampler, smallest, loud)
        if not index:
            mixed = mixed_with_outliers(sampler.unpadded_at(_fewest_rows(profile, "opt")), loud)
            for inputs in islice(mixed, _MOST_LOUD_REQUESTS):
                yield f"a request with the loudest rows of its embedding tables (first {loudest})", inputs
        if (longest := _fewest_rows(profile, "max")) != smallest:
            yield f"the longest row of profile {index}, with only {loudest}", _filled(sampler, longest, loud)


def filled_with_outlier(inputs: Arrays, loud: OutlierRows) -> Arrays:
    """The loudest row of each table meets the others', and every position. No mean over tokens dilutes it."""
    return inputs | {name: np.full_like(inputs[name], rows[0]) for name, rows in loud.items()}


def mixed_with_outliers(inputs: Arrays, loud: OutlierRows) -> Iterator[Arrays]:
    """As many requests as it takes to send each loud row once, spread among the other tokens, from the last back."""
    room = {name: max(inputs[name].size // 2, 1) for name in loud}
    for request in range(max(math.ceil(len(rows) / room[name]) for name, rows in loud.items())):
        mixed = {name: inputs[name].copy() for name in loud}
        for name, array in mixed.items():
            rows = loud[name][request * room[name] :][: min(room[name], array.size)]
            array.flat[np.linspace(array.size - 1, 0, len(rows)).astype(int)] = rows
        yield inputs | mixed


def _filled(sampler: Sampler, shapes: Shapes, loud: OutlierRows) -> Arrays:
    return filled_with_outlier(sampler.unpadded_at(shapes), loud)


def _fewest_rows(profile: ResolvedProfile, corner: str) -> Shapes:
    return {name: [shapes.min[0], *getattr(shapes, corner)[1:]] for name, shapes in profile.items()}


def _parts(label: str, sample: Arrays, profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    if _fit(sample, profiles):
        return
    rows = max(map(len, sample.values()))
    long = [name for name, array in sample.items() if len(array) == rows]
    for step in sorted({profile[long[0]].max[0] for profile in profiles} - {0}, reverse=True):
        if not _fit(sample | {name: sample[name][:step] for name in long}, profiles):
            continue
        for start in range(0, rows, step):
            if _fit(part := sample | {name: sample[name][start : start + step] for name in long}, profiles):
                yield f"{label}, from row {start}", part
        return


def _fit(inputs: Arrays, profiles: Sequence[ResolvedProfile]) -> bool:
    return any(fits(shapes_of(inputs), profile) for profile in profiles)
