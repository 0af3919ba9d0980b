"""Finds the stored searches that hold for a spec, and so the settings that its revision has."""

from collections.abc import Sequence

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.tuning import ClassTuning, SearchLimits, SearchProgress

MAX_EARLIER = 24


def stored_records(model: InferenceModel) -> list[ClassTuning]:
    """Returns all of the model's records, the newest first."""
    return [*(model.status.tuning or []), *model.status.history.earlier_tuning]


def records_for(model: InferenceModel, subject: str) -> dict[str, ClassTuning]:
    """Returns each GPU class's newest record whose setting the spec allows."""
    return {
        record.name: record
        for record in reversed(stored_records(model))
        if record.subject == subject and _allows(model.spec.search_limits(record.name), record.limits)
    }


def with_tuned_settings(ordinary: Release, model: InferenceModel) -> Release:
    records = records_for(model, ordinary.tuning_subject) if stored_records(model) else {}
    if not (tuned := {name: record.setting for name, record in sorted(records.items()) if record.setting}):
        return ordinary
    return ordinary.replace(revision=ordinary.revision.replace(tuned=tuned).named_for(model.metadata))


def earlier_records(model: InferenceModel, current: Sequence[ClassTuning]) -> list[ClassTuning]:
    """Returns the results to keep for a rollback or an undone edit, without their trials."""
    superseded = {record.name: records_for(model, record.subject).get(record.name) for record in current}
    kept = (record for record in stored_records(model) if record is not superseded.get(record.name))
    results = [record.replace(progress=SearchProgress()) for record in kept if record.result or record.setting]
    return results[:MAX_EARLIER]


def _allows(now: SearchLimits | None, then: SearchLimits) -> bool:
    """Whether a setting may stay. After a new latency limit, it does until the next search has ended."""
    return now is not None and now.serving >= then.serving and now.memory_mib == then.memory_mib
