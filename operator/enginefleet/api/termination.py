"""The structured termination message that our own containers leave when they fail."""

from typing import Self

from pydantic import ValidationError

from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.schema import Schema
from enginefleet.diagnosis import Failure, Reason

# The kubelet keeps 4,096 bytes, and less where sidecars share the pod's 12 KiB.
_MAX_LINE_BYTES = 2000


class TerminationMessage(Schema):
    """The first line of the message, in JSON. Any lines after it are another program's, such as Triton's."""

    stage: Stage
    scope: Scope | None = None
    reason: Reason | None = None
    """The cause. It is absent if it must be diagnosed from the other program's lines."""
    message: str = ""
    evidence: list[str] = []
    gpu_class: str | None = None

    def line(self) -> str:
        """Returns the line, with its texts shortened until it fits."""
        line = self.model_dump_json(by_alias=True, exclude_defaults=True)
        if len(line.encode()) <= _MAX_LINE_BYTES:
            return line
        length = max(map(len, [self.message, *self.evidence])) * 3 // 4
        return self.replace(message=self.message[:length], evidence=[e[:length] for e in self.evidence[:5]]).line()

    @classmethod
    def split(cls, termination_message: str) -> tuple[Self | None, str]:
        """Returns the parsed first line, or None if it is not ours, and the rest of the text."""
        first, _, rest = termination_message.partition("\n")
        try:
            return cls.model_validate_json(first), rest
        except ValidationError:
            return None, termination_message

    @property
    def problem(self) -> Problem | None:
        if not self.reason:
            return None
        return Problem.from_failure(Failure(self.reason, self.message, self.evidence), self.stage, self.scope)
