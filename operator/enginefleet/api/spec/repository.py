"""The models of a Triton repository: what was read from their files, and the options that a spec may give them."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import MAX_PROFILES, EngineOptions, Profile, Validation

MAX_MODELS = 32
MAX_MODEL_OPTIONS = 16  # entries of `models`; more would cost the API server too much to validate
ONNX_RUNTIME, TENSORRT, ENSEMBLE = "onnxruntime", "tensorrt", "ensemble"


class RepositoryModel(Schema):
    name: str
    """The model's directory, which is also the name that clients call."""
    backend: str
    """The backend in the source repository, such as `python`, `ensemble` or `onnxruntime`."""
    graphs: dict[str, str] | None = None
    """For each served version of an ONNX model, a hash of its graph and of the shapes in its config.pbtxt."""
    instances: int | None = None
    """The instance count of an ONNX model, if it is above 1."""


class ModelOptions(Schema):
    backend: Literal["tensorrt", "onnxruntime"] | None = None
    """With `onnxruntime`, the ONNX file is served unchanged, and no engine is built for it."""
    precision: Literal["fp32", "fp16"] | None = None
    """Overrides `build.precision`."""
    keep_fp32: list[Annotated[str, Field(min_length=1, max_length=256)]] | None = Field(None, max_length=64)
    """Overrides `build.keepFp32`."""
    profiles: list[Profile] | None = Field(None, max_length=MAX_PROFILES)
    """Overrides `build.profiles`."""
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """Overrides `max_batch_size` in the model's config.pbtxt, and `build.maxBatchSize`."""
    workspace_mib: int | None = Field(None, ge=1, alias="workspaceMiB")
    """Overrides `build.workspaceMiB`."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """Overrides `build.optimizationLevel`."""
    validation: Validation | None = None
    """Overrides the spec's `validation`."""

    def engine_options(self, base: EngineOptions) -> EngineOptions:
        given = {name: getattr(self, name, None) for name in EngineOptions.model_fields}
        return base.replace(**{name: value for name, value in given.items() if value is not None})


OptionsByModel = Annotated[dict[str, ModelOptions], Field(max_length=MAX_MODEL_OPTIONS)]
