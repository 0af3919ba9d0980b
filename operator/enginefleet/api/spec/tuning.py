"""The spec's `tuning`."""

from pydantic import Field

from enginefleet.api.schema import Schema


class Tuning(Schema):
    """The search for each GPU class's fastest setting. Its limits also hold for `build.precision: auto`."""

    enabled: bool = True
    """Whether the largest batch, the instance count and the queue delay are searched."""
    max_latency_ms: int | None = Field(None, ge=1, le=3_600_000)
    """The time in which Triton must answer 99% of requests. The default is `autoscaling.targetLatencyMs`, and without
    that there is no limit."""
    timeout_seconds: int = Field(3600, ge=10, le=86400)
    """How long one class's search may run. The best setting so far is then taken. Time spent waiting for an idle GPU
    does not count."""
