"""An InferenceModel while it is put together, and when it is done."""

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
    manifest: Json
    left_behind: list[str]


@dataclass
class ModelDraft:
    name: str
    given_uri: str | None
    """From `--storage-uri`. It replaces every storage form."""
    spec: Json = field(default_factory=dict)
    llm: Json = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, key: str, entries: Json | None) -> None:
        if entries:
            self.spec[key] = self.spec.get(key, {}) | entries


def manifest_of(metadata: Json, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": "InferenceModel", "metadata": metadata, "spec": spec}
