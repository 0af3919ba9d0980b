"""What a plan may ask about things that the operator does not watch, since watching them would cost far more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Generic, TypeVar

from enginefleet.api.source.fetch import FetchProgress
from enginefleet.controller.views import Pod
from enginefleet.controller.views.policy import ClusterQueue, Limit, Quota
from enginefleet.controller.views.router import RouterCounters

_Answer = TypeVar("_Answer")


class Lookup(Generic[_Answer]):
    fresh_seconds: ClassVar[int] = 1
    """How long an answer is used again."""
    poll_seconds: ClassVar[int] = 15
    """When a plan that depends on the answer runs again."""
    subject: ClassVar[str] = ""
    """Names the lookup in a model's status when it fails. Empty where a plan can do without the answer."""


@dataclass(frozen=True)
class WarningsOf(Lookup[Sequence[str]]):
    """A failed mount or runtime hook shows only in a pod's events."""

    namespace: str
    pod_uid: str
    fresh_seconds = 10


@dataclass(frozen=True)
class ProgressAt(Lookup[FetchProgress]):
    ip: str
    fresh_seconds, poll_seconds = 4, 5


@dataclass(frozen=True)
class CountersAt(Lookup[RouterCounters]):
    ip: str
    fresh_seconds, poll_seconds = 0, 60


@dataclass(frozen=True)
class PodsOn(Lookup[Sequence[Pod]]):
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
    """A refusal or pods that the answer must include, so that one from before will not do."""
    subject = "the namespace's ResourceQuotas"


@dataclass(frozen=True)
class LimitsOf(Lookup[Sequence[Limit]]):
    namespace: str
    subject = "the namespace's LimitRanges"


@dataclass(frozen=True)
class ClusterQueueOf(Lookup[ClusterQueue]):
    """The one behind a LocalQueue of Kueue's."""

    namespace: str
    local_queue: str


@dataclass(frozen=True)
class BlockedDisruptions(Lookup[Sequence[tuple[str, datetime]]]):
    """Why Karpenter cannot replace a node, and when it last said so."""

    fresh_seconds = poll_seconds = 120


LookupResults = Mapping[Lookup[Any], Any]
