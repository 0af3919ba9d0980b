"""The status of an InferenceModel. Its size does not grow with the number of nodes."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Self

from enginefleet.api.calibration import Calibration
from enginefleet.api.capacity import CapacityStatus, ScalingRecord
from enginefleet.api.difference import CanaryDifference
from enginefleet.api.interface import Interface, Measurements
from enginefleet.api.names import DEFAULT_GPU_RESOURCE, fingerprint, revision_stem
from enginefleet.api.problem import Problem
from enginefleet.api.releases import ReleaseRecord, ReleaseSpec, SourceCheck
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Schema
from enginefleet.api.shared_gpus import SharedGpuStatus
from enginefleet.api.source.fetch import FetchProgress, PinnedSource
from enginefleet.api.spec.accelerators import GpuFilter
from enginefleet.api.spec.access import AccessStatus
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.api.spec.pod import Platform, PodSettings
from enginefleet.api.spec.rollout import PlacementOptions, Rollout
from enginefleet.api.spec.router import RouterOptions
from enginefleet.api.spec.sharing import Sharing
from enginefleet.api.spec.tracing import Tracing
from enginefleet.api.tuning import ClassTuning

MAX_LOSSES = 16


class ModelState(StrEnum):
    """The values of `status.state`."""

    PENDING = "Pending"
    FETCHING = "Fetching"
    BUILDING = "Building"
    ROLLING_OUT = "RollingOut"
    READY = "Ready"
    DEGRADED = "Degraded"
    FAILED = "Failed"
    SUSPENDED = "Suspended"
    CANARY = "Canary"
    SLEEPING = "Sleeping"


class Condition(Schema):
    """A standard Kubernetes condition."""

    type: str
    """`Ready`, `Reconciling` or `Stalled`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition is true."""
    reason: str
    """The cause, in one CamelCase word."""
    message: str = ""
    """The details, for people to read."""
    observed_generation: int = 0
    """The generation that the condition describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class FailureInfo(Problem):
    """A failure, with where and when it happened."""

    gpu_class: str | None = None
    """The GPU class that the failure happened on."""
    node: str | None = None
    """One node that the failure happened on."""
    time: datetime | None = None
    """When the failure was first seen."""


class Copies(Schema):
    """How many nodes hold an engine."""

    available: int = 0
    """Nodes that have verified the engine."""
    total: int = 0
    """Nodes that should have the engine."""
    failed: int = 0
    """Nodes where building, verifying or loading the engine failed."""


class ClassStatus(Measurements):
    """The target revision's engine on one GPU class."""

    name: str
    """The GPU class."""
    product: str
    """The GPU's product name."""
    compute_capability: str
    """The CUDA compute capability, such as `8.6`."""
    state: str
    """`Waiting`, `Fetching`, `Building`, `Verifying`, `Ready`, `Failed` or `Skipped`."""
    copies: Copies = Copies()
    """How many nodes have the engine, should have it, and failed."""
    progress: int | None = None
    """The build's progress in percent, while it runs."""
    reason: str | None = None
    """Why the class has failed, waits or is skipped."""
    message: str | None = None
    """The detail of `reason`, or the build's current phase."""
    build_seconds: float | None = None
    """How long compiling took."""
    runtime: str | None = None
    """With `fallbackRuntimes`, the runtime that serves the class."""
    revision: str | None = None
    """With `fallbackRuntimes`, that runtime's revision."""


class NamedRuntime(Schema):
    """A runtime with its name."""

    name: str
    """The runtime's name in the chart's `runtimes`."""
    runtime: Runtime
    """The runtime as the chart defined it."""


