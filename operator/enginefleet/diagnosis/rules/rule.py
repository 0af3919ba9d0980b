"""The form of a rule, and the phrases that several subjects share."""

from dataclasses import dataclass

from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason


@dataclass(frozen=True, eq=False)
class DiagnosisRule:
    reason: Reason
    pattern: LinePattern
    # Healthy runs print it too: it explains a failure, but does not prove one.
    hint: bool = False
    # Warnings and progress reports use its words too, and say nothing by them.
    errors_only: bool = False
    # It holds only if the log also shows this.
    given: LinePattern | None = None
    # A later line with this pattern shows that the trouble passed.
    resolved_by: LinePattern | None = None
    # A line with this pattern, earlier or later, shows that the trouble passed.
    refuted_by: LinePattern | None = None


SKIPPED = ["tactic ... due to", "falling back"]
# A call that failed for one of these says nothing of whether the file exists or the port is free.
NOT_PERMITTED = [
    "(permission denied|operation not permitted|read-only file system)",
    "(too many open files|input output error|stale file handle|transport endpoint is not connected)",
]


def cuda_code(codes: str) -> tuple[str, ...]:
    """The ways in which CUDA's callers print a bare error number."""
    return (
        f"cuda error in ... ({codes}) $",
        "(cuda error|cuda error code|cuda failure|cuda initialization failure with error|cuda err|cudaerror"
        "|cuinit 0 returned|cuinit|capable devices return status|cudagetdevicecount returned"
        f"|cudagetdevicecount ... error|cuda driver error|cuda runtime error) ({codes})",
    )
