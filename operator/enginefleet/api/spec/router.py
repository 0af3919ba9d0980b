"""The settings of the HAProxy pods behind a model's Service."""

from pydantic import Field

from enginefleet.api.schema import Schema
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
