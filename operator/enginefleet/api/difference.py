"""How far the answers of two releases are apart."""

import math
from typing import Annotated, Self

from pydantic import BeforeValidator, Field

from enginefleet.api.schema import Schema

_LONGEST_TEXT = 400


def _shortened(text: object) -> object:
    """Cuts a text to one short line. It may quote a tenant's names, or another program's error."""
    if not isinstance(text, str):
        return text
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return line if len(line) <= _LONGEST_TEXT else f"{line[: _LONGEST_TEXT - 3]}..."


_Text = Annotated[str, Field(max_length=_LONGEST_TEXT), BeforeValidator(_shortened)]


class Difference(Schema):
    """How far a revision's answers are from another's, on the same inputs."""

    relative_error: float | None = Field(None, ge=0, allow_inf_nan=False)
    """The worst output's relative error, as `enginefleet compare` measures it. It is absent if nothing was compared,
    or if there is a `mismatch`."""
    mismatch: _Text | None = None
    """How the answers differ, where no number can say it: NaN, infinity, another shape, or a failed request. It counts
    as past any limit."""
    output: _Text | None = None
    """The output that differs most. In a repository it is `MODEL/OUTPUT`."""
    example: _Text | None = None
    """The value of that output that differs most, in both answers."""
    local_error: float | None = Field(None, ge=0, allow_inf_nan=False)
    """The smallest limit at which `enginefleet compare` passes the worst single value, slice and decision. It is
    present if that is above `relativeError`, as when wrong scores lie beside large coordinates."""
    local_example: _Text | None = None
    """That value, slice or decision."""
    real_samples: bool | None = None
    """Whether the inputs were the spec's validation samples, rather than generated ones."""
    method: _Text | None = None
    """What was run, and where."""
    not_compared: _Text | None = None
    """What may have changed the answers and was not measured, and why."""

    def revised(self, **changes: object) -> Self:
        """Like `replace`, but it also cuts the new texts to size."""
        return self.model_validate(dict(self) | changes)

    def beside(self, not_compared: str) -> Self:
        """Adds what was not measured. An error of 0 is dropped, since it would read as "no difference"."""
        return self.revised(relative_error=self.relative_error or None, not_compared=not_compared)

    @property
    def smallest_limit(self) -> float | None:
        """The smallest limit that it is not past, or None if nothing was compared."""
        return math.inf if self.mismatch else self.local_error or self.relative_error

    def is_past(self, limit: float) -> bool:
        return (self.smallest_limit or 0) > limit

    @property
    def summary(self) -> str:
        """The difference in one line."""
        found = self.mismatch
        if self.relative_error is not None:
            found = f"relative error {self.relative_error:g}" + (f" in output {self.output!r}" if self.output else "")
        if found:
            found += {True: ", on the spec's samples", False: ", on generated inputs", None: ""}[self.real_samples]
            found += f" ({self.example})" if self.example else ""
        local = self.local_example and f"{self.local_example}, which needs a limit of {self.local_error:g}"
        return "; ".join(filter(None, [found, local, self.not_compared and f"not compared: {self.not_compared}"]))


class CanaryDifference(Difference):
    """How far a canary's answers are from those of the release that serves."""

    release: str
    """The canary's name."""
    baseline: str
    """The release that it was compared with."""
    retry: str | None = None
    """A hash of the model's `enginefleet.dev/retry` annotation at the time. A new value compares a held canary
    again."""
