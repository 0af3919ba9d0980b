"""Tracks each pending engine: since when it has been pending, and how its last attempt failed."""

import logging
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from enginefleet.agent.assigned import AssignedEngine, EngineId, EngineWait, LastFailure
from enginefleet.agent.jobs.engine_job import JobProgress
from enginefleet.api.gpunode import AgentReport, EngineReport, EngineState
from enginefleet.api.problem import Problem
from enginefleet.api.scopes import with_default_scope

logger = logging.getLogger(__name__)


class AttemptTracker:
    """Remembers the failed attempts, and builds the status of the engines that are not ready."""

    def __init__(self, earlier: AgentReport | None) -> None:
        """Starts from the last report, so that a restart repeats no build that is known to fail."""
        reports = {(report.revision, report.gpu_class): report for report in (earlier.engines if earlier else [])}
        self._since = {key: report.since for key, report in reports.items() if report.since}
        self._failures = {
            key: LastFailure(with_default_scope(report.problem), report.retry, report.attempts)
            for key, report in reports.items()
            if report.problem
        }

    def last_failure(self, assigned: AssignedEngine) -> LastFailure | None:
        return self._failures.get(assigned.key)

    def record(self, assigned: AssignedEngine, problem: Problem, gpu_uuids: Collection[str]) -> None:
        logger.warning("%s: %s", assigned, problem)
        attempts = earlier.attempts + 1 if (earlier := self.last_failure(assigned)) else 1
        self._failures[assigned.key] = LastFailure(problem, assigned.retry_key, attempts, time.monotonic(), gpu_uuids)

    def record_damage(self, assigned: AssignedEngine, problem: Problem) -> None:
        """Records a damaged engine. No attempt has failed, so the repair starts without a back-off."""
        logger.warning("%s: %s", assigned, problem)
        self._failures[assigned.key] = LastFailure(problem, assigned.retry_key)

    def prune(
        self, unmet: Sequence[AssignedEngine], without_gpu: Collection[EngineId] = ()
    ) -> list[tuple[AssignedEngine, LastFailure]]:
        """Forgets the engines that are ready or no longer assigned.

        It returns the failures that a new retry key has cleared. Those of engines in `without_gpu` are kept, since
        their GPUs may come back.
        """
        now = datetime.now(UTC).replace(microsecond=0)
        self._since = {assigned.key: self._since.get(assigned.key, now) for assigned in unmet}
        failed = [(assigned, failure) for assigned in unmet if (failure := self.last_failure(assigned))]
        kept: dict[EngineId, LastFailure] = {
            assigned.key: failure for assigned, failure in failed if failure.retry_key == assigned.retry_key
        }
        self._failures = kept | {key: self._failures[key] for key in without_gpu if key in self._failures}
        return [(assigned, failure) for assigned, failure in failed if assigned.key not in kept]

    def report(self, assigned: AssignedEngine, state: JobProgress | EngineWait | LastFailure | None) -> EngineReport:
        """Builds the status of a pending engine. A `state` that is None or a failure means that it has failed."""
        report = EngineReport(
            revision=assigned.key[0],
            gpu_class=assigned.gpu_class,
            state=EngineState.FAILED,
            since=self._since[assigned.key],
        )
        if failure := (state if isinstance(state, LastFailure) else self.last_failure(assigned)):
            report = report.replace(problem=failure.problem, attempts=failure.attempts, retry=failure.retry_key)
        if isinstance(state, JobProgress):
            return report.replace(state=state.state, message=state.message, progress=state.percent)
        if isinstance(state, EngineWait):
            if state.problem:
                report = report.replace(problem=state.problem, retry="")
            return report.replace(state=EngineState.WAITING, reason=str(state.reason), message=state.message)
        return report
