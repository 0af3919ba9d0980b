"""The inputs of a plan: a snapshot of the cluster for one model or for one node, and the keys that name them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from enginefleet.api.gpunode import Assignment
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_UID_LABEL
from enginefleet.api.problem import Problem
from enginefleet.api.tokens import Tokens
from enginefleet.controller.fleet import Fleet, NodeState, Share
from enginefleet.controller.lookups import LookupResults
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import GpuNodeView, Node, OwnedObject, Pod, Role
from enginefleet.controller.views.memory_need import MemoryNeed
from enginefleet.kube.kinds import Kind

_LEAST_IDLE_TIME = timedelta(seconds=10)

ObjectKey = tuple[Kind, str, str]
"""An object's kind, namespace and name."""

LiveObjects = Mapping[ObjectKey, OwnedObject | Pod]


class ModelKey(NamedTuple):
    """Identifies a model by what its objects' labels say, so that it also works for a deleted model."""

    namespace: str
    short_name: str


class NodeKey(NamedTuple):
    """Identifies a node in the work queue."""

    name: str
    housekeeping: bool = False
    """Whether to make the writes that nothing waits for too, such as the GpuNode's summary."""

    @property
    def namespace(self) -> str:
        return ""


Key = ModelKey | NodeKey


@dataclass(frozen=True)
class Sleeper:
    """What the last plan of a model with `sleepAfterSeconds` tells the others of its namespace."""

    name: str
    pods: Sequence[Pod] = ()
    """Its Triton pods that hold a GPU."""
    is_asleep: bool = False
    idle_since: datetime | None = None
    """The time of its last known request. It is None while the model cannot fall asleep."""
    asks: Mapping[str, datetime] = field(default_factory=dict)
    """The models whose room it needs to wake, each with the `idle_since` for which it was chosen."""
    is_making_room: bool = False
    """Whether room is being made for one of its pods, which the others that wake must let happen first."""


@dataclass(frozen=True)
class ModelSnapshot:
    """Everything that a model's plan may read."""

    now: datetime
    settings: Settings
    model: InferenceModel
    fleet: Fleet
    tokens: Tokens
    objects: LiveObjects = field(default_factory=dict)
    """The objects that carry the model's labels."""
    held: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By revision, the nodes that have been chosen to hold it."""
    lookup_results: LookupResults = field(default_factory=dict)
    refusals: Sequence[Problem] = ()
    """Why the API server refused some of the model's objects."""
    sleepers: Sequence[Sleeper] = ()
    """For a model that may sleep, the others of its namespace that may, the longest idle first."""

    @property
    def idle_models(self) -> list[Sleeper]:
        """The `sleepers` that could give up their room now, the longest idle first."""
        latest = self.now - _LEAST_IDLE_TIME
        return [other for other in self.sleepers if other.idle_since and other.idle_since <= latest]

    def pods(self, role: Role) -> list[Pod]:
        found = (entry for entry in self.objects.values() if isinstance(entry, Pod) and entry.role == role)
        return sorted(map(self._stopping_if_left_over, found), key=lambda pod: pod.name)

    def is_of_deleted_model(self, pod: Pod) -> bool:
        """Whether the pod served a deleted model of the same name."""
        if pod.role not in (Role.SERVER, Role.ROUTER):
            return False
        if uid := pod.metadata.labels.get(MODEL_UID_LABEL):
            return uid != self.model.metadata.uid
        pod_created, model_created = pod.metadata.creation_timestamp, self.model.metadata.creation_timestamp
        return bool(pod_created and model_created and pod_created < model_created)

    def _stopping_if_left_over(self, pod: Pod) -> Pod:
        """Marks a deleted model's pod as terminating: it still has its GPU, but is no replica of this model."""
        if pod.is_live and self.is_of_deleted_model(pod):
            return replace(pod, metadata=pod.metadata.replace(deletion_timestamp=self.now))
        return pod

    def owned(self, kind: Kind, role: Role = Role.SERVER) -> dict[str, OwnedObject]:
        return {
            name: entry
            for (found, _, name), entry in self.objects.items()
            if found == kind and isinstance(entry, OwnedObject) and entry.role == role
        }


@dataclass(frozen=True)
class NodeRequirements:
    """What one model's plan requires of one node."""

    assignments: Sequence[Assignment] = ()
    ready: Collection[str] = ()
    """The revisions whose ready label the node should have."""
    is_awaited: bool = False
    """Whether pods are about to move here, so that no autoscaler should remove it."""
    needs: Mapping[str, MemoryNeed] = field(default_factory=dict)
    """On a node with shared GPUs, what a pod of each release needs."""
    shares: Sequence[Share] = ()
    model: tuple[str, str] | None = None
    """The model's namespace and short name, where it has `needs`."""


@dataclass(frozen=True)
class NodeSnapshot:
    """Everything that a node's plan may read."""

    settings: Settings
    node: Node | None
    gpu_node: GpuNodeView | None
    agents_up: Collection[str] = ()
    holders: LiveObjects = field(default_factory=dict)
    requirements: Sequence[NodeRequirements] = ()
    unplanned: Sequence[Assignment] = ()
    """The GpuNode's assignments whose model exists but has no plan yet, and must not be treated as deleted."""
    kept: Collection[str] = ()
    """The revisions that a pod here mounts, or that a model may roll back to."""
    state: NodeState | None = None
