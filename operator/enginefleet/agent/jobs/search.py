"""The job that searches for a GPU class's fastest setting, and the record of its trials and results."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.runtime_cache import search_log
from enginefleet.agent.jobs.copying import Copier, SourceFiles
from enginefleet.agent.jobs.errors import JobError
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.agent.jobs.idle_job import IdleGpuJob
from enginefleet.agent.jobs.orders import OrderTracker
from enginefleet.agent.jobs.publishing import check_plugins
from enginefleet.agent.sandbox.runner import LOG_LIMIT_BYTES
from enginefleet.agent.watchdog import CancelledError
from enginefleet.api.gpunode import AgentReport
from enginefleet.api.revision import Revision
from enginefleet.api.tuning import SearchOrder, SearchProgress, SearchResult, TunedSetting
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import LoadResult, LoadTest, VerificationResult
from enginefleet.engine.tuning.driver import SearchJob, run_search

logger = logging.getLogger(__name__)

TURN_SECONDS = 300
_ATTEMPTS = 3


class TuningJob(IdleGpuJob):
    """Runs a search from its order's `earlier` trials. It publishes nothing.

    Candidates' plans belong to the search in the cache, so they may be evicted, and go when the search ends.
    """

    trials: SearchProgress | None = None
    message = "starting"
    result: SearchResult | None = None
    has_rivals = False
    """Whether other idle-time work is ready. The job then stops between two trials, once it has had its turn."""
    _turn_is_over = False

    @property
    def order(self) -> SearchOrder:
        assert self.assigned.search
        return self.assigned.search

    @property
    def _log_name(self) -> str:
        return search_log(self.assigned.gpu_class)

    def _run_steps(self, steps: GpuSteps) -> None:
        assigned, gpu = self.assigned, self.assigned.gpus[0]
        revision = assigned.assignment.revision
        self._watchdog.run("hashing the plugins", partial(check_plugins, revision.runtime))
        source = self._copier.required_source("the model")
        memory_mib = min(gpu.usable_mib, (self._gpu.available_bytes or gpu.usable_mib << 20) >> 20)
        limits, earlier = self.order.limits, self.order.earlier
        search = SearchJob(revision, gpu.gpu_class, gpu.sm, memory_mib, limits, assigned.calibration, earlier)
        candidates = _CandidateSteps(partial(self._step, steps), self._cached, source, self._gpu.workspace_mib)
        self.result = run_search(search, candidates, partial(self._note, time.monotonic()))
        logger.info("%s: the search has ended: %s", assigned, self.result.message)
        if self.result.winner:
            self._keep(self.result.winner)

    def _note(self, started: float, trials: SearchProgress, message: str) -> None:
        has_new_trial = len(trials.trials) > len((self.trials or self.order.earlier).trials)
        if has_new_trial and self.has_rivals and time.monotonic() - started >= TURN_SECONDS:
            self._turn_is_over = True
        self.trials, self.message = trials, message[:200]
        self._on_change()
        # Each step may fill a log, and logs count towards no quota.
        with suppress(OSError), self._log.open("w" if self._log.stat().st_size > LOG_LIMIT_BYTES else "a") as log:
            print(f"Tuning: {message}", file=log)

    @contextmanager
    def _step(self, steps: GpuSteps, revision: Revision, seconds: int) -> Iterator[GpuSteps]:
        """Yields a candidate's steps. Neither a figure nor a failure counts if a pod has had the GPU meanwhile."""
        if self._turn_is_over:
            raise CancelledError
        self._stop_if_disturbed()
        try:
            yield steps.on(self.assigned.candidate(revision, seconds))
        except JobError as error:
            self._stop_if_disturbed()
            raise Failure(Reason(error.problem.reason), error.problem.message, error.problem.evidence) from error
        self._stop_if_disturbed()

    def _cached(self, revision: Revision, seconds: int) -> Artifact | None:
        candidate = self.assigned.candidate(revision, seconds)
        return self._copier_of(candidate).cached(self._cache.engines, candidate.engine_key)

    def _keep(self, winner: TunedSetting) -> None:
        """Gives the winner's plan to the model, under the key that the tuned revision will have."""
        assignment = self.assigned.assignment
        revision = assignment.revision.with_setting(self.assigned.gpu_class, winner)
        tuned = replace(self.assigned, assignment=assignment.replace(revision=revision))
        entry = self._cache.engines.get(tuned.engine_key)
        if entry and tuned.owner not in entry.owners:
            entry.mark_used(tuned.owner)
            self._copier_of(tuned).to_store(entry.files)

    def _copier_of(self, assigned: AssignedEngine) -> Copier:
        return Copier(assigned, self._settings, self._cache, self._watchdog)


@dataclass(frozen=True)
class _CandidateSteps:
    """The search's `Steps`, in the agent's sandbox and cache."""

    step: Callable[[Revision, int], AbstractContextManager[GpuSteps]]
    cached: Callable[[Revision, int], Artifact | None]
    source: SourceFiles
    workspace_mib: int | None

    def build(self, revision: Revision, seconds: int) -> Path:
        with self.step(revision, seconds) as steps:
            return (self.cached(revision, seconds) or steps.compile(self.source.model, self.workspace_mib)).files

    def verify(self, revision: Revision, engine: Path, seconds: int) -> VerificationResult:
        engine = self._present(revision, engine, seconds)
        with self.step(revision, seconds) as steps:
            return steps.verify(self.source, engine, steady=False)

    def load(self, revision: Revision, engine: Path, load: LoadTest, seconds: int) -> LoadResult:
        engine = self._present(revision, engine, seconds)
        with self.step(revision, seconds) as steps:
            return steps.load(self.source, engine, load)

    def _present(self, revision: Revision, engine: Path, seconds: int) -> Path:
        """Builds the plan again if a full cache has evicted it."""
        return engine if engine.exists() else self.build(revision, seconds)


class SearchTracker(OrderTracker[SearchResult]):
    """Also keeps each search's trials, from which it goes on after it gave way or the agent restarted."""

    def __init__(self, earlier: AgentReport | None) -> None:
        reports = earlier.searches if earlier else []
        super().__init__({report.id: report.result for report in reports})
        self._progress = {report.id: report.progress for report in reports}

    def prune(self, ordered: Collection[str]) -> None:
        super().prune(ordered)
        self._progress = {key: progress for key, progress in self._progress.items() if key in ordered}

    def progress(self, order: SearchOrder) -> SearchProgress:
        """Returns this node's trials, or the order's if another node has got further since."""
        known = (self._progress.get(order.id, order.earlier), order.earlier)
        return max(known, key=lambda progress: (len(progress.trials), progress.seconds))

    def record(self, job: TuningJob) -> None:
        key = job.order.id
        self._progress[key] = job.trials or job.order.earlier
        if job.result:
            self._results[key] = job.result
        elif (problem := job.problem) and not job.cancelled.is_set():
            logger.warning("%s: the search failed: %s", job.assigned, problem)
            if self._count_failure(key, problem) >= _ATTEMPTS or not problem.transient:
                self._results[key] = SearchResult(failed=True, message=str(problem))
