"""The spec's `rollout` and `placement`."""

from pydantic import Field

from enginefleet.api.schema import Schema


class Rollout(Schema):
    """How a model's pods are replaced."""

    allow_downtime: bool = False
    """Whether the last pod may stop before its successor starts, when no GPU is spare."""
    progress_deadline_seconds: int = Field(600, ge=1)
    """How long new pods may fail before the last good release is restored."""
    min_ready_seconds: int = Field(30, ge=0, le=3600)
    """How long a new pod must stay ready before it replaces an old one, and before its release counts as good."""
    drain_seconds: int = Field(20, ge=3, le=3600)
    """How long a stopping pod keeps answering, while clients move to other pods."""
    hold_on_interface_change: bool = True
    """Whether a change that would break clients waits until it is approved. Otherwise it rolls out, with a warning."""
    max_canary_difference: float | None = Field(None, ge=0)
    """The largest relative error, as `enginefleet compare` prints it, between a canary's answers and the serving
    release's. A canary that is past it, or cannot be compared, gets no requests. Without it, there is no limit."""


class PlacementOptions(Schema):
    """Which nodes hold a model's engines."""

    spare_nodes: int = Field(2, ge=0, le=10000)
    """Nodes of each GPU class that hold the engines beside those that run the pods, so that a new pod starts at
    once."""
    everywhere: bool = False
    """Whether every eligible node holds the engines."""
