"""What the agent remembers of each engine that it owes: since when, and how it last failed."""

import logging
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from enginefleet.agent.assigned import AssignedEngine, EngineId, EngineWait, FailedAttempt
from enginefleet.agent.jobs.engine_job import JobProgress
from enginefleet.api.gpunode import AgentReport, EngineReport, EngineState
from enginefleet.api.problem import Problem
from enginefleet.api.scopes import with_default_scope

logger = logging.getLogger(__name__)


class AttemptTracker:
    def __init__(self, earlier: AgentReport | None) -> None:
        """Starts from the last report, so that a restart repeats no build that is known to fail."""
        reports = {(report.revision, report.gpu_class): report for report in (earlier.engines if earlier else [])}
        self._since = {key: report.since for key, report in reports.items() if report.since}
        self._failures = {
            key: FailedAttempt(with_default_scope(report.problem), report.retry, report.attempts)
            for key, report in reports.items()
            if report.problem
        }

    def last_failure(self, order: AssignedEngine) -> FailedAttempt | None:
        return self._failures.get(order.key)

    def record(self, order: AssignedEngine, problem: Problem, gpu_uuids: Collection[str]) -> None:
        logger.warning("%s: %s", order, problem)
        attempts = earlier.attempts + 1 if (earlier := self.last_failure(order)) else 1
        self._failures[order.key] = FailedAttempt(problem, order.circumstances, attempts, time.monotonic(), gpu_uuids)

    def record_damage(self, order: AssignedEngine, problem: Problem) -> None:
        """No attempt has failed, so the repair starts at once."""
        logger.warning("%s: %s", order, problem)
        self._failures[order.key] = FailedAttempt(problem, order.circumstances)

    def keep_only(
        self, unmet: Sequence[AssignedEngine], without_gpu: Collection[EngineId] = ()
    ) -> list[tuple[AssignedEngine, FailedAttempt]]:
        """Forget what is met or no longer assigned. Returns the failures that new circumstances have lifted."""
        now = datetime.now(UTC).replace(microsecond=0)
        self._since = {order.key: self._since.get(order.key, now) for order in unmet}
        failed = [(order, failure) for order in unmet if (failure := self.last_failure(order))]
        kept: dict[EngineId, FailedAttempt] = {o.key: s for o, s in failed if s.circumstances == o.circumstances}
        self._failures = kept | {key: self._failures[key] for key in without_gpu if key in self._failures}
        return [(order, failure) for order, failure in failed if order.key not in kept]

    def report(self, order: AssignedEngine, doing: JobProgress | EngineWait | None) -> EngineReport:
        report = EngineReport(
            revision=order.key[0],
            gpu_class=order.gpu_class,
            state=EngineState.FAILED,
            since=self._since[order.key],
        )
        if failure := self.last_failure(order):
            report = report.replace(problem=failure.problem, attempts=failure.attempts, retry=failure.circumstances)
        if isinstance(doing, JobProgress):
            return report.replace(state=doing.state, message=doing.message, progress=doing.progress)
        if isinstance(doing, EngineWait):
            if doing.problem:
                report = report.replace(problem=doing.problem, retry="")
            return report.replace(state=EngineState.WAITING, reason=str(doing.reason), message=doing.message)
        return report
