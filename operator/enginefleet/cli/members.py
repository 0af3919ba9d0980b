"""A repository's models, as `status` and `explain` show them. Pure."""

from enginefleet.api.interface import ModelInterface, Tensor
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.schema import Schema


class RepositoryModelRow(Schema):
    name: str
    backend: str
    versions: str = ""
    tensors: str = ""
    note: str = ""


def repository_rows(status: ModelStatus) -> list[RepositoryModelRow]:
    """Those that serve, or until then those that were fetched."""
    if status.interface and status.interface.models:
        return [_served(model) for model in status.interface.models]
    fetched = (status.source and status.source.members) or []
    return [RepositoryModelRow(name=member.name, backend=member.backend, note="fetched") for member in fetched]


def _served(model: ModelInterface) -> RepositoryModelRow:
    note = f"calls {', '.join(model.steps)}" if model.steps else ""
    if model.joining:
        joined = f"joins requests, up to {model.max_batch_size}"
        note = joined if model.joining.enabled else f"joins no requests: {model.joining.reason}"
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
