"""The settings of the HAProxy pods behind a model's Service, and the rules of a spec that depend on them."""

from pydantic import Field
from pydantic.alias_generators import to_snake

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.pod import Resources

MAX_ROUTED_PODS = 256
"""The most Triton pods behind a router, which checks each several times a second on its one thread."""
DEFAULT_REQUEST_LIMIT = 32
"""How many requests a router sends a pod at once, where nothing tells how many keep it busy."""
WORK_SECONDS = 2
"""A router sends a pod as many requests at once as it answers in this time, and queues the rest."""


class RouterOptions(Schema):
    enabled: bool = True
    """Whether HAProxy balances each request over the pods, by their requests in flight and the speed of their GPUs. A
    repository with a stateful model always has the router."""
    replicas: int = Field(2, ge=1, le=100)
    """The number of router pods. They need no GPU."""
    wake_timeout_seconds: int = Field(300, ge=1, le=3000)
    """How long a request is held while no pod is ready, before it gets 503 or `UNAVAILABLE`."""
    queue_timeout_seconds: int = Field(30, ge=1, le=3000)
    """How long a request may wait while all pods are busy, before it gets 503 or `UNAVAILABLE`."""
    resources: Resources | None = None
    """The CPU and memory of each router pod. By default it requests 100m and 64Mi, and is limited to 512Mi, as far as
    the namespace's quotas and limit ranges allow."""


def _needs_router(field: str) -> ValidationRule:
    return ValidationRule(
        "needs the router, which router.enabled turns off",
        f"!has(self.{field}) || !has(self.router) || self.router.enabled",
        lambda spec: getattr(spec, to_snake(field)) is None or spec.router_settings.enabled,
        field=field,
    )


ROUTER_RULES = (
    _needs_router("autoscaling"),
    _needs_router("canaryTrafficPercent"),
    _needs_router("sleepAfterSeconds"),
    # A larger model that does not ask for the router serves without it.
    ValidationRule(
        f"must be at most {MAX_ROUTED_PODS} with the router",
        f"self.replicas <= {MAX_ROUTED_PODS} || !((has(self.router) && self.router.enabled)"
        " || has(self.canaryTrafficPercent) || has(self.sleepAfterSeconds))",
        lambda spec: (
            spec.replicas <= MAX_ROUTED_PODS
            or not (
                (spec.router and spec.router.enabled)
                or spec.canary_traffic_percent is not None
                or spec.sleep_after_seconds
            )
        ),
        field="replicas",
    ),
)
