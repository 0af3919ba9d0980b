"""Starts the searches that this node is ordered to run, one at a time on an idle GPU, and reports on them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.idle import IdleGpus
from enginefleet.agent.assigned import NO_GPU, AssignedEngine, EngineId, EngineWait, missing_source
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.agent.jobs.search import SearchTracker, TuningJob
from enginefleet.agent.jobs.slot import BUSY, JobSlot
from enginefleet.api.gpunode import AgentReport, Assignment
from enginefleet.api.runtime import Runtime
from enginefleet.api.tuning import SearchOrder, SearchReport
from enginefleet.api.waits import WaitReason

_SETTLING = EngineWait(WaitReason.GPU, "waits until its GPU has stayed idle for a moment", is_timed=True)
_ANOTHER = EngineWait(WaitReason.QUEUED, "takes turns with another model's search")


class Searches:
    """Of the searches that can run, the one that has run least goes next."""

    def __init__(
        self,
        runtime: Runtime,
        cache: RuntimeCache,
        slot: JobSlot,
        allocator: GpuAllocator,
        gpus: IdleGpus,
        earlier: AgentReport | None,
    ) -> None:
        self._runtime, self._cache, self._slot, self._allocator, self._gpus = runtime, cache, slot, allocator, gpus
        self._tracker = SearchTracker(earlier)
        self._ordered: dict[str, SearchOrder] = {}
        self._pending: list[tuple[SearchOrder, AssignedEngine]] = []
        self.waits: dict[str, EngineWait] = {}

    def refresh(self, assignments: Sequence[Assignment], wanted: Sequence[AssignedEngine]) -> None:
        """Takes the current orders, and cancels a job whose order has gone."""
        self._ordered = {order.id: order for each in assignments for order in each.searches}
        self._tracker.prune(self._ordered)
        found = {order.id: (order, each) for each in wanted if (order := each.search)}
        pending = (pair for key, pair in found.items() if not self._tracker.result(key))
        self._pending = sorted(pending, key=lambda pair: self._tracker.progress(pair[0]).seconds)
        self.waits = {}
        if (job := self._job) and job.order.id not in found:
            job.cancelled.set()

    @property
    def cache_owners(self) -> set[str]:
        """The owners of the candidates' plans, for the searches that have not ended."""
        return {assigned.search_owner for _, assigned in self._pending}

    def advance(
        self,
        unmet: Collection[EngineId],
        held_up: EngineWait | None,
        fresh_inventory: Callable[[], Inventory],
        *,
        has_rivals: bool,
    ) -> None:
        """Starts a search unless the node is `held_up`. `has_rivals` says that other work waits for its turn."""
        for order, assigned in self._pending:
            job = self._job
            if job and job.order.id == order.id:
                if assigned.key in unmet:
                    job.cancelled.set()
            elif wait := self._missing(order, assigned, unmet) or self._gpus.why_none(assigned) or held_up:
                self.waits[order.id] = wait
            elif self._slot.job:
                self.waits[order.id] = _ANOTHER if job else BUSY
            elif wait := self._start(order, assigned, fresh_inventory):
                self.waits[order.id] = wait
        if job := self._job:
            job.has_rivals = has_rivals or _ANOTHER in self.waits.values()

    def record(self, job: TuningJob) -> None:
        self._tracker.record(job)

    def reports(self) -> list[SearchReport]:
        return [self._report(order) for _, order in sorted(self._ordered.items())]

    @property
    def _job(self) -> TuningJob | None:
        return self._slot.job if isinstance(self._slot.job, TuningJob) else None

    def _missing(self, order: SearchOrder, assigned: AssignedEngine, unmet: Collection[EngineId]) -> EngineWait | None:
        if assigned.key in unmet:
            return EngineWait(WaitReason.BUILDER, "waits until this node has the engine that serves")
        if assigned.assignment.revision.is_outdated:
            return EngineWait(WaitReason.RUNTIME, "waits until the model has been built by this release")
        if (order.limits.precision or assigned.is_quantized) and not assigned.calibration:
            return EngineWait(WaitReason.CALIBRATION, "waits for the model's calibration")
        if problem := self._tracker.backing_off(order.id):
            return EngineWait(WaitReason.QUEUED, str(problem), is_timed=True)
        return missing_source(assigned, self._runtime, self._cache.cached_keys())

    def _start(
        self, order: SearchOrder, assigned: AssignedEngine, fresh_inventory: Callable[[], Inventory]
    ) -> EngineWait | None:
        if not (idle := self._gpus.settled(assigned)):
            return _SETTLING
        choice = self._allocator.borrow(assigned, fresh_inventory(), idle)
        if isinstance(choice, EngineWait):
            return choice
        resumed = assigned.assignment.replace(searches=[order.replace(earlier=self._tracker.progress(order))])
        self._slot.start(TuningJob, replace(assigned, assignment=resumed), choice)
        return None

    def _report(self, order: SearchOrder) -> SearchReport:
        report = SearchReport(id=order.id, progress=self._tracker.progress(order))
        if result := self._tracker.result(order.id):
            return report.replace(result=result)
        if (job := self._job) and job.order.id == order.id:
            return report.replace(is_running=True, message=job.message, progress=job.trials or report.progress)
        return report.replace(message=self.waits.get(order.id, NO_GPU).message)
