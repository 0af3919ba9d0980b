"""GpuNode, the channel between the operator, which writes the spec, and one node's agents, which write the status."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from enginefleet.api.calibration import Calibration, CalibrationReport
from enginefleet.api.difference import Difference
from enginefleet.api.interface import Interface, Measurements
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Resource, Schema
from enginefleet.api.shared_gpus import SharedGpuStatus
from enginefleet.api.tokens import owner_of
from enginefleet.api.tuning import SearchOrder, SearchReport
from enginefleet.diagnosis import Reason

PROTOCOL_VERSION = 1
"""The version of this channel. Raise it whenever an operator and an agent of the last release would misread each
other."""
LEAST_DRIVER_MIB = 512


class Offer(Schema):
    """A place to download a source or an engine from."""

    url: str
    """The URL of the files, at an agent or a source pod."""
    certificate: str
    """The SHA-256 of the server's certificate."""
    token: str
    """The token that the server asks for."""
    digest: str
    """The digest that the files must have."""


class EngineOrder(Schema):
    """Tells a node how to get the engine for one GPU class."""

    gpu_class: str
    """The GPU class that needs the engine."""
    compile: bool = False
    """Whether this node may compile. Otherwise it copies from `peers`, or waits for them."""
    peers: list[Offer] = []
    """The nodes to copy the engine from."""


class ComparisonOrder(Schema):
    """Tells a node to compare the answers of a canary's revision with those of the revision that serves."""

    id: str
    """A hash of both revisions and of the model's `enginefleet.dev/retry` annotation."""
    gpu_class: str
    """The GPU class whose engines are compared."""
    baseline: Revision
    """The revision that serves. If the node lacks its engine, its graph runs on the CPU."""
    sources: list[Offer] = []
    """Where that revision's files can be downloaded, if the node lacks them."""
    calibration: Calibration | None = None
    """That revision's recipes, by which a quantized graph runs on the CPU."""


class Assignment(Schema):
    """Tells a node to hold one revision."""

    namespace: str
    """The model's namespace."""
    model: str
    """The model's name."""
    token: str
    """The model's transfer token, which a peer must show to download the model's files."""
    log_token_hash: str = ""
    """The SHA-256 of the model's `status.logToken`."""
    owner: str = ""
    """The ID that marks the model's files in the cache. It outlasts the tokens. An assignment without it gives peers no
    access."""
    revision: Revision
    """The revision to build and verify."""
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
    """Whether the engine is shared with other nodes. It is false with `build.scope: Node`."""
    urgent: bool = False
    """Whether pods are waiting for this revision."""
    verbose_log: bool = False
    """The model's `build.verboseLog`."""
    steady_speed: bool = False
    """Whether the engine is timed for some seconds, because routing or autoscaling depends on its speed."""
    retry: str = ""
    """A hash of the model's `enginefleet.dev/retry` annotation. A new value clears earlier failures."""
    recheck: str = ""
    """A new value makes the agent verify the checksums of the plans on disk again."""
    comparison: ComparisonOrder | None = None
    """The comparison to run, on the one node that was chosen for it."""
    calibrate: str = ""
    """On the one node that is to calibrate the model, the ID of that order."""
    calibration: Calibration | None = None
    """The model's recipes, on a node that may have to compile a quantized engine."""
    searches: list[SearchOrder] = []
    """The searches to run, on the one node of each GPU class that was chosen for it."""

    @property
    def cache_owner(self) -> str:
        """The `owner`, which an assignment from before 0.3.0 lacks. Its legacy token then gives it."""
        return self.owner or owner_of(self.token)


class AdmittedPod(Schema):
    """A Triton pod for which memory is set aside on a time-sliced GPU."""

    namespace: str
    """The pod's namespace."""
    name: str
    """The pod's name."""
    revision: str
    """The revision that it serves."""
    gpus: list[str]
    """The UUIDs of its GPUs. Where the agent cannot tell which it got, they are all that it could have."""
    memory_mib: int = Field(alias="memoryMiB")
    """The memory that is set aside on each."""


class GpuNodeSpec(Schema):
    revisions: list[Assignment] = []
    """The revisions that this node should hold."""
    retain: list[str] = []
    """Revisions to keep on disk although they are not assigned, since a pod mounts them or a rollback may need them."""
    time_sliced: bool = False
    """Whether the device plugin gives one GPU to several pods. A Triton pod then starts only once it is `admitted`."""
    admitted: list[AdmittedPod] = []
    """The Triton pods that may use the node's time-sliced GPUs."""
    protocol_version: int = 0
    """The operator's protocol version. An agent with another version leaves the node and its last report as they
    are."""


