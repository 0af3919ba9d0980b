"""A model's inputs and outputs, and what verification measured of its engine."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from enginefleet.api.calibration import Loss
from enginefleet.api.protocols import ProtocolName
from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import ShapeRange

DYNAMIC = -1
LONGEST_REASON, LONGEST_ANSWER = 400, 60
MAX_CURVE_POINTS = 8
_MAX_TENSORS = 4096  # more than fit in an interface's limit in bytes


class Tensor(Schema):
    name: str
    """The name that requests and responses use."""
    datatype: str
    """The data type, as Triton's protocol spells it, such as `FP32`."""
    shape: list[int]
    """The shape, in which -1 marks a dynamic dimension."""
    optional: bool | None = None
    """Whether a request may leave this input out."""

    @property
    def is_dynamic(self) -> bool:
        return DYNAMIC in self.shape


class BatchingStatus(Schema):
    enabled: bool
    """Whether Triton combines requests into batches."""
    reason: str | None = Field(None, max_length=LONGEST_REASON)
    """Why dynamic batching is off."""


class Signature(Schema):
    """The inputs, outputs and limits of one Triton model."""

    inputs: list[Tensor]
    """The tensors of a request."""
    outputs: list[Tensor]
    """The tensors of a response."""
    max_batch_size: int = 0
    """Triton's `max_batch_size`, which is 0 for a model without a batch axis."""
    accepted_shapes: list[dict[str, ShapeRange]] = []
    """The ranges of shapes, batch axis included, of which a request must fit one."""
    derived_inputs: list[str] | None = Field(None, max_length=_MAX_TENSORS)
    """The inputs whose accepted shapes were derived from the graph, since `build.profiles` left them open."""
    joining: BatchingStatus | None = None
    """Whether dynamic batching is on, and if not, why."""
    comparisons: dict[str, Annotated[str, Field(max_length=LONGEST_REASON)]] | None = Field(
        None, max_length=_MAX_TENSORS
    )
    """How each output was compared with the original graph's."""


class ModelInterface(Signature):
    """The interface of one model of a repository."""

    name: str
    """The name that clients call."""
    backend: str
    """The backend that serves it, such as `tensorrt`, `python` or `ensemble`."""
    versions: list[int]
    """The versions that are served. The other fields describe the highest."""
    steps: list[str] | None = None
    """The models that an ensemble calls."""
    sequence_idle_seconds: float | None = None
    """How long Triton keeps a sequence that gets no request. Only a stateful model, which has `sequence_batching`, has
    this."""
    decoupled: bool | None = None
    """Whether the model has a decoupled transaction policy, and so refuses HTTP's `infer` and unary gRPC calls."""


class Interface(Signature):
    """What clients send to a revision, and what they get back."""

    protocol: ProtocolName | None = None
    """It is `openai` if clients use that API, and so send no tensors."""
    chat: bool | None = None
    """With `openai`, whether the checkpoint has a chat template. Without one, only `/v1/completions` answers."""
    entry: str | None = None
    """For a repository, the model that `url` and the fields above describe."""
    models: list[ModelInterface] | None = None
    """For a repository, the interface of each of its models."""


class SpeedBasis(StrEnum):
    """How a speed was measured, from the most reliable to the least."""

    STEADY = "Steady"
    BRIEF = "Brief"
    BUSY_GPU = "BusyGpu"


class CurvePoint(Schema):
    """How one pod answers while it has a number of requests at once."""

    in_flight: int
    """The requests that the pod has at once."""
    latency_ms: float
    """How long each takes, or for a language model its first token."""
    requests_per_second: float
    """The requests that the pod answers each second, if each is followed by another."""


class Speed(Schema):
    requests_per_second: float
    """The requests that one pod answers each second, by Triton's own clock. It is measured at the first profile's `opt`
    shape, or for a language model at full batch."""
    basis: SpeedBasis
    """How it was timed. `Steady` is for seconds on a GPU that no pod had, and `Brief` for up to half a second there.
    `BusyGpu` is beside a pod, so the figure may be too low. A more reliable figure replaces a less reliable one."""
    shape: str | None = Field(None, max_length=LONGEST_REASON)
    """The request that was timed, such as `input_ids 1x128`."""
    curve: list[CurvePoint] | None = Field(None, max_length=MAX_CURVE_POINTS)
    """Latency against load, from one request at a time to as many as the pod can work on at once."""
    batched: bool | None = None
    """Whether Triton batches requests. Each request of the curve then has one row of `shape`."""

    @classmethod
    def of(cls, requests_per_second: float, basis: SpeedBasis) -> Self:
        return cls(requests_per_second=float(f"{requests_per_second:.3g}"), basis=basis)


class Measurements(Schema):
    relative_error: float | None = None
    """The largest relative L2 error of any output against the reference in `comparedWith`."""
    cosine: float | None = None
    """The lowest of the outputs' mean cosines to the float model's, on the samples. It is measured in INT8 and FP8, and
    if `validation` has `minCosine` or `minTopClassAgreement`."""
    top_class_agreement: float | None = None
    """The share of the same samples that get the float model's top class, if an output holds class scores."""
    compared_with: str | None = Field(None, max_length=LONGEST_REASON)
    """The reference that the engine's answers were compared with."""
    real_samples: bool | None = None
    """Whether the inputs were the user's own samples, rather than generated ones."""
    not_checked: str | None = Field(None, max_length=LONGEST_REASON)
    """What verification left out, and why."""
    latency_milliseconds: float | None = None
    """The median time of a request at the first profile's `opt` shape, through Triton on loopback. For a language
    model, it is the time of one short prompt with an answer of up to 128 tokens."""
    throughput_per_second: float | None = None
    """The batch items answered each second in the same run, with one client. For a language model, it is the requests
    each second at full batch."""
    greedy_answer: str | None = Field(None, max_length=LONGEST_ANSWER)
    """For a language model, its greedy answer to a prompt that starts counting."""
    answer_hashes: str | None = Field(None, max_length=128)
    """For a language model, two hexadecimal digits for its answer to each of a fixed set of prompts. They show whether
    GPUs agree."""
    speed: Speed | None = None
    """The speed by which the router weights pods of this GPU class."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The GPU memory that Triton held after the largest shapes. A build or another pod on its GPU leaves it that
    much."""

    @property
    def loss(self) -> Loss | None:
        if self.relative_error is None:
            return None
        return Loss(
            relative_error=self.relative_error, cosine=self.cosine, top_class_agreement=self.top_class_agreement
        )