class Release(Schema):
    """A revision with its pod settings: all that goes into a pod template."""

    revision: Revision
    """The engines that the pods serve."""
    pod: PodSettings = PodSettings()
    """The spec's pod settings."""
    preferred_classes: list[str] = []
    """The spec's `acceleratorSelector.preferredClasses`."""
    drain_seconds: int
    """The spec's `rollout.drainSeconds`."""
    dra: bool = False
    """Whether pods get GPUs through DRA, rather than from the device plugin."""
    sharing: Sharing | None = None
    """The spec's `sharing`, if it is enabled."""
    tracing: Tracing | None = None
    """The spec's `tracing`."""
    platform: Platform = Platform()
    """The chart's settings for Triton pods."""
    requests: dict[str, str] = {}
    """The CPU and memory requests that were derived for the pods. They are no part of the release's ID."""
    ages_connections: bool = False
    """Whether the pods close each gRPC connection within `drainSeconds`. It is set if the release was deployed with
    no router in front, and is no part of the release's ID."""
    template: int = 1
    """The version of the Deployment and its pod template, in the release of enginefleet that made them."""
    restarted_at: str = ""
    """When `kubectl rollout restart` last asked for new pods."""
    fallback_runtimes: list[NamedRuntime] = []
    """The spec's `fallbackRuntimes`."""
    part_of: str = ""
    """For one runtime's part of a release, the ID of the whole release."""

    @property
    def parts(self) -> list[Self]:
        """The release's parts, one for each runtime. Each takes the GPU classes that earlier runtimes cannot serve."""
        return self._parts if self.fallback_runtimes else [self]

    @cached_property
    def _parts(self) -> list[Self]:
        revisions = [first := self.revision]
        for found in self.fallback_runtimes:
            earlier = [revision.runtime_name for revision in revisions]
            content = fingerprint([revisions[-1].name, found.without_defaults()])
            name = f"{revision_stem(first.name)}-{content}"
            revisions.append(first.replace(name=name, runtime_name=found.name, runtime=found.runtime, after=earlier))
        return [self.replace(revision=revision, fallback_runtimes=[], part_of=self.id) for revision in revisions]

    @cached_property
    def id(self) -> str:
        return fingerprint(self.replace(requests={}, ages_connections=False).without_defaults(), 10)

    @property
    def name(self) -> str:
        """The release's name for users, and its pods' label. Before template 5, each part had a label of its own."""
        return self.part_of if self.part_of and self.template >= 5 else self.id

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        for cached in ("id", "_parts"):
            vars(copy).pop(cached, None)
        return copy

    @property
    def tuning_subject(self) -> str:
        """A hash of what a search's result depends on. Pod settings and the choice of GPUs leave it valid."""
        ordinary = self.revision.untuned.replace(gpus=GpuFilter())
        return fingerprint([part.without_defaults() for part in (ordinary, *self.fallback_runtimes)])

    @property
    def gpu_resource(self) -> str:
        return self.revision.gpus.resource_name or DEFAULT_GPU_RESOURCE


class FailedAttempt(Schema):
    """A failure that is not tried again until `attempt` changes."""

    attempt: str
    """A hash of what was tried."""
    problem: FailureInfo
    """What went wrong."""


class RolloutProgress(Schema):
    """The progress of a rollout whose release is not good yet."""

    since: datetime | None = None
    """When the deadline began to run. It is absent while no new pod is being tried."""
    proven: int = 0
    """The most pods that had stayed ready at one time."""
    failure: FailureInfo | None = None
    """How a new pod has failed since then. It is kept after that pod has gone."""
    alone: bool = False
    """Whether no other release has to serve meanwhile."""
    available_before: int = 0
    """No longer set. It is here so that an earlier status still opens."""
    no_spare_gpu: bool = False
    """No longer set. It is here so that an earlier status still opens."""