class Gpu(Schema):
    """A whole GPU, or one MIG instance."""

    uuid: str
    """The driver's ID for the GPU."""
    product: str
    """The product name, such as `NVIDIA L4`."""
    sm: int
    """The compute capability without the dot, such as 89."""
    gpu_class: str
    """The GPU class, such as `l4-sm89`. GPUs of one class run the same engine."""
    memory_mib: int = 0
    """The GPU's memory, in MiB."""
    driver_mib: int | None = Field(None, alias="driverMiB")
    """The part of that which the driver keeps for itself. Pods and builds leave it at least 512 MiB."""
    mig_profile: str | None = None
    """The profile of a MIG instance, such as `1g.5gb`."""
    vgpu: bool = False
    """Whether it is a hypervisor's virtual GPU."""
    memory_pools: bool | None = None
    """Whether it supports CUDA memory pools. It is absent if that is unknown."""
    exclusive: bool = False
    """Whether it takes one process at a time, and has no MPS server that the agent could use. No build shares such a
    GPU with a pod."""
    unified_memory: bool = False
    """Whether it has no memory of its own, like a GB10. `memoryMiB` is then the node's memory."""
    problem: Problem | None = None
    """Why this GPU is not used."""
    limitation: Problem | None = None
    """What this GPU cannot do, though it is used."""

    @property
    def usable_mib(self) -> int:
        return max(self.memory_mib - max(self.driver_mib or 0, LEAST_DRIVER_MIB), 0)

    @property
    def is_sound(self) -> bool:
        """Whether the GPU itself works. It may still be too old, or have too old a driver, for this runtime."""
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
    """The engine's state on this node. Pods can start only once it is `Ready`."""
    since: datetime | None = None
    """When the engine was verified, or else when the node began to wait or work for it."""
    progress: int | None = None
    """The percentage of the build that is done, while it runs."""
    reason: str | None = None
    """What a waiting engine waits for."""
    message: str | None = None
    """The detail of `reason`, or the build's current phase."""
    problem: Problem | None = None
    """The last failure. It stays while the next attempt runs."""
    attempts: int = 0
    """The number of failed attempts so far."""
    retry: str = ""
    """A hash of the assignment's `retry` and of the node's GPUs at the failure. The failure is cleared when either
    changes."""
    origin: str | None = None
    """Where the engine came from: `Compiled`, `Peer`, `Store` or `Cache`."""
    digest: str | None = None
    """The digest of the engine's files, which a peer checks its copy against."""
    build_seconds: float | None = None
    """How long compiling took."""


class ComparisonReport(Schema):
    id: str
    """The order's `id`."""
    is_running: bool = False
    """Whether the node is working on it."""
    message: str | None = None
    """What it waits for, while it neither runs nor has ended."""
    difference: Difference | None = None
    """The result, once it has ended."""


class Reservation(Schema):
    """GPUs to keep from the scheduler while a build runs."""

    resource: str
    """The extended resource, such as `nvidia.com/gpu`."""
    count: int
    """How many units of the resource to reserve."""


class GpuUse(Schema):
    """The pods that have one GPU, by the kubelet."""

    slices: int = 0
    """How many time slices of it the device plugin offers. It is 0 with DRA."""
    taken_slices: int = 0
    """How many of those pods have, holder and placeholder pods included."""
    pods: list[str] = []
    """The pods that have it, as `namespace/name`, apart from holder and placeholder pods."""
    used_mib: int = Field(0, alias="usedMiB")
    """The memory in use, rounded up to a GiB. It is reported only while a pod that is not enginefleet's has the GPU."""


class AgentReport(Schema):
    runtime: Runtime
    """The runtime that this agent was started for."""
    tensorrt_version: str | None = None
    """The TensorRT version that was found in the builder image."""
    driver_version: str | None = None
    """The version of the node's NVIDIA driver."""
    cache_path: str | None = None
    """The directory on the node that holds this runtime's engines."""
    url: str | None = None
    """The URL from which peers download."""
    certificate: str | None = None
    """The SHA-256 of the certificate at `url`."""
    problems: list[Problem] = []
    """What is wrong with the node itself, rather than with one of its GPUs."""
    gpus: list[Gpu] = []
    """Each whole GPU or MIG instance of the node."""
    engines: list[EngineReport] = []
    """One entry for each revision and GPU class that the node holds or works on."""
    comparisons: list[ComparisonReport] = []
    """One entry for each comparison that the node is told to run."""
    calibrations: list[CalibrationReport] = []
    """One entry for each calibration that the node is told to run."""
    searches: list[SearchReport] = []
    """One entry for each search that the node is told to run."""
    interfaces: dict[str, Interface] = {}
    """The inputs and outputs of each revision on disk, by the revision's name."""
    sources: list[str] = []
    """The cache keys of the sources on disk."""
    reservation: Reservation | None = None
    """GPUs to keep from the scheduler while a build runs."""
    free_gpus: dict[str, int] | None = None
    """The number of GPUs that no pod has, apart from holder and placeholder pods, by resource name. It is absent if
    that is unknown."""
    gpu_use: dict[str, GpuUse] = {}
    """The use of each GPU that is time-sliced, or that a pod has through DRA, by UUID."""
    pod_classes: dict[str, str] = {}
    """On a node with several GPU classes, the class that each Triton pod got, by `namespace/name`."""
    protocol_version: int = 0
    """The agent's protocol version. The node gets new work only while it equals the operator's."""


class NodeSummary(Schema):
    gpus: str
    """The number of GPUs of each product."""
    sm: str
    """The GPUs' compute capabilities, without the dot."""
    classes: str
    """The node's GPU classes."""
    driver: str
    """The driver's version."""
    engines: str
    """Engines that are ready, out of all that the node reports, such as `3/4`."""
    problem: str
    """The reasons of all current problems with the node, its GPUs and its engines."""
    shared: str = ""
    """The number of models, the memory and the load of each shared GPU, such as `6 models 14/22Gi 35%`."""
    models: str = ""
    """The models on each shared GPU."""
    shared_gpus: list[SharedGpuStatus] = []
    """The same, for programs to read."""


_AS_WRITTEN = Field(
    json_schema_extra={
        # Otherwise the API server would track an owner for each field of each report, at every write.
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
    """What the node should hold. It is absent until the operator writes it, so a new GpuNode never empties the
    cache."""
    status: GpuNodeStatus = GpuNodeStatus()
    """The GPUs that the node's agents found, and the state of their engines."""
