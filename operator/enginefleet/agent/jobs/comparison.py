"""The job that measures how far a canary's answers are from the serving revision's, and the record of its results."""

import logging

from enginefleet.agent.allocation.choice import CONTEXT_BYTES
from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.jobs.copying import Copier
from enginefleet.agent.jobs.engine_job import EngineJob
from enginefleet.agent.jobs.errors import JobError
from enginefleet.agent.jobs.gpu_steps import GpuSteps, RevisionFiles
from enginefleet.agent.jobs.orders import OrderTracker
from enginefleet.api.difference import Difference
from enginefleet.api.gpunode import AgentReport
from enginefleet.engine.task import BUILT_FILE, BuildResult

logger = logging.getLogger(__name__)


class ComparisonJob(EngineJob):
    """Runs both engines on its GPU. An engine that the node lacks, or has no room for, is replaced by its graph on the
    CPU, so that a comparison never waits for a GPU or a build."""

    _log_mode = "a"
    difference: Difference | None = None

    def _run_steps(self, steps: GpuSteps) -> None:
        baseline = self.assigned.baseline
        assert baseline
        copier = Copier(baseline, self._settings, self._cache, self._watchdog)
        canary, serving = self._copier.required_source("the canary"), copier.required_source("the serving release")
        on_cpu = RevisionFiles(self.assigned, canary), RevisionFiles(baseline, serving)
        if (engine := self._engine(self._copier, self.assigned)) and self._fits(needed := _need(self.assigned, engine)):
            other = self._engine(copier, baseline)
            other = other if other and self._fits(needed + _need(baseline, other)) else None
            try:
                self.difference = steps.compare(
                    RevisionFiles(self.assigned, canary, engine), RevisionFiles(baseline, serving, other)
                )
                return
            except JobError as error:  # the GPU may be at fault, or too small for both
                logger.warning("%s: the comparison failed, and is repeated on the CPU: %s", baseline, error.problem)
        self.difference = steps.compare(*on_cpu)

    def _engine(self, copier: Copier, assigned: AssignedEngine) -> Artifact | None:
        """Returns the revision's engine, if this node has verified it and the job has a GPU."""
        published = {(manifest.revision, manifest.gpu_class) for manifest in self._cache.published.manifests()}
        if self.gpu_uuids and assigned.key in published and assigned.revision.can_be_made_by(self._settings.runtime):
            return copier.cached(self._cache.engines, assigned.engine_key)
        return None

    def _fits(self, needed_bytes: int) -> bool:
        return self._gpu.available_bytes is None or CONTEXT_BYTES + needed_bytes <= self._gpu.available_bytes


def _need(assigned: AssignedEngine, engine: Artifact) -> int:
    """Returns the GPU memory of the engine's largest plan. A comparison loads one instance of one plan at a time."""
    built = BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes())
    return max(plan.gpu_bytes(1) for plan in built.plans.values() or [built])


class ComparisonTracker(OrderTracker[Difference]):
    def __init__(self, earlier: AgentReport | None) -> None:
        super().__init__({report.id: report.difference for report in (earlier.comparisons if earlier else [])})

    def record(self, job: ComparisonJob) -> None:
        key = job.assigned.comparison_id
        if not job.problem:
            self._results[key] = job.difference
            return
        logger.warning("%s: the comparison failed: %s", job.assigned, job.problem)
        if job.problem.transient:
            self._count_failure(key, job.problem)
        else:
            self._results[key] = Difference(not_compared=str(job.problem))
