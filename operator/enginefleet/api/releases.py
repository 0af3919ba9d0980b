"""The list of a model's last releases, and what the operator keeps in order to go back to one."""

from datetime import datetime
from enum import StrEnum

from enginefleet.api.problem import Problem
from enginefleet.api.schema import Schema
from enginefleet.api.source.fetch import SourcePart
from enginefleet.api.spec.pod import CoreObject

MAX_RELEASES = 10


class Outcome(StrEnum):
    """How far a release has got, or how it ended."""

    BUILDING = "Building"
    HELD = "Held"
    ROLLING_OUT = "RollingOut"
    CANARY = "Canary"
    SERVING = "Serving"
    REPLACED = "Replaced"
    FAILED = "Failed"
    ROLLED_BACK = "RolledBack"
    WITHDRAWN = "Withdrawn"
    ABANDONED = "Abandoned"

    @property
    def is_good(self) -> bool:
        """Whether the release has served all of the model's requests."""
        return self in (Outcome.SERVING, Outcome.REPLACED)

    @property
    def is_bad(self) -> bool:
        """Whether the release has ended without doing so."""
        return self in (Outcome.FAILED, Outcome.ROLLED_BACK, Outcome.WITHDRAWN, Outcome.ABANDONED)


class ReleaseRecord(Schema):
    """One release that the spec has asked for."""

    name: str
    """The release's name. A release that comes back is listed again under the same name."""
    time: datetime | None = None
    """When the spec asked for it. It is absent for a release from before enginefleet 0.3.0, as is `storageUri`."""
    storage_uri: str | None = None
    """Where its files came from, without a password or a query."""
    digest: str
    """The digest of its files."""
    changes: list[str] = []
    """How it differs from the release that served then, up to eight entries."""
    outcome: Outcome = Outcome.BUILDING
    """`Building`, `Held`, `RollingOut`, `Canary` or `Serving`, or how it ended: `Replaced` after it had served,
    `Failed` in its build or start, `RolledBack` when its pods failed, `Withdrawn` as a canary, or `Abandoned` for
    another edit."""
    reason: str | None = None
    """The reason of the failure that ended or holds it."""
    relative_error: float | None = None
    """The largest error that verification measured, on any GPU class."""
    requests_per_second: dict[str, float] | None = None
    """The speed of one pod, for up to eight GPU classes."""
    canary_difference: float | None = None
    """As a canary, the smallest `rollout.maxCanaryDifference` that it was within."""
    on_nodes: bool = False
    """Whether a node has its files, so that going back to it needs no download."""


class ReleaseSpec(Schema):
    """What it takes to go back to a release."""

    spec: CoreObject
    """The fields of the spec that made the release, without their defaults."""
    revisions: list[str]
    """The revision of each of its runtimes."""
    sources: dict[str, str]
    """The keys under which nodes cache its `model` and its `samples`."""

    def parts_not_in(self, cached: set[str]) -> frozenset[SourcePart]:
        return frozenset(SourcePart(part) for part, key in self.sources.items() if key not in cached)


class SourceCheck(Schema):
    """Whether the source still has an earlier release's files. `enginefleet rollback` asks before it edits the spec."""

    request: str
    """The value of the annotation `enginefleet.dev/check-release` that this answers."""
    found: bool = False
    """Whether the files are there, with their digest."""
    problem: Problem | None = None
    """Why they could not be fetched."""
