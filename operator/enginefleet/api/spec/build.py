"""The parts of a spec that shape a model's engines, their accuracy check and their Triton configuration."""

import math
from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.llm import LlmOptions, PromptCheck

MAX_RANK = 8  # TensorRT's own limit
MAX_PROFILES = 16

EnginePrecision = Literal["fp32", "fp16", "int8", "fp8"]
Precision = Literal["fp32", "fp16", "int8", "fp8", "auto"]
QUANTIZED: tuple[EnginePrecision, ...] = ("int8", "fp8")
CALIBRATED: tuple[Precision, ...] = (*QUANTIZED, "auto")
LEAST_SM_FOR_FP8 = 89

Shape = Annotated[list[Annotated[int, Field(ge=0, le=2**31 - 1)]], Field(max_length=MAX_RANK)]


def quantized_among(asked: set[str | None]) -> list[EnginePrecision]:
    """Returns the quantized precisions that are asked for by name, or all of them for `auto`."""
    return [precision for precision in QUANTIZED if {precision, "auto"} & asked]


def _ordered(low: str, high: str) -> ValidationRule:
    # CEL has no zip before Kubernetes 1.33, so the rule lists the axes.
    return ValidationRule(
        f"{low} must not be above {high} in any dimension",
        f"{list(range(MAX_RANK))}.all(i, i >= size(self.{low}) || i >= size(self.{high})"
        f" || self.{low}[i] <= self.{high}[i])",
        lambda shapes: all(a <= b for a, b in zip(getattr(shapes, low), getattr(shapes, high), strict=True)),
        field=low,
    )


class ShapeRange(Schema):
    min: Shape
    """The smallest shape that the engine accepts, batch axis included."""
    opt: Shape
    """The usual shape, for which TensorRT tunes."""
    max: Shape
    """The largest shape that the engine accepts."""

    rules = (
        ValidationRule(
            "min, opt and max must have the same number of dimensions",
            "size(self.min) == size(self.opt) && size(self.opt) == size(self.max)",
            lambda shapes: len(shapes.min) == len(shapes.opt) == len(shapes.max),
        ),
        _ordered("min", "max"),
        _ordered("min", "opt"),
        _ordered("opt", "max"),
    )


Profile = Annotated[dict[str, ShapeRange], Field(min_length=1, max_length=128)]


class EngineOptions(Schema):
    """The options that change the compiled plan."""

    precision: Precision | None = None
    """By default, the graph is built as it is. `fp32` also keeps its types, with TF32 off. `fp16` converts the graph,
    and keeps the types of its inputs and outputs. `int8` and `fp8` also quantize its layers with weights. `auto`
    serves the graph as it is, and then each GPU class's fastest precision that `validation` accepts. The last three
    are for the format `onnx`, and need samples."""
    keep_fp32: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=64)
    """With `fp16` or a lower precision, further nodes to keep in FP32. Each entry is an operator type, or a node name
    in which `*` and `?` are wildcards."""
    profiles: list[Profile] = Field([], max_length=MAX_PROFILES)
    """TensorRT optimization profiles. Each maps an input's name, or `"*"` for every other dynamic input, to its range
    of shapes. What is left out is derived from the graph."""
    max_batch_size: int | None = Field(None, ge=1, le=65536)
    """The largest batch. Without it, a derived profile uses 8."""
    workspace_mib: int | None = Field(None, ge=1, alias="workspaceMiB")
    """The GPU scratch memory that the engine may use. By default, TensorRT chooses."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """TensorRT's builder optimization level. Higher levels take longer to build."""
    llm: LlmOptions = LlmOptions()
    """The options of a `tensorrt-llm` model, which takes these in place of `precision`, `keepFp32`, `profiles`,
    `maxBatchSize`, `workspaceMiB` and `optimizationLevel`."""

    @property
    def converts_to_fp16(self) -> bool:
        return self.precision in ("fp16", *QUANTIZED)


