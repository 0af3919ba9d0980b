"""The lookups that a plan can request, for things that would cost far more to watch than to read on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

from enginefleet.api.source.fetch import FetchProgress
from enginefleet.controller.views import OwnedObject, Pod
from enginefleet.controller.views.policy import ClusterQueue, Limit, Quota
from enginefleet.controller.views.router import RouterCounters

_Result = TypeVar("_Result")


class Lookup(Generic[_Result]):
    """A request for something that is not cached. The reconciler resolves it, and plans again."""

    fresh_seconds: ClassVar[int] = 1
    """How long a result is reused."""
    poll_seconds: ClassVar[int] = 15
    """How soon a plan that depends on the result runs again."""
    is_prefetched: ClassVar[bool] = False
    """Whether it is resolved before a plan if the last plan used it, which saves planning twice."""
    subject: ClassVar[str] = ""
    """What the model's status calls the lookup when it fails. It is empty if a plan can do without the result."""


@dataclass(frozen=True)
class WarningsOf(Lookup[Sequence[str]]):
    """A pod's Warning events, which are the only trace of a failed mount or runtime hook."""

    namespace: str
    pod_uid: str
    fresh_seconds = 10


@dataclass(frozen=True)
class ProgressAt(Lookup[FetchProgress]):
    """The download progress of the source pod at this address."""

    ip: str
    fresh_seconds, poll_seconds = 4, 5


@dataclass(frozen=True)
class CountersAt(Lookup[RouterCounters]):
    """The request counters of the router pod at this address."""

    ip: str
    fresh_seconds, poll_seconds = 0, 60
    is_prefetched = True


@dataclass(frozen=True)
class ScaledByHpa(Lookup[Sequence[str]]):
    """The names of the HorizontalPodAutoscalers whose target is this model."""

    namespace: str
    model: str
    fresh_seconds = poll_seconds = 60
    is_prefetched = True


@dataclass(frozen=True)
class PoliciesOf(Lookup[Sequence[OwnedObject]]):
    """The NetworkPolicies of a namespace, of which the operator watches only its own."""

    namespace: str
    fresh_seconds = poll_seconds = 60
    is_prefetched = True


@dataclass(frozen=True)
class PodsOn(Lookup[Sequence[Pod]]):
    """All pods on a node that have not ended, from any namespace."""

    node: str
    subject = "the pods of a node"


@dataclass(frozen=True)
class PodsNominatedFor(Lookup[Sequence[Pod]]):
    """The pending pods for which the scheduler keeps room on a node."""

    node: str
    subject = "the pods that wait for a node"


@dataclass(frozen=True)
class PodsMatching(Lookup[Sequence[Pod]]):
    namespace: str
    label_selector: str
    subject = "the pods of a namespace"


@dataclass(frozen=True)
class QuotasOf(Lookup[Sequence[Quota]]):
    namespace: str
    after: str | None = None
    """Names the refusal or the pods that the result must reflect, so that an older result is not reused."""
    subject = "the namespace's ResourceQuotas"
    is_prefetched = True


@dataclass(frozen=True)
class LimitsOf(Lookup[Sequence[Limit]]):
    namespace: str
    subject = "the namespace's LimitRanges"
    is_prefetched = True


@dataclass(frozen=True)
class ClusterQueueOf(Lookup[ClusterQueue]):
    """The Kueue ClusterQueue behind a LocalQueue."""

    namespace: str
    local_queue: str


@dataclass(frozen=True)
class BlockedDisruptions(Lookup[Sequence[tuple[str, datetime]]]):
    """The message and last time of each event in which Karpenter says why it cannot replace a node."""

    fresh_seconds = poll_seconds = 120


LookupResults = Mapping[Lookup[Any], Any]