class Handover(Schema):
    """An old pod that is stopped to make room for a new one."""

    deployment: str
    """The old pod's Deployment."""
    pod: str
    """The old pod."""
    node: str = ""
    """The old pod's node."""
    since: datetime
    """When the handover began."""
    keep: int | None = None
    """The most pods that the Deployment may have, until the new pod has taken the freed room."""
    reserve: bool = False
    """Whether a holder pod keeps the GPU, since the new pod cannot be created yet."""
    freed_at: datetime | None = None
    """When the old pod was seen to be gone."""
    owed: int = 0
    """How many pods served before. No other serving pod is stopped until as many serve again."""
    retry: str = ""
    """A hash of the model's `enginefleet.dev/retry` annotation at the time. A change ends the handover."""

    @property
    def is_open(self) -> bool:
        """Whether the freed room is still being kept for the new pod."""
        return self.keep is not None


class UnsuitableNodes(Schema):
    """Nodes that a release's placeholders got, and that could not serve it."""

    release: str
    """The release's ID."""
    nodes: list[str] = []
    """The nodes' names."""


class Sleep(Schema):
    """When a model fell asleep, and when it was woken."""

    since: datetime
    """When the model gave up its GPUs."""
    woken_at: datetime | None = None
    """When a request woke the model."""
    made_room_for: str | None = None
    """The model of its namespace that woke and needed its GPUs, if that is why it fell asleep."""


class Move(Schema):
    """The replacement of a pod whose shared GPU is too busy, or can be emptied."""

    pod: str
    """The pod that leaves."""
    since: datetime
    """When the move began."""
    message: str
    """Why the pod moves."""
    outcome: Literal["Replaced", "CalledOff"] | None = None
    """How the move ended. It is absent while the new pod starts."""


class StoredCalibration(Schema):
    """A calibration that a node has reported."""

    calibration: Calibration
    """The recipes."""
    retry: str = ""
    """A hash of the model's `enginefleet.dev/retry` annotation at the time."""


class LiveSettings(Schema):
    """The fields of a spec that act at once, with no new release."""

    router: RouterOptions | None = None
    """The spec's `router`."""
    autoscaling: Autoscaling | None = None
    """The spec's `autoscaling`."""
    canary_traffic_percent: int | None = None
    """The spec's `canaryTrafficPercent`."""
    sleep_after_seconds: int | None = None
    """The spec's `sleepAfterSeconds`."""
    placement: PlacementOptions | None = None
    """The spec's `placement`."""
    rollout: Rollout = Rollout()
    """The spec's `rollout`."""


