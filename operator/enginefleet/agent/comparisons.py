"""Starts the comparisons that this node is ordered to run, and reports on them."""

from collections.abc import Callable, Sequence

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import UseGpus
from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.agent.jobs.comparison import ComparisonJob, ComparisonTracker
from enginefleet.agent.jobs.slot import BUSY, JobSlot
from enginefleet.api.gpunode import AgentReport, ComparisonReport
from enginefleet.api.waits import WaitReason


class Comparisons:
    """A comparison waits its turn, but never for a GPU: without one, it runs on the CPU."""

    def __init__(self, slot: JobSlot, allocator: GpuAllocator, earlier: AgentReport | None) -> None:
        self._slot, self._allocator, self._tracker = slot, allocator, ComparisonTracker(earlier)
        self._ordered: dict[str, AssignedEngine] = {}
        self.waits: dict[str, EngineWait] = {}

    def refresh(self, wanted: Sequence[AssignedEngine]) -> None:
        """Takes the current orders, and cancels a job whose order has gone."""
        self._ordered = {assigned.comparison_id: assigned for assigned in wanted if assigned.comparison_id}
        self._tracker.prune(self._ordered)
        self.waits = {}
        if (job := self._job) and job.assigned.comparison_id not in self._ordered:
            job.cancelled.set()

    def advance(self, held_up: EngineWait | None, fresh_inventory: Callable[[], Inventory]) -> None:
        for key, assigned in self._ordered.items():
            if self._is_running(key) or self._tracker.result(key):
                continue
            if problem := self._tracker.backing_off(key):
                self.waits[key] = EngineWait(WaitReason.SOURCE, str(problem), is_timed=True)
            elif wait := held_up or (BUSY if self._slot.job else self._start(assigned, fresh_inventory())):
                self.waits[key] = wait

    def record(self, job: ComparisonJob) -> None:
        self._tracker.record(job)

    def reports(self) -> list[ComparisonReport]:
        return [
            ComparisonReport(
                id=key,
                is_running=self._is_running(key),
                message=self.waits[key].message if key in self.waits else None,
                difference=self._tracker.result(key),
            )
            for key in self._ordered
        ]

    @property
    def _job(self) -> ComparisonJob | None:
        return self._slot.job if isinstance(self._slot.job, ComparisonJob) else None

    def _is_running(self, key: str) -> bool:
        return bool(self._job and self._job.assigned.comparison_id == key)

    def _start(self, assigned: AssignedEngine, inventory: Inventory) -> EngineWait | None:
        choice = self._allocator.acquire(assigned, inventory, ())
        if isinstance(choice, EngineWait) and choice.reason in (WaitReason.QUEUED, WaitReason.RESERVING_GPU):
            return choice
        self._slot.start(ComparisonJob, assigned, UseGpus(()) if isinstance(choice, EngineWait) else choice)
        return None
