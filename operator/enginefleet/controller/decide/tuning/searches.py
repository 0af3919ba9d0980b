"""Chooses the node that runs one GPU class's search, and records what it reports."""

from dataclasses import dataclass
from datetime import datetime

from enginefleet.api.names import fingerprint
from enginefleet.api.tuning import ClassTuning, SearchOrder, SearchReport, TuningState
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.state import Placement


@dataclass(frozen=True)
class Searcher:
    """A node that holds the serving engine of a GPU class, and so could run its search."""

    node: EligibleNode
    revision: str
    record: ClassTuning

    @property
    def order(self) -> SearchOrder:
        """The node's order. It stays as it was first given, so that a trial costs no write of the GpuNode's spec."""
        record = self.record
        return self._given_order or SearchOrder(
            id=_order_id(record), gpu_class=record.name, limits=record.limits, earlier=record.progress
        )

    @property
    def report(self) -> SearchReport | None:
        return next((report for report in self.node.agent.searches if report.id == _order_id(self.record)), None)

    @property
    def has_idle_gpu(self) -> bool:
        return self.node.has_idle_gpu(self.record.name)

    @property
    def _given_order(self) -> SearchOrder | None:
        orders = (order for job in self.node.gpu_node.assignments for order in job.searches)
        return next((order for order in orders if order.id == _order_id(self.record)), None)

    def rank(self) -> tuple[object, ...]:
        report = self.report
        return (
            not (report and report.result),
            not (report and report.is_running and self._given_order),
            self.node.is_faulty,
            not self.has_idle_gpu,
            not self._given_order,
            self.node.name,
        )


def choose_searcher(record: ClassTuning, serving: Placement) -> Searcher | None:
    candidates = (
        Searcher(node, part.release.revision.name, record)
        for part in serving.parts
        for engine in part.classes.get(record.name, [])
        if engine.is_ready and (node := part.nodes[engine.node]).agent_is_up
    )
    return min(candidates, key=Searcher.rank, default=None)


def with_report(searcher: Searcher, now: datetime) -> ClassTuning:
    record, report = searcher.record.replace(node=searcher.node.name), searcher.report
    if report and (report.result or report.progress.seconds >= record.progress.seconds):
        record = record.replace(progress=report.progress)
    if report and report.result:
        return record.replace(result=report.result, ended_at=now.replace(microsecond=0))
    if report and report.is_running:
        return record.replace(state=TuningState.SEARCHING, message=report.message or "")
    default = "the search is about to start" if searcher.has_idle_gpu else "no GPU of this class is idle"
    return waiting(record, (report and report.message) or default)


def waiting(record: ClassTuning, message: str) -> ClassTuning:
    return record.replace(state=TuningState.WAITING, message=message)


def _order_id(record: ClassTuning) -> str:
    return fingerprint([record.subject, record.name, record.limits.without_defaults(), record.retry])
