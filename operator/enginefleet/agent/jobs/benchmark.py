"""Measures an engine's speed again on an idle GPU, when the first measurement was brief or shared its GPU."""

import logging
import threading
from collections.abc import Mapping, Sequence

from enginefleet.agent.allocation.choice import GpuAllocations
from enginefleet.agent.assigned import AssignedEngine, EngineId
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.jobs.errors import JobError
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import SpeedBasis

logger = logging.getLogger(__name__)

IDLE_SECONDS = 15  # a rollout passes a GPU to the next pod well within this
_POLL_SECONDS = 0.25  # the kubelet gives a pod its GPU before it even starts a container


class BenchmarkScheduler:
    """Chooses which engine to benchmark, and on which GPUs. Each verification is repeated at most once."""

    def __init__(self) -> None:
        self._idle_since: dict[str, float] = {}
        self._done: set[tuple[EngineId, str]] = set()

    def observe(self, gpus: Sequence[Gpu], allocations: GpuAllocations | None, now: float) -> None:
        """Records the idle GPUs. Without the kubelet there are none, since a new pod would go unnoticed."""
        taken = {gpu.uuid for gpu in gpus}
        if allocations and not allocations.is_partial:
            taken = {*allocations.serving, *allocations.held}
        idle = (gpu.uuid for gpu in gpus if gpu.uuid not in taken and not gpu.exclusive)
        self._idle_since = {uuid: self._idle_since.get(uuid, now) for uuid in idle}

    def interrupt(self) -> None:
        """Restarts every GPU's idle time."""
        self._idle_since = {}

    def finish(self, assigned: AssignedEngine) -> None:
        self._done.add((assigned.key, assigned.retry_key))

    def next_due(
        self, met: Sequence[AssignedEngine], manifests: Mapping[EngineId, EngineManifest], now: float
    ) -> tuple[AssignedEngine, list[str]] | None:
        """Returns an engine that needs a benchmark, with GPUs that have been idle long enough for it."""
        self._done &= {(assigned.key, assigned.retry_key) for assigned in met}
        for assigned in met:
            idle = [gpu.uuid for gpu in assigned.gpus if now - self._idle_since.get(gpu.uuid, now) >= IDLE_SECONDS]
            count = assigned.assignment.revision.gpus_per_pod
            is_new = (assigned.key, assigned.retry_key) not in self._done
            if len(idle) >= count and is_new and _needs_benchmark(assigned, manifests[assigned.key]):
                return assigned, idle[:count]
        return None


class BenchmarkJob(EngineJob):
    """Verifies a published engine again, and keeps only the new measurements.

    It reserves no GPU, and stops as soon as a pod gets one of its GPUs. If it fails, the engine keeps serving.
    """

    _log_mode = "a"

    def _run_steps(self, steps: GpuSteps) -> None:
        threading.Thread(target=self._cancel_when_gpu_is_taken, daemon=True).start()
        cache, assigned = self._cache, self.assigned
        try:
            source = self._copier.source()
            if not (source and (engine := self._copier.cached(cache.engines, assigned.engine_key))):
                return
            measurements = steps.verify(source, engine, steady=True).measurements
        except JobError as error:
            logger.warning("%s: the benchmark failed, so the earlier speed stays: %s", assigned, error.problem)
            return
        if self._is_taken():
            self.cancelled.set()
        else:
            cache.published.update_measurements(assigned.key, measurements)
            logger.info("%s: benchmarked again", assigned)

    def _cancel_when_gpu_is_taken(self) -> None:
        while not (self.cancelled.wait(_POLL_SECONDS) or self.done):
            if self._is_taken():
                self.cancelled.set()


def _needs_benchmark(assigned: AssignedEngine, manifest: EngineManifest) -> bool:
    basis = speed.basis if (speed := manifest.verified.measurements.speed) else SpeedBasis.BRIEF
    return basis == SpeedBasis.BUSY_GPU or (basis == SpeedBasis.BRIEF and assigned.assignment.steady_speed)
