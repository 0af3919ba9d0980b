"""Keeps `status.releases`, and the specs that a rollback restores."""

import json
from collections.abc import Iterator, Mapping, Sequence

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ClassStatus, FailureInfo, History, ModelStatus, Release
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.releases import MAX_RELEASES, Outcome, ReleaseRecord, ReleaseSpec
from enginefleet.api.schema import Json
from enginefleet.api.source.fetch import SourcePart
from enginefleet.controller.decide.releases.rollback import cached_sources, previous_release
from enginefleet.controller.decide.releases.specs import differences, release_fields, without_credentials
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.diagnosis import Reason

_MAX_CHANGES = _MAX_CLASSES = 8
_LONGEST_CHANGE, _LONGEST_VALUE, _LONGEST_URI = 120, 24, 512
_MAX_SPEC_BYTES = 128 << 10  # of all releases together


def release_list(
    decisions: Decisions, classes: Sequence[ClassStatus], stalled_by: FailureInfo | None
) -> tuple[list[ReleaseRecord], dict[str, ReleaseSpec]]:
    """Returns the releases, the newest first, and their specs. `classes` and `stalled_by` are the target's."""
    model, history, target = decisions.snapshot.model, decisions.rollout.history, decisions.target.release
    records, specs = _with_earlier_releases(model.status), dict(history.release_specs)
    # A suspended model's target is not its spec's.
    if target and (source := decisions.source.current) and not model.spec.suspend:
        specs[target.name] = _spec_of(target, release_fields(model), model.namespace)
        if _is_new(target, records, model.status):
            changes, now = _changes(target, specs, model.status.history), decisions.snapshot.now.replace(microsecond=0)
            records.insert(0, ReleaseRecord(name=target.name, time=now, digest=source.own_digest, changes=changes))
        own = _latest_entries(records)[target.name]
        uri = without_credentials(model.spec.storage_uri)[:_LONGEST_URI]
        records[own] = _with_figures(records[own], classes, history).replace(storage_uri=uri)

    for name, index in _latest_entries(records).items():
        is_target = target is not None and name == target.name
        records[index] = _with_outcome(records[index], history, is_target, stalled_by if is_target else None)
    cached = cached_sources(decisions.placements, decisions.snapshot)
    on_nodes = {name for name, kept in specs.items() if not kept.parts_not_in(cached)}
    records = _last_ten(model, records, specs)
    specs = _bounded(records, specs)
    return [record.replace(on_nodes=record.name in on_nodes & specs.keys()) for record in records], specs


def _with_earlier_releases(status: ModelStatus) -> list[ReleaseRecord]:
    """Returns the list, with the releases that an earlier enginefleet made. Their specs are not known."""
    listed = {record.name for record in status.releases}
    digests = {each.name: each.revision.source_digest for each in status.history.releases if each.name not in listed}
    return [*status.releases, *(ReleaseRecord(name=name, digest=digest) for name, digest in digests.items())]


def _latest_entries(records: Sequence[ReleaseRecord]) -> dict[str, int]:
    """Returns the index of each release's newest entry, which is the only one that may still change."""
    return {record.name: index for index, record in reversed(list(enumerate(records)))}


def _last_ten(
    model: InferenceModel, records: Sequence[ReleaseRecord], specs: Mapping[str, ReleaseSpec]
) -> list[ReleaseRecord]:
    """Drops the oldest entries. No run of failed edits may push out the release that serves, or the one before."""
    kept = list(records)
    while len(kept) > MAX_RELEASES:
        serving = next((record for record in kept if record.outcome is Outcome.SERVING), None)
        replaced = next((record for record in kept if record.outcome is Outcome.REPLACED), None)
        needed = (serving, replaced, previous_release(model, kept, specs))
        kept.remove(next(record for record in reversed(kept) if record not in needed))
    return kept


def _spec_of(release: Release, fields: Json, namespace: str) -> ReleaseSpec:
    revision = release.revision
    keys = {SourcePart.MODEL: revision.source_key(namespace), SourcePart.SAMPLES: revision.samples_key(namespace)}
    return ReleaseSpec(
        spec=fields,
        revisions=[part.revision.name for part in release.parts],
        sources={part.value: key for part, key in keys.items() if key},
    )


def _is_new(target: Release, records: Sequence[ReleaseRecord], status: ModelStatus) -> bool:
    """Whether the spec has just come to ask for the release. Going back to one that has pods adds no entry."""
    under_way = (status.target_release, *(release.name for release in status.history.releases))
    return target.name not in under_way or all(record.name != target.name for record in records)


