"""Decides when the agent should exit, so that the kubelet gives it a new container.

A container keeps the driver libraries and the devices that it started with, whatever happens to the node's driver.
"""

from enginefleet.api.gpunode import AgentReport
from enginefleet.api.problem import Problem, Scope
from enginefleet.diagnosis import Reason

_MISMATCH = "version mismatch"  # NVML's words for libraries of another version than the kernel module's
_MAX_FAILING_SECONDS = 600  # the kubelet restarts a container that has run this long without a back-off


class RestartRule:
    """Tracks how long the driver has been unusable from this container."""

    def __init__(self) -> None:
        self._has_worked = False
        self._failing_since: float | None = None

    def cause(self, report: AgentReport, now: float) -> Problem | None:
        """Returns the problem that calls for a restart now, if any.

        A container that had the fault from its start waits first, since a new one would most likely have it too.
        """
        if not (problem := _driver_fault(report)):
            self._has_worked, self._failing_since = True, None
            return None
        if self._failing_since is None:
            self._failing_since = now
        was_replaced = self._has_worked and any(_MISMATCH in line for line in problem.evidence)
        return problem if was_replaced or now - self._failing_since >= _MAX_FAILING_SECONDS else None


def _driver_fault(report: AgentReport) -> Problem | None:
    """Returns a driver fault that affects every GPU. While any GPU works, a restart would only interrupt its builds."""
    faults = [problem for problem in report.problems if problem.scope == Scope.NODE]
    if all(gpu.problem for gpu in report.gpus):
        faults += [gpu.problem for gpu in report.gpus if gpu.problem]
    return next((problem for problem in faults if problem.reason == Reason.NVML_INIT_FAILURE), None)
