"""The type of a rule, and the phrases that several modules of rules share."""

from dataclasses import dataclass

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason


@dataclass(frozen=True, eq=False)
class DiagnosisRule:
    """Says that a log with a line that matches `pattern` failed for `reason`."""

    reason: Reason
    pattern: LinePattern
    hint: bool = False
    """Whether healthy runs print such a line too. It then explains a failure, but does not prove one."""
    errors_only: bool = False
    """Whether warnings and progress reports are ignored, because they use the same words harmlessly."""
    given: LinePattern | None = None
    """Another line that the log must have for the rule to hold."""
    resolved_by: LinePattern | None = None
    """A later line that shows that the failure was transient."""
    refuted_by: LinePattern | None = None
    """An earlier or later line that shows that the failure was transient."""


SKIPPED = ["tactic ... due to", "falling back"]
# A call that failed for one of these says nothing of whether the file exists or the port is free.
NOT_PERMITTED = [
    "(permission denied|operation not permitted|read-only file system)",
    "(too many open files|input output error|stale file handle|transport endpoint is not connected)",
]


def cuda_code(codes: str) -> tuple[str, ...]:
    """Returns the phrases with which CUDA's callers print one of these bare error numbers."""
    return (
        f"cuda error in ... ({codes}) $",
        "(cuda error|cuda error code|cuda failure|cuda initialization failure with error|cuda err|cudaerror"
        "|cuinit 0 returned|cuinit|capable devices return status|cudagetdevicecount returned"
        f"|cudagetdevicecount ... error|cuda driver error|cuda runtime error) ({codes})",
    )