class History(Schema):
    """The operator's only memory of a model. `api/phases.py` derives the rollout's phase from it."""

    deployed: Release | None = None
    """The newest release that has been given pods."""
    roll: RolloutProgress | None = None
    """The rollout's progress, present until the deployed release is good."""
    last_good: Release | None = None
    """The last release whose pods all served and stayed ready."""
    outgoing: Release | None = None
    """A release that served, and was replaced before it had become good."""
    handover: Handover | None = None
    """An old pod that is stopped to make room for a new one."""
    restarted_at: str = ""
    """When `kubectl rollout restart` last asked for new pods."""
    previous_revision: str | None = None
    """The good revision before the last, which nodes keep on disk for a quick rollback."""
    earlier_sources: dict[str, PinnedSource] = {}
    """By revision, the pins that `status.source` has replaced, to which an edit may return."""
    release_specs: dict[str, ReleaseSpec] = {}
    """By name, what it takes to go back to the good ones of `status.releases`."""
    calibrations: list[StoredCalibration] = []
    """The recipes of the releases that are quantized, and of the last ones before them."""
    earlier_tuning: list[ClassTuning] = []
    """The results that `status.tuning` had for earlier specs, to which an edit may return."""
    failed_fetch: FailedAttempt | None = None
    """A download that is not tried again until something changes."""
    failed_rollout: FailedAttempt | None = None
    """A rollout that was rolled back, and is not tried again until something changes."""
    misplaced: UnsuitableNodes | None = None
    """Nodes that a release's placeholders got, and that could not serve it."""
    used_approval: str = ""
    """The approval of the last interface change that rolled out in full. It approves no later one."""
    canary_percent: int | None = None
    """The deployed release's share of the requests, while it is a canary."""
    canary_difference: CanaryDifference | None = None
    """How far the latest canary's answers are from the release's that served then. It stays until the next canary."""
    withdrawn: list[str] = []
    """The release labels of former canaries, whose pods get no requests."""
    sleep: Sleep | None = None
    """The model's sleep, from when it falls asleep until its pods are back."""
    scaling: ScalingRecord | None = None
    """The GPUs that were chosen for the pods, with `autoscaling` or `preferredClasses`."""
    move: Move | None = None
    """The last move of a pod to another shared GPU. No other begins while it is remembered."""
    closing_since: datetime | None = None
    """When tokens or TLS were turned on for a model that serves, until its Service and policies have followed."""
    settings: LiveSettings | None = None
    """The settings in force, which stay as they are while the model is suspended."""
    rotation: str = ""
    """A hash of the UID and the `enginefleet.dev/rotate-tokens` annotation that the tokens were made for."""

    @property
    def proven_pods(self) -> int:
        """The most pods of the rollout under way that had stayed ready at one time."""
        return self.roll.proven if self.roll else 0

    @property
    def pod_failure(self) -> FailureInfo | None:
        """How a pod of the rollout under way has failed, since the rollout last made progress."""
        return self.roll.failure if self.roll else None

    @property
    def releases(self) -> list[Release]:
        """The releases that serve or may have to again, the newest first."""
        return [release for release in (self.deployed, self.outgoing, self.last_good) if release]

    @property
    def known_release(self) -> Release | None:
        """The release that clients rely on, with which a change is compared."""
        return self.outgoing or self.last_good or self.deployed

    def still_serves(self, name: str) -> bool:
        """Whether the release of this name has served in full, and no other has become good since."""
        return any(release and release.name == name for release in (self.outgoing, self.last_good))

    @property
    def is_handing_over(self) -> bool:
        return self.handover is not None and self.handover.is_open

    @property
    def is_moving(self) -> bool:
        return self.move is not None and not self.move.outcome

    @property
    def last_good_before(self) -> Release | None:
        """The last good release before the deployed one. It serves until that is good, and again if that fails.

        It is `outgoing` if there is one, and otherwise `last_good`.
        """
        return next((release for release in self.releases if release != self.deployed), None)


class Waiting(Schema):
    """What a model waits for."""

    reason: str
    """What the model waits for. docs/reference/reasons.md lists the names."""
    message: str
    """The details, for people to read."""
    since: datetime
    """When the wait began."""


class ReleaseTraffic(Schema):
    """What one release has answered since the canary started, or last got another share."""

    release: str
    """The release's name."""
    pods: int
    """Its ready pods."""
    traffic_percent: int
    """Its share of the requests."""
    requests: int | None = None
    """Its inference requests, less those that were the client's mistake. It is absent while no router can be read."""
    errors: int | None = None
    """Those that ended in a server error."""
    p50_ms: float | None = None
    """The median time of its good answers, from the routers. It may be up to 9% too high."""
    p99_ms: float | None = None
    """The time within which it gave 99% of them."""


class CanaryStatus(Schema):
    """A canary's share of the requests, its pods, and how it compares with the release that serves."""

    release: str = ""
    """The canary's name. `servingRelease` has the other requests."""
    revision: str
    """The revision whose engines the canary serves. It shares that with any release that differs only in its pods."""
    traffic_percent: int
    """The canary's share of the requests."""
    replicas: int
    """Pods that the canary should have, beside `spec.replicas` of the last good release."""
    available_replicas: int
    """The canary's ready pods. Where no GPU is free, it has only one."""
    difference: CanaryDifference | None = None
    """How far the canary's answers are from the serving release's, measured before it got a request."""
    releases: list[ReleaseTraffic] = []
    """The serving release and the canary, side by side. The counts are refreshed about every 15 seconds."""
    counted_at: datetime | None = None
    """When those counts last changed."""


