"""The results of `doctor`'s checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from enginefleet.api.schema import Schema
from enginefleet.cli.output import listed


class FindingLevel(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Nothing is known to be wrong, but there is something to do or to know."""
    WARNING = "warning"
    """Models can be served, but not on every GPU, without monitoring, or to unintended callers."""
    FAILED = "failed"


class Finding(Schema):
    """One line of `doctor`'s output."""

    check: str
    level: FindingLevel
    message: str
    remedy: str | None = None
    evidence: list[str] = []
    nodes: list[str] = []
    """All the nodes concerned. The message names only the first few."""


@dataclass(frozen=True)
class DoctorCheck:
    """Creates the findings of one named check. All but `ok` need a remedy."""

    name: str

    def ok(self, message: str) -> Finding:
        return Finding(check=self.name, level=FindingLevel.OK, message=message)

    def found(
        self, level: FindingLevel, message: str, remedy: str, nodes: Sequence[str] = (), evidence: Sequence[str] = ()
    ) -> Finding:
        where = f" ({'node' if len(nodes) == 1 else 'nodes'} {listed(sorted(nodes))})" if nodes else ""
        return Finding(
            check=self.name,
            level=level,
            message=message + where,
            remedy=remedy,
            evidence=list(evidence),
            nodes=sorted(nodes),
        )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
