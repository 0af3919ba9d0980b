"""A client cannot choose its pod, so a class with profiles of its own must take all the model's published shapes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.diagnosis import FieldFailure, Reason
from enginefleet.engine.profiles.from_spec import ResolvedProfile

_FIELD = "spec.classOverrides"


def check_covered(published: Sequence[ResolvedProfile], own: Sequence[ResolvedProfile]) -> None:
    """An input that either side has yet to derive is left out."""
    for index, wanted in enumerate(published):
        if all(gaps := [_gap(wanted, profile) for profile in own]):
            raise FieldFailure(
                Reason.INVALID_PROFILE,
                _FIELD,
                f"every GPU class must accept the model's shapes, but no profile of the override holds the model's"
                f" profile {index}: {gaps[0]}. Widen the override, or narrow build.profiles",
            )


def as_published(own: Interface, published: Interface) -> Interface:
    """What clients are told of a class that may take more than the others."""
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
    """The position and the options of each override that has profiles."""
    for index, override in enumerate(spec.class_overrides):
        if override.profiles:
            yield index, override.engine_options(spec.build)


@contextmanager
def blamed_on_override(index: int) -> Iterator[None]:
    try:
        yield
    except FieldFailure as failure:
        message = f"classOverrides[{index}]: {failure.message}"
        raise FieldFailure(failure.reason, f"{_FIELD}[{index}].profiles", message) from None


def _gap(wanted: ResolvedProfile, profile: ResolvedProfile) -> str | None:
    for name, inner in wanted.items():
        if (outer := profile.get(name)) and not _holds(outer, inner):
            return f"input {name!r} may be {inner.min} to {inner.max}, and it takes {outer.min} to {outer.max}"
    return None


def _holds(outer: ShapeRange, inner: ShapeRange) -> bool:
    return all(a <= b for a, b in zip([*outer.min, *inner.max], [*inner.min, *outer.max], strict=True))
