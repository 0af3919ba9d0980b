"""GpuNode: the channel between the operator, which writes the spec, and one node's agents, which report."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from enginefleet.api.interface import Interface, Measurements
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Resource, Schema
from enginefleet.api.tokens import owner_of
from enginefleet.diagnosis import Reason

PROTOCOL_VERSION = 1
"""Raised whenever an operator and an agent of the release before would misread each other."""


class Offer(Schema):
    """A place to download a source or an engine from."""

    url: str
    """The agent or source pod that has the files."""
    certificate: str
    """The SHA-256 of the server's certificate."""
    token: str
    """Opens the model's files there."""
    digest: str
    """The digest that the files must have."""


class EngineOrder(Schema):
    gpu_class: str
    """The GPU class that needs the engine."""
    compile: bool = False
    """Whether this node may compile. Otherwise it copies from `peers`, or waits for them."""
    peers: list[Offer] = []
    """Other nodes that have it."""


class Assignment(Schema):
    namespace: str
    """The model's namespace."""
    model: str
    """The model's name."""
    token: str
    """The model's transfer token, which opens its files to peers."""
    log_token_hash: str = ""
    """The SHA-256 of the model's `status.logToken`."""
    owner: str = ""
    """Marks the model's files in the cache, and outlasts its tokens. Without it, the assignment opens nothing."""
    revision: Revision
    """What to build and verify."""
    engines: list[EngineOrder]
    """One order for each of the node's GPU classes that the revision may use."""
    sources: list[Offer] = []
    """Where the model's files can be downloaded."""
    source_bytes: int = 0
    """The size of the model's files."""
    timeout_seconds: int = 3600
    """The model's `build.timeoutSeconds`."""
    share_gpu: bool = True
    """The model's `build.shareGpu`."""
    share_engine: bool = True
    """False where each node compiles its own."""
    urgent: bool = False
    """Whether pods wait for this revision."""
    verbose_log: bool = False
    """The spec's `build.verboseLog`."""
    steady_speed: bool = False
    """Whether a router weights by the speed, so that timing it is worth some seconds."""
    retry: str = ""
    """A new value forgets earlier failures."""
    recheck: str = ""
    """A new value has the plans on disk hashed again."""

    @property
    def cache_owner(self) -> str:
        """An assignment that an earlier release wrote has the legacy token, and no `owner`."""
        return self.owner or owner_of(self.token)


class GpuNodeSpec(Schema):
    revisions: list[Assignment] = []
    """Revisions that this node should hold."""
    retain: list[str] = []
    """Revisions to keep on disk though not assigned: a pod mounts them, or a rollback may need them."""
    protocol_version: int = 0
    """The operator's. An agent with another leaves the node and its last report as they are."""


class Gpu(Schema):
    """A whole GPU, or one MIG instance."""

    uuid: str
    """The driver's ID for it."""
    product: str
    """Its product name, such as `NVIDIA L4`."""
    sm: int
    """Its compute capability without the dot, such as 89."""
    gpu_class: str
    """Its GPU class, such as `l4-sm89`. GPUs of one class run the same engine."""
    memory_mib: int = 0
    """Its memory, in MiB."""
    mig_profile: str | None = None
    """For a MIG instance, its profile, such as `1g.5gb`."""
    vgpu: bool = False
    """Whether it is a hypervisor's virtual GPU."""
    memory_pools: bool | None = None
    """Whether it offers CUDA memory pools. Absent where unknown."""
    exclusive: bool = False
    """Whether it takes one process at a time, with no MPS server that the agent could join. No build shares it."""
    unified_memory: bool = False
    """Whether it has no memory of its own, as a GB10. `memoryMiB` is then the node's."""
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

    @property
    def is_at_work(self) -> bool:
        return self in (EngineState.FETCHING, EngineState.BUILDING, EngineState.VERIFYING)


