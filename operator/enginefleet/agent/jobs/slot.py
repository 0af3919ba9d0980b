"""Holds the one job that an agent runs at a time."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import UseGpus
from enginefleet.agent.assigned import AssignedEngine, EngineWait
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.jobs.idle_job import IdleGpuJob
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.waits import WaitReason

_Job = TypeVar("_Job", bound=EngineJob)

BUSY = EngineWait(WaitReason.QUEUED, "this node is working on another engine", is_timed=True)


class JobSlot:
    """Starts a job, and holds it until its outcome has been recorded."""

    def __init__(
        self, settings: AgentSettings, cache: RuntimeCache, allocator: GpuAllocator, wake: Callable[[], None]
    ) -> None:
        self._settings, self._cache, self._allocator, self._wake = settings, cache, allocator, wake
        self.job: EngineJob | None = None

    def start(self, kind: type[_Job], assigned: AssignedEngine, gpu: UseGpus, *, compiles: bool = False) -> _Job:
        check = self._allocator.is_wanted if issubclass(kind, IdleGpuJob) else self._allocator.is_taken
        job = kind(assigned, gpu, compiles, self._settings, self._cache, self._wake, partial(check, gpu.gpu_uuids))
        self.job = job
        job.start()
        return job
