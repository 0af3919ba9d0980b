"""An InferenceModel during an import, and the finished result."""

from dataclasses import dataclass, field
from enum import Enum

from enginefleet.api.names import API_VERSION
from enginefleet.api.schema import Json


class ModelServer(Enum):
    """The program that KServe ran."""

    TRITON = "tritonserver"
    HUGGING_FACE = "huggingfaceserver"
    VLLM = "vllm"


@dataclass(frozen=True)
class ImportedModel:
    """A finished manifest, with a note for each setting that was not imported."""

    manifest: Json
    not_imported: list[str]


@dataclass
class ModelDraft:
    """The parts of an InferenceModel that have been imported so far."""

    name: str
    given_uri: str | None
    """The value of `--storage-uri`, which overrides the service's own storage settings."""
    spec: Json = field(default_factory=dict)
    llm: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, key: str, entries: Json | None) -> None:
        if entries:
            self.spec[key] = self.spec.get(key, {}) | entries


def manifest_of(metadata: Json, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": "InferenceModel", "metadata": metadata, "spec": spec}
