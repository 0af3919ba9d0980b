"""GpuNode: the channel between the operator, which writes the spec, and one node's agents, which report."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from enginefleet.api.network import Interface, Measurements
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Resource, Schema
from enginefleet.diagnosis import Reason


class Offer(Schema):
    """A place to download a source or an engine from."""

    url: str
    certificate: str
    """The SHA-256 of the server's certificate."""
    token: str
    digest: str


class EngineOrder(Schema):
    gpu_class: str
    compile: bool = False
    """Whether this node may compile. Otherwise it copies from `peers`, or waits for them."""
    peers: list[Offer] = []


class Assignment(Schema):
    namespace: str
    model: str
    token: str
    """Marks the model's files in the cache, and opens them to peers."""
    revision: Revision
    engines: list[EngineOrder]
    sources: list[Offer] = []
    source_bytes: int = 0
    timeout_seconds: int = 3600
    share_gpu: bool = True
    share_engine: bool = True
    """False where each node compiles its own."""
    urgent: bool = False
    """Whether pods wait for this revision."""
    retry: str = ""
    """A new value forgets earlier failures."""
    recheck: str = ""
    """A new value has the plans on disk hashed again."""


class GpuNodeSpec(Schema):
    revisions: list[Assignment] = []
    """Revisions that this node should hold."""
    retain: list[str] = []
    """Revisions to keep on disk though not assigned: a pod mounts them, or a rollback may need them."""


class Gpu(Schema):
    """A whole GPU, or one MIG instance."""

    uuid: str
    product: str
    sm: int
    gpu_class: str
    memory_mib: int = 0
    mig_profile: str | None = None
    vgpu: bool = False
    memory_pools: bool | None = None
    problem: Problem | None = None
    """Why this GPU is not used."""
    limitation: Problem | None = None
    """What this GPU cannot do, though it is used."""

    @property
    def is_sound(self) -> bool:
        """Whether it works, if not with this runtime, then perhaps with the one before."""
        return self.problem is None or self.problem.reason in (Reason.UNSUPPORTED_SM, Reason.DRIVER_TOO_OLD)


class EngineState(StrEnum):
    WAITING = "Waiting"
    FETCHING = "Fetching"
    BUILDING = "Building"
    VERIFYING = "Verifying"
    READY = "Ready"
    FAILED = "Failed"


class EngineReport(Measurements):
    revision: str
    gpu_class: str
    state: EngineState
    since: datetime | None = None
    """When the engine was verified, or else when the node began to wait or work for it."""
    progress: int | None = None
    reason: str | None = None
    """What a waiting engine waits for."""
    message: str | None = None
    problem: Problem | None = None
    """The last failure. It stays while the next attempt runs."""
    attempts: int = 0
    retry: str = ""
    """A hash of the assignment's `retry` and of the GPUs when it failed. A change forgets the failure."""
    origin: str | None = None
    """`Compiled`, `Peer`, `Store` or `Cache`."""
    digest: str | None = None
    build_seconds: float | None = None


class Reservation(Schema):
    """GPUs to keep from the scheduler while a build runs."""

    resource: str
    count: int


class AgentReport(Schema):
    runtime: Runtime
    tensorrt_version: str | None = None
    """The version found in the builder image."""
    driver_version: str | None = None
    cache_path: str | None = None
    url: str | None = None
    """Where peers download from."""
    certificate: str | None = None
    """The SHA-256 of the certificate at `url`."""
    problems: list[Problem] = []
    """What is wrong with the node, rather than with one usable GPU."""
    gpus: list[Gpu] = []
    engines: list[EngineReport] = []
    interfaces: dict[str, Interface] = {}
    """By revision, for each one on disk."""
    sources: list[str] = []
    """Keys of the sources on disk."""
    reservation: Reservation | None = None
    free_gpus: dict[str, int] | None = None
    """By resource name, the GPUs that no pod has, other than holders and placeholders. Absent where unknown."""
    features: list[str] = []
    """What this agent understands beyond the first release. It is given no revision that needs more."""


class NodeSummary(Schema):
    gpus: str
    sm: str
    classes: str
    driver: str
    engines: str
    problem: str


class GpuNodeStatus(Schema):
    # Atomic, or the API server would record and compare an owner for each field of each report at every write.
    runtimes: dict[str, Annotated[AgentReport, Field(json_schema_extra={"x-kubernetes-map-type": "atomic"})]] = {}
    """One entry for each runtime, written by that runtime's agent."""
    summary: NodeSummary | None = None
    """The columns of `kubectl get`, written by the operator."""


class GpuNode(Resource):
    """The GPUs of one node, and the engines that it holds. Written by enginefleet, not by users."""

    spec: GpuNodeSpec | None = None
    """Absent until the operator has spoken, so that a new GpuNode never empties the cache."""
    status: GpuNodeStatus = GpuNodeStatus()
