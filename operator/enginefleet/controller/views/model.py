"""Parses an InferenceModel, or records why it cannot be read."""

from dataclasses import dataclass

from pydantic import ValidationError

from enginefleet.api.model import InferenceModel
from enginefleet.api.schema import Json, Metadata
from enginefleet.controller.views.raw import metadata_of


@dataclass(frozen=True)
class UnreadableModel:
    """A stored model that fails validation. Its pods, engines and labels are all left as they are."""

    metadata: Metadata
    why: str
    has_been_told: bool
    """Whether its status already says why."""


def parse_model(raw: Json) -> InferenceModel | UnreadableModel:
    try:
        return InferenceModel.model_validate(raw)
    except ValidationError as error:
        fault = error.errors()[0]
        why = f"the operator cannot read {'.'.join(map(str, fault['loc']))}: {fault['msg']}"[:500]
        return UnreadableModel(
            metadata_of(raw), why, raw.get("status", {}).get("lastFailureInfo", {}).get("message") == why
        )
