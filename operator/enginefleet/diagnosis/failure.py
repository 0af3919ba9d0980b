"""The types for a failure: as found in a log, and as raised by enginefleet's own code."""

from collections.abc import Iterable
from dataclasses import dataclass

from enginefleet.diagnosis.reasons import Reason


@dataclass(frozen=True)
class Diagnosis:
    """The root cause of a failure and the log lines that prove it."""

    reason: Reason
    evidence: tuple[str, ...]

    @property
    def remedy(self) -> str:
        return self.reason.remedy


class Failure(Exception):
    """A failure whose reason is known where it happens."""

    def __init__(self, reason: Reason, message: str, evidence: Iterable[str] = ()) -> None:
        self.reason = reason
        self.message = message
        self.evidence = tuple(evidence)
        # Passing every argument on lets the exception be pickled and copied.
        super().__init__(reason, message, self.evidence)

    @classmethod
    def diagnosed(cls, diagnosis: Diagnosis) -> "Failure":
        """Builds a failure whose message is the diagnosis's first line of evidence."""
        line = diagnosis.evidence[0] if diagnosis.evidence else "it failed and printed nothing"
        return cls(diagnosis.reason, line.removeprefix(f"enginefleet: {diagnosis.reason}: "), diagnosis.evidence)

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class FieldFailure(Failure):
    """A failure that is caused by one field of the spec."""

    def __init__(self, reason: Reason, field: str, message: str) -> None:
        super().__init__(reason, message)
        self.field = field
