"""The counters that a router pod reports, of the requests that it has seen since it started."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.schema import Schema

ADMIN_PORT = 8404

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Seconds = Annotated[float, Field(ge=0, lt=1e10)]


class Latencies(Schema):
    buckets: dict[Annotated[int, Field(ge=0, le=400)], _Count] = {}
    """A histogram of good answers' latency, in which bucket `n` ends at 2 ** (n / 8) microseconds."""

    def quantile_seconds(self, quantile: float) -> float | None:
        """Returns the end of the bucket that holds the quantile, which is at most 9% above it."""
        ordered, rank = sorted(self.buckets), quantile * sum(self.buckets.values())
        counts = zip(ordered, accumulate(self.buckets[bucket] for bucket in ordered), strict=True)
        return next((2 ** (bucket / 8) / 1e6 for bucket, count in counts if count >= rank), None)


class ReleaseCounters(Latencies):
    """A release's requests since a canary last started, ended or got another share. A gRPC stream has no latency."""

    requests: _Count = 0
    """Inference requests, less those that were the client's mistake."""
    errors: _Count = 0
    in_flight: _Count = 0


class ClassLoad(Latencies):
    """The good answers of one GPU class's pods, in the last `RouterLoad.span_seconds`."""

    answered: _Count = 0
    timed: _Count = 0
    """The answers whose latency the target covers. The buckets and the next three fields are about these."""
    seconds: _Seconds = 0
    fastest: _Seconds | None = None
    late: _Count = 0
    pod_seconds: _Seconds = 0
    in_flight_seconds: _Seconds = 0

    @classmethod
    def total(cls, parts: Iterable["ClassLoad"]) -> "ClassLoad":
        each = list(parts)
        summed = ("answered", "timed", "seconds", "late", "pod_seconds", "in_flight_seconds")
        return cls().replace(
            **{name: sum(getattr(one, name) for one in each) for name in summed},
            fastest=min((one.fastest for one in each if one.fastest is not None), default=None),
            buckets=_merged(each),
        )


class RouterLoad(Schema):
    """The recent load of a model that is autoscaled."""

    arrivals: list[_Count]
    """The inference requests of each second, the latest first, for as much of the window as the router has seen."""
    span_seconds: int = Field(ge=1)
    queued: _Count = 0
    """The requests that wait in the router."""
    classes: dict[str, ClassLoad] = {}
    rows_per_request: float | None = Field(None, ge=1, le=1e9)
    """The mean of late, by one pod's own statistics."""

    @property
    def mean_rate(self) -> float:
        """The requests a second, over the last `span_seconds`."""
        return fmean(self.arrivals[: self.span_seconds] or [0])

    @classmethod
    def total(cls, routers: Sequence["RouterLoad"]) -> "RouterLoad":
        def of_class(name: str) -> ClassLoad:
            each = [one.classes[name] for one in routers if name in one.classes]
            return ClassLoad.total(each).replace(pod_seconds=max(one.pod_seconds for one in each))  # the same pods

        return routers[0].replace(
            arrivals=[*map(sum, zip_longest(*(one.arrivals for one in routers), fillvalue=0))],
            rows_per_request=fmean(rows)
            if (rows := [*filter(None, (one.rows_per_request for one in routers))])
            else None,
            queued=sum(one.queued for one in routers),
            classes={name: of_class(name) for name in {name for one in routers for name in one.classes}},
        )


class SecretState(Schema):
    """What a router has found in a mounted Secret."""

    problem: Literal["missing", "malformed"] | None = None
    detail: str = ""
    """One line, which may name a key and never shows a value."""
    usable: bool = True
    """Whether some caller can get in, as with one bad key among good ones, or a certificate from before."""


class RouterCounters(Schema):
    routing: str = ""
    """The `Routing.id` that it runs."""
    pods: _Count = 0
    """Triton pods that pass its health check."""
    sequence_pods: _Count | None = None
    """How many sequence pods it has an address for. It is None if the router knows of no stateful model."""
    held: _Count = 0
    expired: _Count = 0
    """Held requests that timed out before a pod was ready."""
    idle_seconds: _Seconds = 0
    """The time since the last request, or since the router's start. It is 0 while one is held or in flight."""
    uptime_seconds: _Seconds = 0
    was_used: bool = False
    releases: dict[str, ReleaseCounters] = {}
    """The counters by release label. The empty key counts the pods of no known release."""
    load: RouterLoad | None = None
    """The load, if the routes ask for it. `total` leaves it out."""
    secrets: dict[str, SecretState] = {}
    """The Secrets that it has, under `tokens` and `tls`. `total` leaves them out."""

    def used_within(self, seconds: float) -> bool:
        return self.was_used and self.idle_seconds < seconds

    def of(self, releases: Iterable[str]) -> ReleaseCounters:
        return _sum(self.releases[release] for release in releases if release in self.releases)

    @classmethod
    def total(cls, routers: Iterable["RouterCounters"]) -> "RouterCounters":
        each = list(routers)
        if not each:
            return cls()
        idlest_last = sorted(each, key=lambda one: one.idle_seconds)
        sequence_pods = [one.sequence_pods for one in each if one.sequence_pods is not None]
        return cls.model_construct(
            routing=each[0].routing if len({one.routing for one in each}) == 1 else "",
            pods=min(one.pods for one in each),
            sequence_pods=max(sequence_pods) if len(sequence_pods) == len(each) else None,
            held=sum(one.held for one in each),
            expired=sum(one.expired for one in each),
            idle_seconds=idlest_last[0].idle_seconds,
            uptime_seconds=min(one.uptime_seconds for one in each),
            was_used=idlest_last[0].was_used,
            releases={name: _sum(one.of([name]) for one in each) for found in each for name in found.releases},
        )


def _sum(counters: Iterable[ReleaseCounters]) -> ReleaseCounters:
    each = list(counters)
    return ReleaseCounters.model_construct(
        requests=sum(one.requests for one in each),
        errors=sum(one.errors for one in each),
        in_flight=sum(one.in_flight for one in each),
        buckets=_merged(each),
    )


def _merged(histograms: Iterable[Latencies]) -> dict[int, int]:
    return dict(sum((Counter(one.buckets) for one in histograms), Counter[int]()))
