"""What a change takes from a model's clients: tensor names, types, or shapes that were accepted."""

from collections.abc import Iterator, Mapping
from itertools import islice

from enginefleet.api.build import ShapeRange
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import MOST_LOSSES, History, InterfaceChange
from enginefleet.api.network import DYNAMIC, LONGEST_REASON, Interface, MemberInterface, Signature, Tensor
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.controller.decide.placement import Placement
from enginefleet.diagnosis import Failure, Reason


def interface_change(
    target: Placement | None, history: History, placements: Mapping[str, Placement], model: InferenceModel
) -> InterfaceChange | None:
    """Against the release that clients know. It outlasts that release, and stays until the next revision."""
    status, known = model.status, history.outgoing or history.last_good or history.deployed
    if not (target and known):
        return status.interface_change
    revision = target.release.revision.name
    before, after = placements[known.id].interface, target.interface
    if not before and target.release != history.deployed:
        before = status.interface
    if revision == known.revision.name or not (before and after):
        earlier = status.interface_change
        return earlier if earlier and earlier.revision == revision else None
    lost = [loss[:LONGEST_REASON] for loss in islice(losses(before, after, model.name), MOST_LOSSES)]
    return InterfaceChange(revision=revision, losses=lost) if lost else None


def as_problem(change: InterfaceChange) -> Problem:
    failure = Failure(Reason.INTERFACE_CHANGED, change.summary, change.losses)
    return Problem.from_failure(failure, Stage.CHECK, Scope.MODEL)


def losses(before: Interface, after: Interface, name: str = "") -> Iterator[str]:
    """`name` is that of a model that is no repository."""
    if before.protocol != after.protocol:
        yield f"the protocol is now {after.protocol or 'triton'}, not {before.protocol or 'triton'}"
        return
    if before.chat and not after.chat:
        yield "the chat template is gone"
    if not (before.models or after.models):
        yield from _lost_tensors(before, after)
        return
    remaining = {model.name: model for model in _models(after, name)}
    for old in _models(before, name):
        if not (new := remaining.get(old.name)):
            yield f"the model {old.name} is gone"
            continue
        yield from (f"version {number} of {old.name} is gone" for number in old.versions if number not in new.versions)
        yield from (f"in {old.name}, {loss}" for loss in _lost_tensors(old, new))


def _models(interface: Interface, name: str) -> list[MemberInterface]:
    own = {field: getattr(interface, field) for field in Signature.model_fields}
    return interface.models or [MemberInterface(name=name, backend="", versions=[1], **own)]


def _lost_tensors(before: Signature, after: Signature) -> Iterator[str]:
    inputs, outputs = {t.name: t for t in after.inputs}, {t.name: t for t in after.outputs}
    for old in before.inputs:
        yield from _lost_of("input", old, inputs.get(old.name))
    was_required = {tensor.name for tensor in before.inputs if not tensor.optional}
    yield from (
        f"the input {t.name} is now required" for t in after.inputs if not (t.optional or t.name in was_required)
    )
    for old in before.outputs:
        yield from _lost_of("output", old, outputs.get(old.name))
    yield from _lost_shapes(before, after)


def _lost_of(role: str, old: Tensor, new: Tensor | None) -> Iterator[str]:
    if new is None:
        yield f"the {role} {old.name} is gone"
    elif new.datatype != old.datatype:
        yield f"the {role} {old.name} is now {new.datatype}, not {old.datatype}"
    elif role == "output" and not _could_be_same(old.shape, new.shape):
        yield f"the output {old.name} now has the shape {new.shape}, not {old.shape}"


def _could_be_same(old: list[int], new: list[int]) -> bool:
    return len(old) == len(new) and all(a == b or DYNAMIC in (a, b) for a, b in zip(old, new, strict=True))


def _lost_shapes(before: Signature, after: Signature) -> Iterator[str]:
    """A profile may have been split in several, so requests are tried: its corners, and just past each new one."""
    profiles, told = _profiles(after), set()
    for old in _profiles(before):
        corners = [{name: getattr(shapes, end) for name, shapes in old.items()} for end in ("max", "min", "opt")]
        for request in [*corners, *(_just_past(profile, old) for profile in profiles)]:
            refused = min((_refused(request, profile) for profile in profiles), key=len)
            for name in (name for name in refused if name not in told):
                told.add(name)
                yield f"the input {name} no longer takes the shape {request[name]}"


def _just_past(new: Mapping[str, ShapeRange], old: Mapping[str, ShapeRange]) -> dict[str, list[int]]:
    """The request that `old` took which comes first after the largest of `new`."""
    request = {name: shapes.max for name, shapes in old.items()}
    for name, shapes in old.items():
        if name in new and len(new[name].max) == len(shapes.max):
            axes = zip(shapes.min, new[name].max, shapes.max, strict=True)
            request[name] = [min(max(low, size + 1), high) for low, size, high in axes]
    return request


def _profiles(interface: Signature) -> list[dict[str, ShapeRange]]:
    fixed = {t.name: ShapeRange(min=t.shape, opt=t.shape, max=t.shape) for t in interface.inputs if not t.is_dynamic}
    return [fixed | profile for profile in interface.accepted_shapes or [{}]]


def _refused(request: Mapping[str, list[int]], profile: Mapping[str, ShapeRange]) -> list[str]:
    return [name for name, shape in request.items() if name in profile and not _is_within(shape, profile[name])]


def _is_within(shape: list[int], allowed: ShapeRange) -> bool:
    bounds = zip(allowed.min, shape, allowed.max, strict=False)
    return len(shape) == len(allowed.min) and all(low <= size <= high for low, size, high in bounds)
