"""The form in which a failure is written into a status."""

from enum import StrEnum
from typing import Self

from pydantic import Field

from enginefleet.api.schema import Schema
from enginefleet.diagnosis import Failure, Reason, diagnose_text

_MAX_MESSAGE_LENGTH = 1500


class Stage(StrEnum):
    FETCH = "Fetch"
    CHECK = "Check"
    BUILD = "Build"
    VERIFY = "Verify"
    LOAD = "Load"
    SCHEDULE = "Schedule"
    SCALE = "Scale"
    ACCESS = "Access"


class Scope(StrEnum):
    """How far a failure reaches, which decides whether another node should try."""

    MODEL = "Model"
    CLASS = "Class"
    NODE = "Node"
    GPU = "GPU"


class Problem(Schema):
    reason: str
    """The cause, in one word. docs/reference/reasons.md lists the reasons."""
    message: str
    """What happened."""
    remedy: str = ""
    """What to do about it."""
    evidence: list[str] = []
    """The log lines that show the cause."""
    stage: Stage = Stage.CHECK
    """The step that failed."""
    scope: Scope | None = None
    """What is at fault: the model, the model on this GPU class, one node, or one GPU."""
    transient: bool = False
    """Whether it is retried automatically."""

    @classmethod
    def of(cls, reason: Reason, message: str, stage: Stage = Stage.CHECK, scope: Scope | None = None) -> Self:
        return cls.from_failure(Failure(reason, message), stage, scope)

    @classmethod
    def from_failure(cls, failure: Failure, stage: Stage = Stage.CHECK, scope: Scope | None = None) -> Self:
        return cls(
            reason=failure.reason.value,
            message=failure.message[:_MAX_MESSAGE_LENGTH],
            remedy=failure.reason.remedy,
            evidence=list(failure.evidence),
            stage=stage,
            scope=scope,
            transient=failure.reason.transient,
        )

    @classmethod
    def from_log(cls, log: str, stage: Stage, scope: Scope | None = None) -> Self:
        """Returns the root cause in the log of something that is known to have failed."""
        diagnosis = diagnose_text(log, failed=True)
        assert diagnosis is not None
        return cls.from_failure(Failure.diagnosed(diagnosis), stage, scope)

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class RefusedWrite(Problem):
    """The problem that the API server did not accept a write to one of a model's objects."""

    object_name: str = Field("", exclude=True)
