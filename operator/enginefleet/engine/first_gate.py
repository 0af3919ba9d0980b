"""The gate for engines of conversion 1. They may be serving, so a new node holds them to what they passed before."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from enginefleet.diagnosis import Failure
from enginefleet.engine.accuracy import judge, relative_error
from enginefleet.engine.cases import corners, shapes_of
from enginefleet.engine.profiles import ResolvedProfile, fits
from enginefleet.engine.reference import Reference
from enginefleet.engine.rows import Run
from enginefleet.engine.samples import Arrays, Sampler

_SAME_ROW = 0.01


def largest_error(
    engine: Run, reference: Reference | None, sampler: Sampler, profiles: Sequence[ResolvedProfile], tolerance: float
) -> float | None:
    errors = []
    for label, inputs in _cases(sampler, profiles):
        expected = reference.run(inputs) if reference else None
        error = judge(engine(inputs), expected, tolerance, label)
        print(f"Answered at {label}" + ("" if error is None else f", relative error {error:.3g}"))
        errors += [] if error is None else [error]
    return max(errors, default=None)


def rows_answer_alike(reference: Reference, sampler: Sampler, profile: ResolvedProfile) -> bool:
    """Whether a row's answer is the same alone as in company."""
    shapes = {name: [3, *shapes.opt[1:]] for name, shapes in profile.items()}
    # One sample repeats into equal rows, which hide any mixing. Seeded rows differ, but may not run.
    trials = [sampler.seeded_at(shapes), *([sampler.at(shapes)] if sampler.samples else [])]
    verdicts = []
    for inputs in trials:
        with suppress(Failure):
            verdicts.append(_ends_answer_alike(reference, inputs))
    return bool(verdicts) and all(verdicts)


def _cases(sampler: Sampler, profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, Arrays]]:
    yield from ((label, sampler.at(shapes)) for label, shapes in corners(profiles))
    for index, sample in enumerate(sampler.samples):
        if any(fits(shapes_of(sample), profile) for profile in profiles):
            yield f"sample {index}", sample


def _ends_answer_alike(reference: Reference, inputs: Arrays) -> bool:
    together = reference.run(inputs)
    for row in (slice(0, 1), slice(2, 3)):
        alone = reference.run({name: array[row] for name, array in inputs.items()})
        for name, rows in together.items():
            if rows.shape[:1] != (3,) or alone[name].shape != rows[row].shape:
                return False
            if relative_error(alone[name], rows[row]) > _SAME_ROW:
                return False
    return True
