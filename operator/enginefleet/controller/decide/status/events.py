"""Derives Kubernetes events from a change of a model's status."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginefleet.api.gpunode import EngineState
from enginefleet.api.model_status import ClassStatus, History, InterfaceChange, ModelState, ModelStatus
from enginefleet.api.phases import Phase, SleepPhase, is_asleep, phase_of, sleep_phase_of
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.api.tuning import ClassTuning
from enginefleet.diagnosis import Reason

_COMPILED_OR_COMPILING = (EngineState.BUILDING, EngineState.VERIFYING)


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


def events_between(before: ModelStatus, after: ModelStatus) -> list[Event]:
    events = list(_source_events(before, after.source)) if after.source else []
    events += _engine_events(before, after)
    events += _tuning_events(before.tuning or [], after.tuning or [])

    failure, last = after.last_failure_info, before.last_failure_info
    is_new = failure and not (last and (last.reason, last.time) == (failure.reason, failure.time))
    if failure and is_new and not any(event.reason == failure.reason for event in events):
        events.append(Event("Warning", failure.reason, f"{failure.message.rstrip('.')}. {failure.remedy}"))
    events += (Event("Warning", w.reason, w.message) for w in after.warnings or [] if w not in (before.warnings or []))
    change = after.interface_change
    if change and not any(event.reason == Reason.INTERFACE_CHANGED for event in events):
        events += _interface_events(before.interface_change, change)
    deployed = after.history.deployed
    if deployed and deployed != before.history.deployed:
        restored = after.history.failed_rollout is not None
        kind, reason = ("Warning", "RolledBack") if restored else ("Normal", "RollingOut")
        message = f"pods are moving to release {deployed.name}"
        left = before.history.deployed
        if left and (old := left.revision.weights_digest) != (new := deployed.revision.weights_digest):
            message += f", whose weights have the digest {new} in place of {old}"
        events.append(Event(kind, reason, message))
    if after.state == ModelState.READY and before.state != ModelState.READY:
        events.append(Event("Normal", "Ready", f"release {after.serving_release} serves"))
    if before.log_token and after.log_token != before.log_token:
        events.append(Event("Normal", "TokensRotated", "the model has a new transfer token and a new log token"))
    return [*events, *_phase_events(before.history, after.history)]


def _source_events(status: ModelStatus, after: PinnedSource) -> Iterator[Event]:
    before, digest = status.source, after.own_digest
    is_remembered = any(pin.digest == after.digest for pin in status.history.earlier_sources.values())
    fetched = Event("Normal", "Fetched", f"the source has the digest {digest}")
    if not before:
        yield fetched
    elif before.own_digest != digest:
        yield from () if is_remembered else (fetched,)
        yield Event("Normal", "WeightsChanged", f"the pinned digest changes from {before.own_digest} to {digest}")
    elif (was := before.origin) and (now := after.origin) and not was.holds_for(now):
        if now.checksums and now.checksums == was.checksums:  # its author may have forgotten to change it
            message = f"the checksum in the spec is that of the files already pinned, {digest}, so they stay"
            yield Event("Warning", "SourceNotRead", f"{message}. To take other files, change or remove it")
        elif not (now.checksums or is_remembered):
            yield fetched
    if after.samples_digest and after.samples_digest != (before.samples_digest if before else None):
        yield Event("Normal", "SamplesPinned", f"the validation samples have the digest {after.samples_digest}")


def _interface_events(before: InterfaceChange | None, after: InterfaceChange) -> Iterator[Event]:
    if not before or (before.revision, before.losses) != (after.revision, after.losses):
        yield Event("Warning", Reason.INTERFACE_CHANGED.value, after.summary)
    elif before.approve_command and not after.approve_command:
        yield Event("Normal", "InterfaceChangeApproved", f"revision {after.revision} is no longer held")


def _tuning_events(before: Sequence[ClassTuning], after: Sequence[ClassTuning]) -> Iterator[Event]:
    unfinished = {record.name for record in before if not record.result}
    for record in after:
        if record.name in unfinished and record.result and not record.result.failed:
            yield Event("Normal", "SearchEnded", f"{record.name}: {record.result}")


def _phase_events(before: History, after: History) -> Iterator[Event]:
    if after.sleep and is_asleep(after) and not is_asleep(before):
        to_whom = f" to {after.sleep.made_room_for}, which is waking" if after.sleep.made_room_for else ""
        yield Event("Normal", "Sleeping", f"the model is idle, and gives up its GPUs{to_whom}")
    if after.move and after.is_moving and not before.is_moving:
        yield Event("Normal", "Moved", after.move.message)
    if is_asleep(before) and sleep_phase_of(after) is SleepPhase.WAKING:
        yield Event("Normal", "Waking", "a request has come")
    step, last = (history.scaling and history.scaling.last_step for history in (after, before))
    if step and step != last:
        yield Event("Normal", step.reason, step.message)
    if after.deployed and after.canary_percent != before.canary_percent:
        name = after.deployed.name
        if phase_of(after) is Phase.CANARY:
            message = f"release {name} is to get {after.canary_percent}% of the requests"
            if (found := after.canary_difference) and found.release == name and before.deployed != after.deployed:
                message += f". Its difference from {found.baseline}: {found.summary}"
            yield Event("Normal", "Canary", message)
        elif after.deployed == before.deployed:
            yield Event("Normal", "Promoted", f"release {name} replaces the last good one")


def _engine_events(before: ModelStatus, after: ModelStatus) -> Iterator[Event]:
    """Yields each kind of event once for a revision, however many GPU classes build it."""
    revision = _revision_shown(after)
    is_same = revision == _revision_shown(before)
    if not is_same and revision == before.serving_revision:
        return  # a change was rolled back
    earlier = before.gpu_classes if is_same else []
    reported = {entry.reason for entry in earlier if entry.copies.failed}
    for entry in after.gpu_classes:
        if entry.copies.failed and entry.reason and entry.reason not in reported:
            reported.add(entry.reason)
            yield Event("Warning", entry.reason, f"{entry.name}: {entry.message}")

    building = [entry.name for entry in after.gpu_classes if entry.state == EngineState.BUILDING]
    if building and not any(entry.state in _COMPILED_OR_COMPILING or entry.copies.available for entry in earlier):
        yield Event("Normal", "Compiling", f"TensorRT has started on revision {revision}, for {', '.join(building)}")
    if (verified := _verified_classes(after.gpu_classes)) and not _verified_classes(earlier):
        yield Event("Normal", "EngineVerified", f"revision {revision} answered correctly on {', '.join(verified)}")


def _revision_shown(status: ModelStatus) -> str | None:
    """Returns the revision that `status.gpuClasses` describes."""
    deployed = status.history.deployed
    return status.target_revision or (deployed.revision.name if deployed else None)


def _verified_classes(classes: Sequence[ClassStatus]) -> list[str]:
    """Returns the classes that have a verified engine, or none while some class still works on its first."""
    wanted = [entry for entry in classes if entry.copies.total]
    have_ended = all(entry.copies.available or entry.copies.failed for entry in wanted)
    return [entry.name for entry in wanted if entry.copies.available] if have_ended else []
