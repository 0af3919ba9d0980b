"""The spec's `autoscaling`."""

from datetime import timedelta

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.router import MAX_ROUTED_PODS


class Autoscaling(Schema):
    """A latency target, and the limits within which the operator chooses pods to hold it."""

    min_replicas: int = Field(1, ge=1, le=MAX_ROUTED_PODS)
    """The fewest pods while the model is awake. To scale to zero, set `sleepAfterSeconds`."""
    max_replicas: int = Field(ge=1, le=MAX_ROUTED_PODS)
    """The most pods. A rollout, a canary and a move to another GPU start their new pods beside these."""
    target_latency_ms: int = Field(ge=1, le=3_600_000)
    """The time in which 99% of requests should be answered, as the router sees it. For a language model, it is the time
    to the first token."""
    scale_down_after_seconds: int = Field(120, ge=5, le=3600)
    """How long the load must have fitted cheaper pods before the operator gives up capacity."""

    rules = (
        ValidationRule(
            "must be at least minReplicas",
            "self.maxReplicas >= self.minReplicas",
            lambda options: options.max_replicas >= options.min_replicas,
            field="maxReplicas",
        ),
    )

    @property
    def target_seconds(self) -> float:
        return self.target_latency_ms / 1000

    @property
    def window(self) -> timedelta:
        return timedelta(seconds=self.scale_down_after_seconds)

    @property
    def span_seconds(self) -> int:
        """The time over which the present load and latency are averaged."""
        return min(self.scale_down_after_seconds, 60)

    @property
    def poll_interval(self) -> timedelta:
        """How often the operator reads the routers, unless one reports a rise in load."""
        return timedelta(seconds=min(max(self.scale_down_after_seconds // 8, 1), 15))