class EngineReport(Measurements):
    revision: str
    """The revision's name."""
    gpu_class: str
    """The GPU class that the engine is for."""
    state: EngineState
    """How far the node has got. Only `Ready` lets pods start."""
    since: datetime | None = None
    """When the engine was verified, or else when the node began to wait or work for it."""
    progress: int | None = None
    """Percent of the build, while it runs."""
    reason: str | None = None
    """What a waiting engine waits for."""
    message: str | None = None
    """The detail of `reason`, or the build's current phase."""
    problem: Problem | None = None
    """The last failure. It stays while the next attempt runs."""
    attempts: int = 0
    """Failed attempts so far."""
    retry: str = ""
    """A hash of the assignment's `retry` and of the GPUs when it failed. A change forgets the failure."""
    origin: str | None = None
    """`Compiled`, `Peer`, `Store` or `Cache`."""
    digest: str | None = None
    """The digest of the engine's files, which a peer checks its copy against."""
    build_seconds: float | None = None
    """How long compiling took."""


class Reservation(Schema):
    """GPUs to keep from the scheduler while a build runs."""

    resource: str
    """The extended resource, such as `nvidia.com/gpu`."""
    count: int
    """How many of it."""


class AgentReport(Schema):
    runtime: Runtime
    """The runtime that this agent was started for."""
    tensorrt_version: str | None = None
    """The version found in the builder image."""
    driver_version: str | None = None
    """The version of the node's NVIDIA driver."""
    cache_path: str | None = None
    """The directory on the node that holds this runtime's engines."""
    url: str | None = None
    """Where peers download from."""
    certificate: str | None = None
    """The SHA-256 of the certificate at `url`."""
    problems: list[Problem] = []
    """What is wrong with the node, rather than with one usable GPU."""
    gpus: list[Gpu] = []
    """Each whole GPU or MIG instance of the node."""
    engines: list[EngineReport] = []
    """One entry for each revision and GPU class that the node holds or works on."""
    interfaces: dict[str, Interface] = {}
    """By revision, for each one on disk."""
    sources: list[str] = []
    """Keys of the sources on disk."""
    reservation: Reservation | None = None
    """GPUs to keep from the scheduler while a build runs."""
    free_gpus: dict[str, int] | None = None
    """By resource name, the GPUs that no pod has, other than holders and placeholders. Absent where unknown."""
    pod_classes: dict[str, str] = {}
    """On a node with several GPU classes, the class that each Triton pod got, by `namespace/name`."""
    protocol_version: int = 0
    """The agent's. A node gets new work only once this is the operator's."""


class NodeSummary(Schema):
    gpus: str
    """How many there are of each product."""
    sm: str
    """Their compute capabilities, without the dot."""
    classes: str
    """Their GPU classes."""
    driver: str
    """The driver's version."""
    engines: str
    """Engines that are ready, out of all that the node reports, such as `3/4`."""
    problem: str
    """The reasons of all that is wrong with the node, its GPUs and its engines."""


_AS_WRITTEN = Field(
    json_schema_extra={
        # Or the API server would record and compare an owner for each field of each report at every write.
        "x-kubernetes-map-type": "atomic",
        # CRDs are upgraded first, and must hide nothing from the operator and the agents that still run.
        "x-kubernetes-preserve-unknown-fields": True,
    }
)


class GpuNodeStatus(Schema):
    runtimes: dict[str, Annotated[AgentReport, _AS_WRITTEN]] = {}
    """One entry for each runtime, written by that runtime's agent."""
    summary: NodeSummary | None = None
    """The columns of `kubectl get`, written by the operator."""


class GpuNode(Resource):
    """The GPUs of one node, and the engines that it holds. Written by enginefleet, not by users."""

    spec: GpuNodeSpec | None = None
    """Absent until the operator has spoken, so that a new GpuNode never empties the cache."""
    status: GpuNodeStatus = GpuNodeStatus()
    """What the node's agents have found and made."""
