"""Starts the calibrations that this node is ordered to run, and reports on them."""

import time
from collections.abc import Sequence

from enginefleet.agent.allocation import idle
from enginefleet.agent.allocation.choice import UseGpus
from enginefleet.agent.assigned import NO_GPU, AssignedEngine, EngineWait, missing_source
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.jobs.calibration import CalibrationJob, CalibrationTracker
from enginefleet.agent.jobs.slot import BUSY, JobSlot
from enginefleet.api.calibration import CalibrationReport
from enginefleet.api.gpunode import AgentReport, Assignment
from enginefleet.api.runtime import Runtime
from enginefleet.api.waits import WaitReason


class Calibrations:
    """A calibration that an engine waits for queues like a build. One that only `auto` needs gives way to builds."""

    def __init__(self, runtime: Runtime, cache: RuntimeCache, slot: JobSlot, earlier: AgentReport | None) -> None:
        self._runtime, self._cache, self._slot = runtime, cache, slot
        self._tracker = CalibrationTracker(earlier)
        self._ordered: list[str] = []
        self._pending: dict[str, AssignedEngine] = {}
        self._not_before = 0.0
        self.waits: dict[str, EngineWait] = {}

    def refresh(self, assignments: Sequence[Assignment], wanted: Sequence[AssignedEngine]) -> None:
        """Takes the current orders, and cancels a job whose order has gone."""
        self._ordered = sorted({each.calibrate for each in assignments if each.calibrate})
        self._tracker.prune(self._ordered)
        self._pending, self.waits = {}, {}
        for assigned in wanted:
            if (key := assigned.assignment.calibrate) and not self._tracker.result(key):
                self._pending.setdefault(key, assigned)
        if (job := self._job) and job.assigned.assignment.calibrate not in self._ordered:
            job.cancelled.set()

    def advance_awaited(self, held_up: EngineWait | None, *, urgent: bool) -> None:
        """Starts a calibration that an engine waits for, unless it is `held_up`."""
        for assigned in self._pending.values():
            if assigned.calibration_is_awaited and assigned.assignment.urgent == urgent:
                self._advance(assigned, held_up)

    def advance_others(self, held_up: EngineWait | None) -> None:
        for assigned in self._pending.values():
            if not assigned.calibration_is_awaited:
                self._advance(assigned, held_up or (BUSY if time.monotonic() < self._not_before else None))

    def record(self, job: CalibrationJob) -> None:
        self._tracker.record(job)
        if job.cancelled.is_set():  # it starts from the beginning, so it waits for the builds to pause
            self._not_before = time.monotonic() + idle.IDLE_SECONDS

    def reports(self) -> list[CalibrationReport]:
        return [self._report(key) for key in self._ordered]

    @property
    def _job(self) -> CalibrationJob | None:
        return self._slot.job if isinstance(self._slot.job, CalibrationJob) else None

    def _advance(self, assigned: AssignedEngine, held_up: EngineWait | None) -> None:
        key = assigned.assignment.calibrate
        if self._job and self._job.assigned.assignment.calibrate == key:
            return
        if problem := self._tracker.backing_off(key):
            self.waits[key] = EngineWait(WaitReason.CALIBRATION, str(problem), is_timed=True)
        elif wait := missing_source(assigned, self._runtime, self._cache.cached_keys()) or held_up:
            self.waits[key] = wait
        elif self._slot.job:
            self.waits[key] = BUSY
        else:
            self._slot.start(CalibrationJob, assigned, UseGpus(()))

    def _report(self, key: str) -> CalibrationReport:
        if calibration := self._tracker.result(key):
            return CalibrationReport(id=key, calibration=calibration)
        if (job := self._job) and job.assigned.assignment.calibrate == key:
            return CalibrationReport(id=key, is_running=True, message=job.progress.message)
        return CalibrationReport(id=key, message=self.waits.get(key, NO_GPU).message)
