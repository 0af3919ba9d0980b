"""What the agent remembers of each engine that it owes: since when, and how it last failed."""

import logging
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime

from enginefleet.agent.assigned import Key, LastFailure, Order, Wait
from enginefleet.agent.jobs.engine_job import Activity
from enginefleet.api.gpunode import AgentReport, EngineReport, EngineState
from enginefleet.api.problem import Problem
from enginefleet.api.scopes import with_default_scope

logger = logging.getLogger(__name__)


class Ledger:
    def __init__(self, earlier: AgentReport | None) -> None:
        """Starts from the last report, so that a restart repeats no build that is known to fail."""
        reports = {(report.revision, report.gpu_class): report for report in (earlier.engines if earlier else [])}
        self._since = {key: report.since for key, report in reports.items() if report.since}
        self._failures = {
            key: LastFailure(with_default_scope(report.problem), report.retry, report.attempts)
            for key, report in reports.items()
            if report.problem
        }

    def last_failure(self, order: Order) -> LastFailure | None:
        return self._failures.get(order.key)

    def record(self, order: Order, problem: Problem, gpu_uuids: Collection[str]) -> None:
        logger.warning("%s: %s", order, problem)
        attempts = earlier.attempts + 1 if (earlier := self.last_failure(order)) else 1
        self._failures[order.key] = LastFailure(problem, order.circumstances, attempts, time.monotonic(), gpu_uuids)

    def record_damage(self, order: Order, problem: Problem) -> None:
        """No attempt has failed, so the repair starts at once."""
        logger.warning("%s: %s", order, problem)
        self._failures[order.key] = LastFailure(problem, order.circumstances)

    def keep_only(self, unmet: Sequence[Order], without_gpu: Collection[Key] = ()) -> list[tuple[Order, LastFailure]]:
        """Forget what is met or no longer assigned. Returns the failures that new circumstances have lifted."""
        now = datetime.now(UTC).replace(microsecond=0)
        self._since = {order.key: self._since.get(order.key, now) for order in unmet}
        failed = [(order, failure) for order in unmet if (failure := self.last_failure(order))]
        kept: dict[Key, LastFailure] = {o.key: s for o, s in failed if s.circumstances == o.circumstances}
        self._failures = kept | {key: self._failures[key] for key in without_gpu if key in self._failures}
        return [(order, failure) for order, failure in failed if order.key not in kept]

    def report(self, order: Order, doing: Activity | Wait | None) -> EngineReport:
        report = EngineReport(
            revision=order.key[0],
            gpu_class=order.gpu_class,
            state=EngineState.FAILED,
            since=self._since[order.key],
        )
        if failure := self.last_failure(order):
            report = report.replace(problem=failure.problem, attempts=failure.attempts, retry=failure.circumstances)
        if isinstance(doing, Activity):
            return report.replace(state=doing.state, message=doing.message, progress=doing.progress)
        if isinstance(doing, Wait):
            if doing.problem:
                report = report.replace(problem=doing.problem, retry="")
            return report.replace(state=EngineState.WAITING, reason=str(doing.reason), message=doing.message)
        return report
