"""Replace a poor figure for an engine's speed, by verifying it again on a GPU that nobody wants."""

import logging
import threading
from collections.abc import Mapping, Sequence

from enginefleet.agent.allocation.choice import GpuAllocations
from enginefleet.agent.assigned import AssignedEngine, EngineId
from enginefleet.agent.cache.published import EngineManifest
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.jobs.errors import JobError
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import SpeedBasis

logger = logging.getLogger(__name__)

IDLE_SECONDS = 15  # a rollout hands a GPU on well within this
_WATCH_SECONDS = 0.25  # the kubelet gives a pod its GPU before it even starts a container


class BenchmarkScheduler:
    """Chooses what to time, and where. Each verification is repeated at most once."""

    def __init__(self) -> None:
        self._idle_since: dict[str, float] = {}
        self._done: set[tuple[EngineId, str]] = set()

    def observe(self, gpus: Sequence[Gpu], allocations: GpuAllocations | None, now: float) -> None:
        """Without the kubelet, nothing would say that a pod is coming, so no GPU counts as idle."""
        taken = {*allocations.serving, *allocations.held} if allocations else {gpu.uuid for gpu in gpus}
        idle = (gpu.uuid for gpu in gpus if gpu.uuid not in taken and not gpu.exclusive)
        self._idle_since = {uuid: self._idle_since.get(uuid, now) for uuid in idle}

    def interrupt(self) -> None:
        self._idle_since = {}

    def finish(self, order: AssignedEngine) -> None:
        self._done.add((order.key, order.circumstances))

    def next_due(
        self, met: Sequence[AssignedEngine], manifests: Mapping[EngineId, EngineManifest], now: float
    ) -> tuple[AssignedEngine, list[str]] | None:
        self._done &= {(order.key, order.circumstances) for order in met}
        for order in met:
            idle = [gpu.uuid for gpu in order.gpus if now - self._idle_since.get(gpu.uuid, now) >= IDLE_SECONDS]
            count = order.assignment.revision.gpus_per_pod
            is_new = (order.key, order.circumstances) not in self._done
            if len(idle) >= count and is_new and _could_be_better(order, manifests[order.key]):
                return order, idle[:count]
        return None


class BenchmarkJob(EngineJob):
    """Holds no GPU against the scheduler, and gives way at once. Its failure takes no engine out of service."""

    _log_mode = "a"

    def _deliver(self, steps: GpuSteps) -> None:
        threading.Thread(target=self._give_way, daemon=True).start()
        cache, order = self._cache, self.order
        try:
            source = self._copier.source()
            if not (source and (engine := self._copier.cached(cache.engines, order.engine_key))):
                return
            measurements = steps.verify(source, engine, steady=True).measurements
        except JobError as error:
            logger.warning("%s: keeps its speed, since timing it again failed: %s", order, error.problem)
            return
        if self._is_taken():
            self.cancelled.set()
        else:
            cache.published.amend(order.key, measurements)
            logger.info("%s: timed again", order)

    def _give_way(self) -> None:
        while not (self.cancelled.wait(_WATCH_SECONDS) or self.done):
            if self._is_taken():
                self.cancelled.set()


def _could_be_better(order: AssignedEngine, manifest: EngineManifest) -> bool:
    basis = speed.basis if (speed := manifest.verified.measurements.speed) else SpeedBasis.BRIEF
    return basis == SpeedBasis.BUSY_GPU or (basis == SpeedBasis.BRIEF and order.assignment.steady_speed)
