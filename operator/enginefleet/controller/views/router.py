"""The counters that a router pod reports, of the requests that it has seen since it started."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from enginefleet.api.schema import Schema

ADMIN_PORT = 8404

_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Seconds = Annotated[float, Field(ge=0, lt=1e10)]


class ReleaseCounters(Schema):
    requests: _Count = 0
    """Inference requests, less those that were the client's mistake."""
    errors: _Count = 0
    in_flight: _Count = 0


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
    )
