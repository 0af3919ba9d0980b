"""The settings of the HAProxy pods behind a model's Service, and the rules of a spec that depend on them."""

from operator import attrgetter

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
    access_log: bool = False
    """Whether each router writes a JSON line for each request to its log: the ID, caller, release, GPU class, pod,
    status, and time in the queue and in the pod. It holds no payload."""
    resources: Resources | None = None
    """The CPU and memory of each router pod. By default it requests 100m and 64Mi, and is limited to 512Mi, as far as
    the namespace's quotas and limit ranges allow."""


def _is_set_in_cel(field: str) -> str:
    names = field.split(".")
    return " && ".join(f"has(self.{'.'.join(names[:depth])})" for depth in range(1, len(names) + 1))


def _is_set(spec: object, field: str) -> bool:
    return attrgetter(".".join(map(to_snake, field.split("."))))(spec) is not None


def _needs_router(field: str) -> ValidationRule:
    return ValidationRule(
        "needs the router, which router.enabled turns off",
        f"!({_is_set_in_cel(field)}) || !has(self.router) || self.router.enabled",
        lambda spec: not _is_set(spec, field) or spec.router_settings.enabled,
        field=field,
    )


_ROUTED_FIELDS = ("canaryTrafficPercent", "sleepAfterSeconds", "access.tokenSecretName", "access.tlsSecretName")

ROUTER_RULES = (
    *map(_needs_router, ("autoscaling", *_ROUTED_FIELDS)),
    # A larger model that does not ask for the router serves without it.
    ValidationRule(
        f"must be at most {MAX_ROUTED_PODS} with the router",
        f"self.replicas <= {MAX_ROUTED_PODS} || !((has(self.router) && self.router.enabled)"
        f" || {' || '.join(map(_is_set_in_cel, _ROUTED_FIELDS))})",
        lambda spec: (
            spec.replicas <= MAX_ROUTED_PODS
            or not ((spec.router and spec.router.enabled) or any(_is_set(spec, field) for field in _ROUTED_FIELDS))
        ),
        field="replicas",
    ),
)
