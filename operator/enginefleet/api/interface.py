"""A network's inputs and outputs, and what was measured of an engine."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import Field

from enginefleet.api.protocols import ProtocolName
from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import ShapeRange

DYNAMIC = -1
LONGEST_REASON, LONGEST_ANSWER = 400, 60
_MOST_TENSORS = 4096  # more than fit an interface's limit in bytes


class Tensor(Schema):
    name: str
    """The name that requests and answers use."""
    datatype: str
    """As Triton's protocol spells it, such as `FP32`."""
    shape: list[int]
    """-1 marks a dynamic dimension."""
    optional: bool | None = None
    """True for an input that a request may leave out."""

    @property
    def is_dynamic(self) -> bool:
        return DYNAMIC in self.shape


class BatchingStatus(Schema):
    enabled: bool
    """Whether Triton joins requests into batches."""
    reason: str | None = Field(None, max_length=LONGEST_REASON)
    """Why it does not."""


class Signature(Schema):
    inputs: list[Tensor]
    """The tensors of a request."""
    outputs: list[Tensor]
    """The tensors of an answer."""
    max_batch_size: int = 0
    """0 where Triton does not batch."""
    accepted_shapes: list[dict[str, ShapeRange]] = []
    """A request must fit one of these, batch axis included."""
    derived_inputs: list[str] | None = Field(None, max_length=_MOST_TENSORS)
    """The inputs whose accepted shapes were derived from the graph, since `build.profiles` left them open."""
    joining: BatchingStatus | None = None
    """Whether requests are joined, and why not."""
    comparisons: dict[str, Annotated[str, Field(max_length=LONGEST_REASON)]] | None = Field(
        None, max_length=_MOST_TENSORS
    )
    """How each output was compared with the original graph's."""


class ModelInterface(Signature):
    name: str
    """The name that clients call."""
    backend: str
    """What serves it, such as `tensorrt`, `python` or `ensemble`."""
    versions: list[int]
    """The versions that are served. The other fields describe the highest."""
    steps: list[str] | None = None
    """The models that an ensemble calls."""
    sequence_idle_seconds: float | None = None
    """Set for a stateful model, which has `sequence_batching`: how long Triton keeps a sequence that gets no
    request."""
    decoupled: bool | None = None
    """True for a model with a decoupled transaction policy, which refuses HTTP's `infer` and unary gRPC calls."""


class Interface(Signature):
    """What clients send and get."""

    protocol: ProtocolName | None = None
    """`openai` where clients speak that API, and so send no tensors."""
    chat: bool | None = None
    """With `openai`: whether the checkpoint has a chat template, without which only `/v1/completions` answers."""
    entry: str | None = None
    """For a repository, the model that `url` and the fields above describe."""
    models: list[ModelInterface] | None = None
    """Each model of a repository."""


class SpeedBasis(StrEnum):
    """The best first."""

    STEADY = "Steady"
    BRIEF = "Brief"
    BUSY_GPU = "BusyGpu"


class Speed(Schema):
    requests_per_second: float
    """What one pod answers at the first profile's usual shape, by Triton's own clock.
    For a language model, at full batch."""
    basis: SpeedBasis
    """`Steady`: timed for seconds on a GPU that no pod had. `Brief`: timed there for up to half a second.
    `BusyGpu`: timed beside a pod, so perhaps too low. A better figure replaces a worse one."""

    @classmethod
    def of(cls, requests_per_second: float, basis: SpeedBasis) -> Self:
        return cls(requests_per_second=float(f"{requests_per_second:.3g}"), basis=basis)


class Measurements(Schema):
    relative_error: float | None = None
    """The largest relative L2 error of any output against the reference in `comparedWith`."""
    compared_with: str | None = Field(None, max_length=LONGEST_REASON)
    """The reference that the engine's answers were compared with."""
    real_samples: bool | None = None
    """Whether the inputs were the user's own, and not seeded ones."""
    not_checked: str | None = Field(None, max_length=LONGEST_REASON)
    """What verification left out, and why."""
    latency_milliseconds: float | None = None
    """The median time of a request at the first profile's usual shape, through Triton on loopback.
    For a language model, of one short prompt and an answer of up to 128 tokens."""
    throughput_per_second: float | None = None
    """Batch items a second in the same run, from one client. For a language model, requests a second at full batch."""
    greedy_answer: str | None = Field(None, max_length=LONGEST_ANSWER)
    """For a language model, how it goes on counting."""
    answer_hashes: str | None = Field(None, max_length=128)
    """For a language model, two hex digits for its answer to each of a fixed set of prompts. GPUs are compared by
    them."""
    speed: Speed | None = None
    """The figure by which the router weights the class."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The GPU memory that Triton held after the largest shapes. Builds beside a pod leave it that much."""
