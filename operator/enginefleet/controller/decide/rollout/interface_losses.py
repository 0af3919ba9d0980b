"""Lists what clients lose between two interfaces: models, versions, tensors, types or accepted shapes."""

from collections.abc import Iterator, Mapping

from enginefleet.api.interface import DYNAMIC, Interface, ModelInterface, Signature, Tensor
from enginefleet.api.spec.build import ShapeRange

_UNBOUNDED = 1 << 62
_Profile = Mapping[str, ShapeRange]
_Request = dict[str, list[int]]


def interface_losses(before: Interface, after: Interface, name: str = "") -> Iterator[str]:
    """Yields a sentence for each loss. `name` is the model's name, unless the interfaces are a repository's."""
    if before.protocol != after.protocol:
        yield f"the protocol is now {after.protocol or 'triton'}, not {before.protocol or 'triton'}"
        return
    if before.chat and not after.chat:
        yield "the chat template is gone"
    remaining = {model.name: model for model in models_of(after, name)}
    for old in models_of(before, name):
        if not (new := remaining.get(old.name)):
            yield f"the model {old.name} is gone"
            continue
        yield from (f"version {number} of {old.name} is gone" for number in old.versions if number not in new.versions)
        place = f"in {old.name}, " if before.models or after.models else ""
        if new.sequence_idle_seconds and not old.sequence_idle_seconds:
            yield f"{place}requests must now belong to a sequence"
        if new.decoupled and not old.decoupled:
            yield f"{place}requests must now be streamed, since the model is decoupled"
        yield from (place + loss for loss in (*_lost_tensors(old, new), *_lost_shapes(old, new)))


def models_of(interface: Interface, name: str) -> list[ModelInterface]:
    """Returns the models that clients can call, with each tensor in the shape that it has in a request or response."""
    if interface.models:
        return interface.models
    own = {field: getattr(interface, field) for field in Signature.model_fields}
    model = ModelInterface(name=name, backend="", versions=[1], **own)
    if not model.max_batch_size:
        return [model]

    # Where Triton batches, a [batch] tensor is sent as [batch, 1].
    def padded(tensors: list[Tensor]) -> list[Tensor]:
        return [t.replace(shape=[*t.shape, 1]) if len(t.shape) == 1 else t for t in tensors]

    profiles = [
        {tensor: shapes for tensor, shapes in profile.items() if len(shapes.max) > 1}
        for profile in model.accepted_shapes
    ]
    return [model.replace(inputs=padded(model.inputs), outputs=padded(model.outputs), accepted_shapes=profiles)]


def accepted_profiles(model: ModelInterface) -> list[dict[str, ShapeRange]]:
    """Returns the model's shape profiles, each with every input.

    An input that no engine limits, such as a Python model's, accepts whatever its declared shape allows.
    """
    declared = {tensor.name: _declared_range(tensor) for tensor in model.inputs}
    profiles = [declared | profile for profile in model.accepted_shapes or [{}]]
    if not model.max_batch_size:
        return profiles
    rows = 1 if model.sequence_idle_seconds else model.max_batch_size  # Triton takes one step of a sequence at a time
    return [{name: _with_batch_limit(shapes, rows) for name, shapes in profile.items()} for profile in profiles]


def _declared_range(tensor: Tensor) -> ShapeRange:
    low, high = ([bound if size == DYNAMIC else size for size in tensor.shape] for bound in (0, _UNBOUNDED))
    return ShapeRange.model_construct(min=low, opt=low, max=high)


def _with_batch_limit(shapes: ShapeRange, rows: int) -> ShapeRange:
    ends = {end: [max(min(size, rows), 1) for size in shape[:1]] + shape[1:] for end, shape in shapes}
    return shapes.replace(**ends)


def _lost_tensors(before: Signature, after: Signature) -> Iterator[str]:
    inputs, outputs = {t.name: t for t in after.inputs}, {t.name: t for t in after.outputs}
    for old in before.inputs:
        yield from _lost_tensor("input", old, inputs.get(old.name))
    was_required = {tensor.name for tensor in before.inputs if not tensor.optional}
    yield from (
        f"the input {t.name} is now required" for t in after.inputs if not (t.optional or t.name in was_required)
    )
    for old in before.outputs:
        yield from _lost_tensor("output", old, outputs.get(old.name))


def _lost_tensor(role: str, old: Tensor, new: Tensor | None) -> Iterator[str]:
    if new is None:
        yield f"the {role} {old.name} is gone"
    elif new.datatype != old.datatype:
        yield f"the {role} {old.name} is now {new.datatype}, not {old.datatype}"
    elif role == "output" and not _could_be_same(old.shape, new.shape):
        yield f"the output {old.name} now has the shape {new.shape}, not {old.shape}"


def _could_be_same(old: list[int], new: list[int]) -> bool:
    return len(old) == len(new) and all(a == b or DYNAMIC in (a, b) for a, b in zip(old, new, strict=True))


def _lost_shapes(before: ModelInterface, after: ModelInterface) -> Iterator[str]:
    """Yields the input shapes that are no longer accepted.

    A profile may have been split into several, so sample requests are tried: the old profile's corners, and the request
    just past each new profile.
    """
    profiles, reported = accepted_profiles(after), set()
    for old in (profile for profile in accepted_profiles(before) if profile not in profiles):
        for request in [*_corners(old), *(_just_past(profile, old) for profile in profiles)]:
            refused = min((_refused(request, profile) for profile in profiles), key=len)
            for name in (name for name in refused if name not in reported):
                reported.add(name)
                shape = [DYNAMIC if size == _UNBOUNDED else size for size in request[name]]
                yield f"the input {name} no longer takes the shape {shape}"


def _corners(profile: _Profile) -> Iterator[_Request]:
    """Yields the largest, smallest and optimal request, and then the first two with one axis at its other end."""
    largest, smallest, usual = ({name: getattr(s, end) for name, s in profile.items()} for end in ("max", "min", "opt"))
    yield from (largest, smallest, usual)
    for axis in range(max(map(len, largest.values()), default=0)):
        for most, one in ((largest, smallest), (smallest, largest)):
            yield {name: shape[:axis] + one[name][axis : axis + 1] + shape[axis + 1 :] for name, shape in most.items()}


def _just_past(new: _Profile, old: _Profile) -> _Request:
    """Returns the request that `old` accepts and that comes first after the largest one of `new`."""
    request = {name: shapes.max for name, shapes in old.items()}
    for name, shapes in old.items():
        if name in new and len(new[name].max) == len(shapes.max):
            axes = zip(shapes.min, new[name].max, shapes.max, strict=True)
            request[name] = [min(max(low, size + 1), high) for low, size, high in axes]
    return request


def _refused(request: _Request, profile: _Profile) -> list[str]:
    return [name for name, shape in request.items() if name in profile and not _is_within(shape, profile[name])]


def _is_within(shape: list[int], allowed: ShapeRange) -> bool:
    bounds = zip(allowed.min, shape, allowed.max, strict=False)
    return len(shape) == len(allowed.min) and all(low <= size <= high for low, size, high in bounds)
