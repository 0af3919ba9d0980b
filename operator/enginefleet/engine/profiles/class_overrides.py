"""Checks the profiles in `classOverrides`.

A client cannot choose its pod, so a GPU class with its own profiles must accept all of the model's published shapes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.profiles.from_spec import ResolvedProfile

_FIELD = "spec.classOverrides"


def check_covered(published: Sequence[ResolvedProfile], own: Sequence[ResolvedProfile]) -> None:
    """Raises a FieldFailure unless each published profile lies within one of the class's own.

    An input whose range is not yet derived on either side is ignored.
    """
    for index, wanted in enumerate(published):
        if all(gaps := [_uncovered_range(wanted, profile) for profile in own]):
            raise FieldFailure(
                Reason.INVALID_PROFILE,
                _FIELD,
                f"every GPU class must accept the model's shapes, but no profile of the override holds the model's"
                f" profile {index}: {gaps[0]}. Widen the override, or narrow build.profiles",
            )


def as_published(own: Interface, published: Interface) -> Interface:
    """Returns a class's interface with the model's published shapes, though the class itself may accept more."""
    check_covered(published.accepted_shapes, own.accepted_shapes)
    if bool(own.max_batch_size) != bool(published.max_batch_size):
        message = (
            "the first axis is a batch under only one of build.profiles and the override's profiles, so Triton would"
            " read requests differently: give all inputs the same first axis in both"
        )
        raise FieldFailure(Reason.INVALID_PROFILE, _FIELD, message)
    shared = ("accepted_shapes", "max_batch_size", "derived_inputs", "joining")
    return own.replace(**{name: getattr(published, name) for name in shared})


def overridden_profiles(spec: ModelSpec) -> Iterator[tuple[int, EngineOptions]]:
    """Yields the index and the engine options of each override that has profiles."""
    for index, override in enumerate(spec.class_overrides):
        if override.profiles:
            yield index, override.engine_options(spec.build)


@contextmanager
def blamed_on_override(index: int) -> Iterator[None]:
    """Attributes a FieldFailure inside the context to the profiles of this override."""
    try:
        yield
    except FieldFailure as failure:
        message = f"classOverrides[{index}]: {failure.message}"
        raise FieldFailure(failure.reason, f"{_FIELD}[{index}].profiles", message) from None


def _uncovered_range(wanted: ResolvedProfile, profile: ResolvedProfile) -> str | None:
    for name, inner in wanted.items():
        if (outer := profile.get(name)) and not _contains(outer, inner):
            return f"input {name!r} may be {inner.min} to {inner.max}, and it takes {outer.min} to {outer.max}"
    return None


def _contains(outer: ShapeRange, inner: ShapeRange) -> bool:
    return all(a <= b for a, b in zip([*outer.min, *inner.max], [*inner.min, *outer.max], strict=True))