class Build(EngineOptions):
    scope: Literal["Class", "Node"] = "Class"
    """With `Class`, one node of each GPU class compiles the engine and the others copy it. With `Node`, each node
    compiles its own."""
    share_gpu: bool = True
    """Whether a build may use the free memory of a GPU that is serving, when no GPU is free."""
    timeout_seconds: int = Field(3600, ge=1, le=86400)
    """The time after which a build or a verification is killed."""
    verbose_log: bool = False
    """Whether the next build and verification log TensorRT's and Triton's verbose output. Changing it starts no
    build."""

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**{name: getattr(self, name) for name in EngineOptions.model_fields})


class SampleTensor(Schema):
    shape: Shape
    """The shape, batch axis included."""
    data: list[float] = Field(min_length=1, max_length=4096)
    """The values, in row-major order."""

    @property
    def is_whole(self) -> bool:
        """Whether `data` has exactly as many values as `shape` needs."""
        return math.prod(self.shape) == len(self.data)


class Validation(Schema):
    max_relative_error: float | None = Field(None, gt=0)
    """The largest relative L2 error that any output may have against ONNX Runtime. The limits for single values,
    slices and decisions grow with it. The default depends on the precision. With `int8` and `fp8`, it holds over all
    held-out rows together. Only a file that is quantized already may add its own rounding to it."""
    min_cosine: float | None = Field(None, gt=0, le=1)
    """The lowest mean cosine that an output may have to the float model's, on the samples. For `int8` and `fp8`, it
    takes the place of the default `maxRelativeError`."""
    min_top_class_agreement: float | None = Field(None, gt=0, le=1)
    """The lowest share of the samples for which an output of class scores must have the float model's top class. For
    `int8` and `fp8`, it takes the place of the default `maxRelativeError` for those outputs."""
    samples: list[Annotated[dict[str, SampleTensor], Field(max_length=128)]] = Field([], max_length=8)
    """Sample requests, each of which maps an input's name to a tensor. They replace the generated inputs, and are
    repeated or cut to fit each profile's shapes."""
    samples_uri: str | None = Field(None, max_length=4096)
    """The URI of an `.npz` file of real inputs, by name. It is fetched like the model, with the same credentials. Not
    for a repository."""
    compare_outputs: bool = True
    """Whether outputs are compared with ONNX Runtime's. Turn it off only for a graph with plugins, which ONNX Runtime
    cannot run. NaN and Inf still fail the check."""
    prompts: list[PromptCheck] | None = Field(None, max_length=16)
    """For a language model, prompts with a known answer. The other fields of `validation` are for ONNX graphs."""

    rules = (
        ValidationRule(
            "needs samples for minCosine and minTopClassAgreement, and cannot have compareOutputs: false with them",
            "!has(self.minCosine) && !has(self.minTopClassAgreement)"
            " || (!has(self.compareOutputs) || self.compareOutputs)"
            " && (has(self.samplesUri) && self.samplesUri != '' || has(self.samples) && size(self.samples) > 0)",
            lambda validation: not validation.limits_loss or (validation.compare_outputs and validation.has_samples),
        ),
    )

    @property
    def limits_loss(self) -> bool:
        """Whether a limit is set that is measured over all samples together."""
        return bool(self.min_cosine or self.min_top_class_agreement)

    @property
    def has_samples(self) -> bool:
        return bool(self.samples_uri or self.samples)


class DynamicBatching(Schema):
    enabled: bool = True
    """Whether Triton combines requests into batches, where the model has a batch axis."""
    max_queue_delay_microseconds: int = Field(0, ge=0)
    """How long a request may wait for others to fill its batch."""
    preferred_batch_sizes: list[Annotated[int, Field(ge=1)]] = Field([], max_length=16)
    """The batch sizes that Triton tries to form."""


class TritonOptions(Schema):
    dynamic_batching: DynamicBatching = DynamicBatching()
    """The settings of Triton's dynamic batcher."""
    instance_count: int = Field(1, ge=1, le=64)
    """The number of model instances that run side by side on a pod's GPU."""
    cuda_graphs: bool = False
    """Whether Triton captures CUDA graphs."""
    warmup: bool = False
    """Whether each instance runs a request on each profile before the pod is ready."""
