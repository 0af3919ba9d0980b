"""How far the answers of two releases are apart."""

from enginefleet.api.schema import Schema


class Difference(Schema):
    """How far a revision's answers are from another's, on the same inputs."""

    relative_error: float | None = None
    """The worst output's relative error, as `enginefleet compare` measures it. It is absent if nothing was compared,
    or if there is a `mismatch`."""
    mismatch: str | None = None
    """How the answers differ, where no number can say it: NaN, infinity, another shape, or a failed request. It counts
    as past any limit."""
    output: str | None = None
    """The output that differs most. In a repository it is `MODEL/OUTPUT`."""
    example: str | None = None
    """The value of that output that differs most, in both answers."""
    real_samples: bool | None = None
    """Whether the inputs were the spec's validation samples, rather than generated ones."""
    not_compared: str | None = None
    """What `relativeError` does not cover, and why."""


class CanaryDifference(Difference):
    """How far a canary's answers are from those of the release that serves."""

    release: str
    """The canary's release ID."""
    baseline: str
    """The ID of the release that it was compared with."""
