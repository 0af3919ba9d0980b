"""The warnings, notes and repository models that `status` and `explain` both show."""

from enginefleet.api.interface import ModelInterface, Tensor
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.phases import is_asleep
from enginefleet.api.schema import Schema
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.rollout.suspension import settings_in_force


class RepositoryModelRow(Schema):
    """One model of a Triton repository."""

    name: str
    backend: str
    versions: str = ""
    tensors: str = ""
    note: str = ""


def warnings_of(model: InferenceModel) -> list[str]:
    status, warnings = model.status, []
    if status.conditions and status.observed_generation < model.metadata.generation:
        warnings.append("the operator has not yet seen the latest change, so this describes the spec before it")
    # The message of a change that awaits approval already lists what it would break.
    if (change := status.interface_change) and not change.approve_command:
        warnings.append(change.summary)
    return warnings + [notice.message for notice in status.warnings or []]


def notes_of(model: InferenceModel) -> list[str]:
    status, notes = model.status, []
    if autoscaling := settings_in_force(model).autoscaling:
        notes.append(_autoscaling_note(model, autoscaling))
    if canary := status.canary:
        notes.append(f"The canary is release {canary.release}. The other requests go to {status.serving_release}")
        if difference := canary.difference:
            notes.append(f"Its difference: {difference.summary}")
    if status.placeholders:
        notes.append(f"Placeholder pods ask an autoscaler for room for {status.placeholders} more")
    if status.access and status.access.callers:
        terms = " with a token" * status.access.tokens + " over TLS" * status.access.tls
        notes.append(f"May be called{terms} by: {'; '.join(status.access.callers)}")
    return notes


def _autoscaling_note(model: InferenceModel, autoscaling: Autoscaling) -> str:
    if not model.spec.replicas:
        return "Autoscaling starts no pod while `replicas` is 0"
    least, most = autoscaling.min_replicas, autoscaling.max_replicas
    pods = model.status.desired_replicas or least
    return (
        f"Autoscaling wants {pods} pod{'s' * (pods > 1)}{' when awake' * is_asleep(model.status.history)} "
        f"({least} to {most}), for a p99 within {autoscaling.target_latency_ms} ms"
    )


def repository_rows(status: ModelStatus) -> list[RepositoryModelRow]:
    """Returns a row for each model that is served, or until then for each that was fetched."""
    if status.interface and status.interface.models:
        return [_served_row(model) for model in status.interface.models]
    fetched = (status.source and status.source.members) or []
    return [RepositoryModelRow(name=model.name, backend=model.backend, note="fetched") for model in fetched]


def _served_row(model: ModelInterface) -> RepositoryModelRow:
    note = f"calls {', '.join(model.steps)}" if model.steps else ""
    if model.joining:
        batching = f"dynamic batching, up to {model.max_batch_size}"
        note = batching if model.joining.enabled else f"no dynamic batching: {model.joining.reason}"
    if model.sequence_idle_seconds:
        note = "; ".join(filter(None, ["stateful", note]))
    return RepositoryModelRow(
        name=model.name,
        backend=model.backend,
        versions=", ".join(map(str, model.versions)),
        tensors=f"{_names(model.inputs)} -> {_names(model.outputs)}" if model.inputs else "",
        note=note,
    )


def _names(tensors: list[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)