def _changes(target: Release, specs: Mapping[str, ReleaseSpec], history: History) -> list[str]:
    if not (before := history.known_release):
        return ["first release"]
    changes = ["files"] if before.revision.weights_digest != target.revision.weights_digest else []
    if earlier := specs.get(before.name):
        changes += [_described(*found) for found in differences(earlier.spec, specs[target.name].spec)]
    changes += _unwritten_changes(before, target)
    shown = [change[:_LONGEST_CHANGE] for change in changes or ["the chart's settings"]]
    more = len(shown) - _MAX_CHANGES + 1
    return shown if more <= 1 else [*shown[: _MAX_CHANGES - 1], f"and {more} more"]


def _described(field: str, old: object, new: object) -> str:
    """Shows the values only if they are short and plain. Lists such as `env` may hold secrets."""
    values = [
        "default" if value is None else value if isinstance(value, str) else json.dumps(value) for value in (old, new)
    ]
    is_plain = not any(isinstance(value, list | dict) for value in (old, new))
    is_shown = is_plain and "Uri" not in field and max(map(len, values)) <= _LONGEST_VALUE
    return f"{field}: {' -> '.join(values)}" if is_shown else field


def _unwritten_changes(before: Release, after: Release) -> Iterator[str]:
    """Yields the causes of a release that are no field of the spec."""
    old, new = before.revision, after.revision
    causes = {
        "samples": old.samples_digest != new.samples_digest
        and old.validation.samples_uri == new.validation.samples_uri,
        "tuned settings": old.tuned != new.tuned and old.weights_digest == new.weights_digest,
        "restart": before.restarted_at != after.restarted_at,
        "rebuild": old.rebuild != new.rebuild,
        "the runtime's definition": old.runtime_name == new.runtime_name and old.runtime != new.runtime,
        "upgrade of enginefleet": (before.template, old.conversion) != (after.template, new.conversion),
    }
    yield from (cause for cause, has_changed in causes.items() if has_changed)


def _with_outcome(
    record: ReleaseRecord, history: History, is_target: bool, failure: FailureInfo | None
) -> ReleaseRecord:
    is_deployed = history.deployed is not None and record.name == history.deployed.name
    if is_target and history.failed_rollout:
        failure = history.failed_rollout.problem
    if history.still_serves(record.name):
        return record.replace(outcome=Outcome.SERVING, reason=None)
    if failure:
        return record.replace(outcome=_failed_outcome(record, failure, history), reason=failure.reason)
    if is_deployed and (is_target or not record.outcome.is_bad):
        outcome = Outcome.CANARY if phase_of(history) is Phase.CANARY else Outcome.ROLLING_OUT
        return record.replace(outcome=outcome, reason=None)
    if is_target:
        return record.replace(outcome=Outcome.BUILDING, reason=None)
    if record.outcome.is_bad:
        return record
    ended = Outcome.WITHDRAWN if record.outcome is Outcome.CANARY else Outcome.ABANDONED
    return record.replace(outcome=Outcome.REPLACED if record.outcome.is_good else ended)


def _failed_outcome(record: ReleaseRecord, failure: FailureInfo, history: History) -> Outcome:
    if record.outcome in (Outcome.CANARY, Outcome.WITHDRAWN) or failure.reason.startswith("Canary"):
        return Outcome.WITHDRAWN
    if history.failed_rollout:
        return Outcome.ROLLED_BACK
    is_wait = failure.reason == Reason.INTERFACE_CHANGED or failure.reason not in set(Reason)
    return Outcome.HELD if is_wait else Outcome.FAILED


def _with_figures(record: ReleaseRecord, classes: Sequence[ClassStatus], history: History) -> ReleaseRecord:
    """Adds what has been measured. A figure stays when the nodes that measured it have gone."""
    errors = [entry.relative_error for entry in classes if entry.relative_error is not None]
    speeds = [(entry.name, entry.speed.requests_per_second) for entry in classes if entry.speed]
    if (difference := history.canary_difference) and difference.release == record.name:
        record = record.replace(canary_difference=difference.local_error or difference.relative_error)
    return record.replace(
        relative_error=max(errors, default=record.relative_error),
        requests_per_second=dict(speeds[:_MAX_CLASSES]) or record.requests_per_second,
    )


def _bounded(records: Sequence[ReleaseRecord], specs: Mapping[str, ReleaseSpec]) -> dict[str, ReleaseSpec]:
    """Returns the specs of the releases that are good or may become so, the newest first, as far as they fit."""
    kept, room = {}, _MAX_SPEC_BYTES
    for name in dict.fromkeys(record.name for record in records if not record.outcome.is_bad):
        if name in specs and (size := len(json.dumps(specs[name].spec))) <= room:
            kept[name], room = specs[name], room - size
    return kept
