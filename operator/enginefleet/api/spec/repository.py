"""The models of a Triton repository: what its files say of them, and what a spec may say."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import MAX_PROFILES, EngineOptions, Profile, Validation

MAX_MODELS = 32
MAX_MODEL_OPTIONS = 16  # entries of `models`; more would cost the API server too much
ONNX_RUNTIME, TENSORRT, ENSEMBLE = "onnxruntime", "tensorrt", "ensemble"


class RepositoryModel(Schema):
    name: str
    """Its directory, and the name that clients call."""
    backend: str
    """As saved, such as `python`, `ensemble` or `onnxruntime`."""
    graphs: dict[str, str] | None = None
    """For an ONNX model, by served version: a hash of the graph and of what its config.pbtxt says of its shapes."""
    instances: int | None = None
    """For an ONNX model, its instance count if that is above 1."""


class ModelOptions(Schema):
    backend: Literal["tensorrt", "onnxruntime"] | None = None
    """`onnxruntime` serves the ONNX file as it is, and builds no engine for it."""
    precision: Literal["fp32", "fp16"] | None = None
    """In place of `build.precision`."""
    keep_fp32: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(None, max_length=64)
    """In place of `build.keepFp32`."""
    profiles: list[Profile] | None = Field(None, max_length=MAX_PROFILES)
    """In place of `build.profiles`."""
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """In place of `max_batch_size` in its config.pbtxt, and of `build.maxBatchSize`."""
    workspace_mib: int | None = Field(None, ge=1, alias="workspaceMiB")
    """In place of `build.workspaceMiB`."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """In place of `build.optimizationLevel`."""
    validation: Validation | None = None
    """In place of the spec's `validation`."""

    def engine_options(self, base: EngineOptions) -> EngineOptions:
        given = {name: getattr(self, name, None) for name in EngineOptions.model_fields}
        return base.replace(**{name: value for name, value in given.items() if value is not None})


OptionsByModel = Annotated[dict[str, ModelOptions], Field(max_length=MAX_MODEL_OPTIONS)]