class InterfaceChange(Schema):
    """What the target revision would take from the model's clients."""

    revision: str
    """The revision that changes the interface."""
    losses: list[str]
    """Each model, version, tensor, type, shape or limit that clients could use before, up to 16."""
    approval: str = ""
    """The value of the annotation `enginefleet.dev/approve-interface-change` that approves this change alone."""
    approve_command: str | None = None
    """The command that sets that annotation, present while the change is held."""

    @property
    def summary(self) -> str:
        return f"clients of the earlier revision may break: {'; '.join(self.losses)}"


class Notice(Schema):
    """A warning about a model."""

    reason: str
    """A fixed name, such as `UnknownPreferredClass`."""
    message: str
    """The details, for people to read."""


class ModelStatus(Schema):
    state: ModelState | None = None
    """The model's state in one word. `Degraded` means that pods serve while something has failed."""
    url: str | None = None
    """Triton's HTTP endpoint for this model; gRPC is on port 8001 of the same host. With `protocol: openai`, the
    base URL for clients."""
    access: AccessStatus | None = None
    """Who may call the model."""
    observed_generation: int = 0
    """The generation that this status describes."""
    desired_replicas: int | None = None
    """Triton pods that the model should have while it is awake: `spec.replicas`, or the choice of `autoscaling`."""
    replicas: int = 0
    """Triton pods that exist."""
    available_replicas: int = 0
    """Triton pods that are ready."""
    selector: str | None = None
    """The label selector of the Triton pods, for the scale subresource."""
    engines: str | None = None
    """GPU classes that have an engine, out of those that should, such as `3/4`."""
    target_release: str | None = None
    """The name of the release that the spec asks for."""
    serving_release: str | None = None
    """The name of the last release that rolled out in full."""
    target_revision: str | None = None
    """The revision that the spec asks for."""
    serving_revision: str | None = None
    """The last revision that rolled out in full."""
    canary: CanaryStatus | None = None
    """The canary, present while a new release has only `canaryTrafficPercent` of the requests."""
    conditions: list[Condition] = []
    """`Ready`, and while they hold, `Reconciling` or `Stalled`."""
    last_failure_info: FailureInfo | None = None
    """The most severe current failure. It is absent once nothing fails."""
    warnings: list[Notice] | None = None
    """Problems that block nothing: a likely mistake in the spec, or why a server was restarted in the last hour."""
    waiting: Waiting | None = None
    """What the model waits for. A wait that has lasted too long is in `lastFailureInfo` too, with a remedy."""
    fetch_progress: FetchProgress | None = None
    """How far the download has got, while it runs."""
    placeholders: int = 0
    """Pods in the operator's namespace that ask an autoscaler for nodes on the model's behalf."""
    operator_namespace: str | None = None
    """Where the operator runs, and so where `enginefleet logs` asks for a build's log."""
    log_token: str | None = None
    """The token that `enginefleet logs` presents. It opens this model's build logs, and nothing else."""
    gpu_classes: list[ClassStatus] = []
    """The target revision on each GPU class."""
    tuning: list[ClassTuning] | None = None
    """With `tuning` or `build.precision: auto`, the search on each GPU class."""
    capacity: CapacityStatus | None = None
    """The load, capacity and cost of the pods that serve."""
    shared_gpus: list[SharedGpuStatus] | None = None
    """The shared GPUs that the pods run on, up to 16."""
    interface: Interface | None = None
    """The tensors and shapes that the pods accept."""
    interface_change: InterfaceChange | None = None
    """What clients lose, present while the target revision refuses requests or lacks outputs that the last one had."""
    source: PinnedSource | None = None
    """The bytes that `storageUri` resolved to."""
    releases: list[ReleaseRecord] = []
    """The last ten releases, the newest first. `enginefleet history` prints them."""
    source_check: SourceCheck | None = None
    """Present while `enginefleet rollback` asks whether an earlier release's source still has its files."""
    history: History = History()
    """The operator's own record, from which it restores the last good release. Not for programs to read."""

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)
