"""Measures an engine's speed again on an idle GPU, when the first measurement was brief or shared its GPU."""

import logging
from collections.abc import Mapping, Sequence

from enginefleet.agent.allocation.idle import IdleGpus
from enginefleet.agent.assigned import AssignedEngine, EngineId
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.jobs.errors import JobError
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.agent.jobs.idle_job import IdleGpuJob
from enginefleet.api.interface import SpeedBasis

logger = logging.getLogger(__name__)


class BenchmarkScheduler:
    """Chooses which engine to benchmark, and on which GPUs. Each verification is repeated at most once."""

    def __init__(self) -> None:
        self._done: set[tuple[EngineId, str]] = set()

    def finish(self, assigned: AssignedEngine) -> None:
        self._done.add((assigned.key, assigned.retry_key))

    def next_due(
        self, met: Sequence[AssignedEngine], manifests: Mapping[EngineId, EngineManifest], gpus: IdleGpus
    ) -> tuple[AssignedEngine, list[str]] | None:
        """Returns an engine that needs a benchmark, with GPUs that have been idle long enough for it."""
        self._done &= {(assigned.key, assigned.retry_key) for assigned in met}
        for assigned in met:
            idle, count = gpus.settled(assigned), assigned.assignment.revision.gpus_per_pod
            is_new = (assigned.key, assigned.retry_key) not in self._done
            if len(idle) >= count and is_new and _needs_benchmark(assigned, manifests[assigned.key]):
                return assigned, idle[:count]
        return None


class BenchmarkJob(IdleGpuJob):
    """Verifies a published engine again, and keeps only the new measurements. If it fails, the engine keeps serving."""

    def _run_steps(self, steps: GpuSteps) -> None:
        cache, assigned = self._cache, self.assigned
        try:
            source = self._copier.source()
            if not (source and (engine := self._copier.cached(cache.engines, assigned.engine_key))):
                return
            measurements = steps.verify(source, engine.files, steady=True).measurements
        except JobError as error:
            logger.warning("%s: the benchmark failed, so the earlier speed stays: %s", assigned, error.problem)
            return
        self._stop_if_disturbed()
        cache.published.update_measurements(assigned.key, measurements)
        logger.info("%s: benchmarked again", assigned)


def _needs_benchmark(assigned: AssignedEngine, manifest: EngineManifest) -> bool:
    basis = speed.basis if (speed := manifest.verified.measurements.speed) else SpeedBasis.BRIEF
    return basis == SpeedBasis.BUSY_GPU or (basis == SpeedBasis.BRIEF and assigned.assignment.steady_speed)
