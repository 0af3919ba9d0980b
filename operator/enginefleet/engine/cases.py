"""The requests that an engine must answer."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

from enginefleet.engine.profiles import ResolvedProfile, fits
from enginefleet.engine.samples import Arrays
from enginefleet.engine.seeds import Shapes

_MOST_SAMPLE_REQUESTS = 24


def corners(profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Shapes]]:
    """Each profile's smallest, usual and largest shapes, once."""
    seen = []
    for index, profile in enumerate(profiles):
        for corner in ("min", "opt", "max"):
            shapes = {name: getattr(shape_range, corner) for name, shape_range in profile.items()}
            if shapes not in seen:
                seen.append(shapes)
                yield f"the {corner} shapes of profile {index}", shapes


def whole_samples(samples: Sequence[Arrays], profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    """Each sample that a profile takes as it is, and then the others in as many requests as their rows need."""
    parts = (part for index, sample in enumerate(samples) for part in _parts(f"sample {index}", sample, profiles))
    yield from ((f"sample {index}", sample) for index, sample in enumerate(samples) if _fit(sample, profiles))
    yield from islice(parts, _MOST_SAMPLE_REQUESTS)


def shapes_of(inputs: Arrays) -> Shapes:
    return {name: list(array.shape) for name, array in inputs.items()}


def value_count(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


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
