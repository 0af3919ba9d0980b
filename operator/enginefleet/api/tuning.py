"""The search for a GPU class's fastest setting: what it may change, what it has tried, and what it found."""

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from enginefleet.api.calibration import Loss
from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import MAX_PROFILES, EngineOptions, EnginePrecision, Profile, TritonOptions

MAX_TRIALS = 40
LONGEST_VERDICT = 200
TUNING_FAILED = "TuningFailed"


class Setting(Schema):
    """The four values that a search varies."""

    precision: EnginePrecision | None = None
    """The engine's precision. It is absent for the graph as it is."""
    max_batch_size: int
    """The largest batch that Triton forms, or 0 for a model without dynamic batching."""
    instance_count: int
    """The number of model instances."""
    max_queue_delay_microseconds: int
    """How long a request may wait for others to fill its batch."""

    def __str__(self) -> str:
        parts = [
            self.precision or "default precision",
            *[f"batch {self.max_batch_size}"] * bool(self.max_batch_size),
            f"{self.instance_count} instance{'s' * (self.instance_count > 1)}",
            *[f"delay {self.max_queue_delay_microseconds / 1000:g} ms"] * bool(self.max_queue_delay_microseconds),
        ]
        return ", ".join(parts)


class TunedSetting(Setting):
    """A setting, with the profiles that its batch needs."""

    profiles: list[Profile] = Field([], max_length=MAX_PROFILES)
    """The class's profiles with the larger batch. They are absent if the batch is the ordinary one."""

    def engine_options(self, base: EngineOptions) -> EngineOptions:
        options = base.replace(precision=self.precision)
        return options.replace(profiles=self.profiles, max_batch_size=self.max_batch_size) if self.profiles else options

    def triton_options(self, base: TritonOptions) -> TritonOptions:
        batcher = base.dynamic_batching.replace(max_queue_delay_microseconds=self.max_queue_delay_microseconds)
        return base.replace(instance_count=self.instance_count, dynamic_batching=batcher)


class Trial(Schema):
    """One setting that was tried. It has no figures if it was refused before it ran."""

    setting: Setting
    """What was tried."""
    requests_per_second: float | None = None
    """The most requests of one row that Triton answered each second within the latency limit. It is 0 if even a
    lone request missed the limit."""
    p99_ms: float | None = Field(None, alias="p99Ms")
    """The time within which it answered 99% of them."""
    in_flight: int | None = None
    """How many requests it had at once."""
    loss: Loss | None = None
    """How far its answers are from the float model's."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The GPU memory that Triton needs for it."""
    verified: bool = False
    """Whether it passed verification with exactly this setting, as a winner must."""
    refused: bool = False
    """Whether a failure rules it out, whatever its figures. `verdict` then has the failure."""
    verdict: str = Field("", max_length=LONGEST_VERDICT)
    """Why it won or lost."""


class SearchLimits(Schema):
    """What a search may change, and the limits that it keeps."""

    precision: bool = False
    """Whether the precision is searched."""
    serving: bool = False
    """Whether the largest batch, the instance count and the queue delay are searched."""
    max_latency_ms: int | None = None
    """The time in which 99% of requests must be answered."""
    memory_mib: int | None = Field(None, alias="memoryMiB")
    """The most GPU memory that a setting may need, if that is less than the GPU has."""
    timeout_seconds: int = 3600
    """How long the search may run."""


class SearchProgress(Schema):
    """What a search has done. One that gave way goes on from here."""

    trials: list[Trial] = Field([], max_length=MAX_TRIALS)
    """The trials in their order. The first is of the ordinary setting."""
    seconds: float = 0
    """How long it has run."""


class SearchResult(Schema):
    """How a search ended."""

    winner: TunedSetting | None = None
    """The setting to use. It is absent if the ordinary one stays."""
    failed: bool = False
    """Whether the search could not be carried out."""
    message: str
    """What was gained, or why nothing was."""

    def __str__(self) -> str:
        return self.message.rstrip(".")


class SearchOrder(Schema):
    """Tells a node to search for one GPU class's setting, whenever it has an idle GPU."""

    id: str
    """A hash of the model, the class, the limits and the model's `enginefleet.dev/retry` annotation."""
    gpu_class: str
    """The GPU class."""
    limits: SearchLimits
    """What to search."""
    earlier: SearchProgress = SearchProgress()
    """What another node had done before this one took over."""


class SearchReport(Schema):
    """The state of a search that a node was told to run."""

    id: str
    """The order's `id`."""
    is_running: bool = False
    """Whether the node is working on it."""
    message: str | None = None
    """What it does or waits for, until it has ended."""
    progress: SearchProgress = SearchProgress()
    """The trials so far."""
    result: SearchResult | None = None
    """The result, once it has ended."""


class TuningState(StrEnum):
    WAITING = "Waiting"
    SEARCHING = "Searching"
    FOUND = "Found"
    TUNED = "Tuned"
    UNCHANGED = "Unchanged"
    FAILED = "Failed"


class ClassTuning(Schema):
    """The search on one GPU class, and its stored result."""

    name: str
    """The GPU class."""
    state: TuningState
    """`Waiting` or `Searching`, and then `Found` until the better setting has rolled out, and `Tuned` after that. It is
    `Unchanged` if the ordinary setting won, and `Failed` if the search or the rollout of its result did."""
    message: str = ""
    """What it waits for, what was gained, or why nothing was."""
    node: str | None = None
    """The node that runs the search, or ran it."""
    progress: SearchProgress = SearchProgress()
    """The trials."""
    result: SearchResult | None = None
    """How the search ended."""
    setting: TunedSetting | None = None
    """The setting that the target release has for this class. It is absent while that is the ordinary one."""
    limits: SearchLimits
    """What is searched. The search is repeated when this changes."""
    ended_at: datetime | None = None
    """When the search ended."""
    postponed_at: datetime | None = None
    """When the rollout of its result was called off, if it is to be tried again."""
    subject: str
    """A hash of the files and options for which the setting holds."""
    retry: str = ""
    """A hash of the model's `enginefleet.dev/retry` annotation at the start. A change repeats a search that failed."""

    @property
    def is_unused(self) -> bool:
        """Whether the search has chosen another setting than the target has."""
        return self.result is not None and not self.result.failed and self.result.winner != self.setting

    @property
    def is_settled(self) -> bool:
        return self.state in (TuningState.TUNED, TuningState.UNCHANGED, TuningState.FAILED)
