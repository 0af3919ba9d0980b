"""A model's load, capacity and cost, and the operator's record of the GPUs that it has chosen for the model."""

from datetime import datetime

from pydantic import Field

from enginefleet.api.schema import Schema


class Usage(Schema):
    """The load, capacity and cost of some pods. Load and latency are measured only with `autoscaling`."""

    pods: int = 0
    """The ready pods."""
    capacity_per_second: float = 0
    """The requests that these pods can answer each second within the latency target, or at all if there is none."""
    requests_per_second: float | None = None
    """The requests that they got each second, lately."""
    p99_ms: float | None = Field(None, alias="p99Ms")
    """The time within which they answered 99% of those requests."""
    cost_per_hour: float = 0
    """The price of their GPUs for an hour."""
    cost_per_million_requests: float | None = None
    """What a million requests cost at that load."""


class ClassUsage(Usage):
    """The load, capacity and cost of the pods on one GPU class."""

    name: str
    """The GPU class."""
    price_per_hour: float
    """The price of one pod on this class, where no node's label overrides it."""
    not_chosen: str | None = None
    """Why autoscaling starts no pod on this class."""


class ScalingStep(Schema):
    """A change of the pods that the operator wants."""

    time: datetime
    """When it was decided."""
    reason: str
    """`ScaledUp`, `ScaledDown` or `Moved`."""
    message: str
    """The load, and the pods, capacity and cost before and after."""


class CapacityStatus(Usage):
    """The load, capacity and cost of all of a model's pods."""

    classes: list[ClassUsage] = []
    """The same for each GPU class whose speed is known."""
    priced: bool = False
    """Whether any GPU has a price. Otherwise each costs 1, so that costs are in GPU hours."""
    slowdown: float = 1
    """How many times as long real requests take as those that verification timed."""
    rows_per_request: float = 1
    """The rows that a real request has on average, which decides how many share a batch."""
    observed_at: datetime | None = None
    """When load and latency last changed. They are absent while the routers cannot be read."""
    last_step: ScalingStep | None = None
    """The latest scaling step."""


class GpuGroup(Schema):
    """GPUs that are all alike to the operator: those of nodes with the same classes and the same price label."""

    classes: list[str] = []
    """The GPU classes. With none, the group is any GPU that the scheduler finds."""
    price_label: str = ""
    """The value of the nodes' label `enginefleet.dev/gpu-price`."""

    def __hash__(self) -> int:
        return hash((*self.classes, self.price_label))

    def __str__(self) -> str:
        name = " or ".join(self.classes) or "any GPU"
        return f"{name} at {self.price_label}" if self.price_label else name


class GroupPods(Schema):
    """The pods that a model should have in one group of GPUs."""

    group: GpuGroup
    """The GPUs."""
    pods: int
    """The number of pods."""


class ScalingRecord(Schema):
    """The pods that the operator has chosen, and what it has learned while it chose them."""

    mix: list[GroupPods] = []
    """The pods that the model should have."""
    replicas: int = 0
    """Their number, and that of the pods which leave once these have taken over."""
    sized_for: float | None = None
    """The requests a second for which the mix was chosen, if autoscaling chose it."""
    usual_rate: float = 0
    """Roughly, the requests a second. The more pods share a load, the busier each may be."""
    outgrown: float = 0
    """The requests a second that last made the mix grow."""
    grown_at: datetime | None = None
    """When the mix last gained a pod."""
    shrunk_at: datetime | None = None
    """When the mix last got cheaper."""
    burst_at: datetime | None = None
    """When the last of some recurring bursts was seen. Meanwhile the mix holds `outgrown`."""
    avoided: list[GpuGroup] = []
    """Groups whose free GPUs a pod could not be scheduled on."""
    avoided_at: datetime | None = None
    """When the last of those was found."""
    slowdown: float = 1
    """How many times as long real requests take as those that verification timed."""
    rows_per_request: float = 1
    """The rows that a real request has on average."""
    corrected_at: datetime | None = None
    """When `slowdown` last changed."""
    missed_at: datetime | None = None
    """When the pods last missed the target at a load that they should have held."""
    last_step: ScalingStep | None = None
    """The latest change of the mix."""
