"""Resolves a spec's optimization profiles against a model's inputs, and suggests profiles in error messages."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.diagnosis import FieldFailure, Reason

ResolvedProfile = dict[str, ShapeRange]
WILDCARD = "*"
CORNERS = ("min", "opt", "max")

_ADVISED_BATCH = 8
# Convolutions and pooling need more than one pixel, and encoder-decoders a multiple of 32.
_ADVISED_LENGTH, _ADVISED_IMAGE_SIDE = (1, 64, 128), (224, 256, 512)


def profiles_from_spec(inputs: Sequence[Tensor], options: EngineOptions) -> list[ResolvedProfile]:
    """Returns at least one profile, each with the ranges that the spec gives and those of the static inputs.

    A dynamic input for which the spec gives no range is left out, to be derived from the graph.
    """
    try:
        return [
            _resolve(inputs, written, profile_field(options, index))
            for index, written in enumerate(options.profiles or [{}])
        ]
    except FieldFailure as failure:
        raise FieldFailure(
            failure.reason, failure.field, f"{failure.message}. {profile_advice(inputs, options)}"
        ) from None


def profile_field(options: EngineOptions, index: int) -> str:
    """Returns the path of the spec's field to blame for an error in this profile."""
    return f"spec.build.profiles[{index}]" if options.profiles else "spec.build.profiles"


def corner_shapes(profiles: Sequence[ResolvedProfile]) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """Yields each profile's min, opt and max shapes, without repeats."""
    seen = []
    for index, profile in enumerate(profiles):
        for corner in CORNERS:
            shapes = {name: getattr(shape_range, corner) for name, shape_range in profile.items()}
            if shapes not in seen:
                seen.append(shapes)
                yield f"the {corner} shapes of profile {index}", shapes


def fits(shapes: Mapping[str, Sequence[int]], profile: ResolvedProfile) -> bool:
    """Whether the shapes are within the profile's ranges."""
    return all(
        low <= size <= high
        for name, shape in shapes.items()
        for low, size, high in zip(profile[name].min, shape, profile[name].max, strict=True)
    )


def _resolve(inputs: Sequence[Tensor], written: ResolvedProfile, field: str) -> ResolvedProfile:
    names = [tensor.name for tensor in inputs]
    for name in sorted(written.keys() - {WILDCARD, *names}):
        guess = "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(name, names, 1))
        message = f"the profile names {name!r}{guess}, but the model's inputs are {', '.join(names)}"
        raise FieldFailure(Reason.INVALID_PROFILE, field, message)
    return {tensor.name: shapes for tensor in inputs if (shapes := _range_of(tensor, written, field))}


def _range_of(tensor: Tensor, written: ResolvedProfile, field: str) -> ShapeRange | None:
    given = written.get(tensor.name) or (written.get(WILDCARD) if tensor.is_dynamic else None)
    if given:
        if contradiction := _contradiction(tensor, given):
            message = f"input {tensor.name!r} has shape {tensor.shape}, but the profile {contradiction}"
            raise FieldFailure(Reason.INVALID_PROFILE, field, message)
        return given
    return None if tensor.is_dynamic else ShapeRange(min=tensor.shape, opt=tensor.shape, max=tensor.shape)


def _contradiction(tensor: Tensor, given: ShapeRange) -> str | None:
    """Returns how a range contradicts the input's declared shape, or None if it does not."""
    if len(given.min) != len(tensor.shape):
        return f"gives it {len(given.min)} dimensions"
    for axis, (size, low, high) in enumerate(zip(tensor.shape, given.min, given.max, strict=True)):
        if size != DYNAMIC and not low == high == size:
            return f"sets its fixed dimension {axis} to {low if low != size else high}"
    return None


def check_batch_limit(profiles: Sequence[ResolvedProfile], max_batch_size: int | None) -> None:
    """Raises a FieldFailure if `build.maxBatchSize` differs from the largest first dimension of every input."""
    largest = {name: max(profile[name].max[0] for profile in profiles) for name in profiles[0]}
    if max_batch_size and largest and max_batch_size not in largest.values():
        name, size = next(iter(largest.items()))
        raise FieldFailure(
            Reason.INVALID_PROFILE,
            "spec.build.maxBatchSize",
            f"maxBatchSize is {max_batch_size}, but the model or its profiles end the first dimension of input"
            f" {name!r} at {size}. Set maxBatchSize to {size} or leave it out",
        )


def profile_advice(inputs: Sequence[Tensor], options: EngineOptions) -> str:
    """Returns a sentence that suggests a profile, from the inputs' shapes alone."""
    largest_batch = options.max_batch_size or _ADVISED_BATCH

    def filled(tensor: Tensor, corner: int) -> list[int]:
        batch = (1, (largest_batch + 1) // 2, largest_batch)[corner]
        is_image = len(tensor.shape) == 4 and tensor.shape[1:].count(DYNAMIC) > 1
        other = (_ADVISED_IMAGE_SIDE if is_image else _ADVISED_LENGTH)[corner]
        return [size if size != DYNAMIC else other if axis else batch for axis, size in enumerate(tensor.shape)]

    ranges = {
        tensor.name: ShapeRange(**{name: filled(tensor, corner) for corner, name in enumerate(CORNERS)})
        for tensor in inputs
        if tensor.is_dynamic
    }
    if not ranges:
        return "Every input is static, so the model needs no profile"
    return f"A value for build.profiles that fits the inputs: {as_spec_value(ranges)}"


def as_spec_value(profile: ResolvedProfile) -> str:
    """Formats a profile as a value for `build.profiles`. To keep it short, the most common range gets the wildcard."""
    ranges = {name: shapes.to_json() for name, shapes in profile.items()}
    most_common = max(ranges.values(), key=list(ranges.values()).count)
    others = {name: shapes for name, shapes in ranges.items() if shapes != most_common}
    return json.dumps(
        [ranges if len(others) + 1 == len(ranges) else others | {WILDCARD: most_common}], ensure_ascii=False
    )
