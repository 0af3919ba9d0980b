"""What `status` and `explain` both say of a model as a whole. Pure."""

from enginefleet.api.model import InferenceModel


def warnings_of(model: InferenceModel) -> list[str]:
    status, warnings = model.status, []
    if status.conditions and status.observed_generation < model.metadata.generation:
        warnings.append("the operator has not yet seen the latest change, so this describes the spec before it")
    # The message of a change that is held lists its losses already.
    if (change := status.interface_change) and not change.approve_command:
        warnings.append(change.summary)
    return warnings + [notice.message for notice in status.warnings or []]


def notes_of(model: InferenceModel) -> list[str]:
    status, notes = model.status, []
    if canary := status.canary:
        notes.append(f"The canary is revision {canary.revision}. The other requests go to {status.serving_revision}")
    if status.placeholders:
        notes.append(f"Placeholder pods ask an autoscaler for room for {status.placeholders} more")
    if status.access and status.access.callers:
        notes.append(f"May be called by: {'; '.join(status.access.callers)}")
    return notes
