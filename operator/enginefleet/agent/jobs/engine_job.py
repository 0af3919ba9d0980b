"""The job that brings one engine onto this node: the order of its steps, and the fallbacks when one fails."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginefleet.agent.allocation.choice import CONTEXT_BYTES, UseGpus
from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.jobs.copying import Copier, SourceFiles
from enginefleet.agent.jobs.errors import COPY_REASONS, DISK_REASONS, JobError, at_stage
from enginefleet.agent.jobs.gpu_steps import GpuSteps
from enginefleet.agent.jobs.publishing import check_plugins, publish
from enginefleet.agent.jobs.subprocesses import SubprocessPool
from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.agent.settings import AgentSettings
from enginefleet.agent.watchdog import CancelledError, Watchdog
from enginefleet.api.gpunode import EngineState
from enginefleet.api.interface import SpeedBasis
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.diagnosis import Reason
from enginefleet.engine.task import BUILT_FILE, BuildResult, VerificationResult

logger = logging.getLogger(__name__)

_RETRY_MEMORY_FACTOR = 1.5  # a build that ran out of memory beside a pod waits for this many times as much


@dataclass(frozen=True)
class JobProgress:
    """What a running job is doing, as the GpuNode's status shows it."""

    state: EngineState
    message: str
    percent: int | None = None


class _NotEnoughGpuMemoryError(CancelledError):
    """The job stopped before taking GPU memory that a serving pod needs. It waits for more, and has not failed."""


class EngineJob(threading.Thread):
    """A thread that fetches the source, copies or compiles the engine, verifies it, and publishes it."""

    _log_mode = "w"

    def __init__(
        self,
        assigned: AssignedEngine,
        gpu: UseGpus,
        may_compile: bool,
        settings: AgentSettings,
        cache: RuntimeCache,
        on_change: Callable[[], None],
        is_taken: Callable[[], bool],
    ) -> None:
        super().__init__(daemon=True)
        self.assigned, self.gpu_uuids = assigned, gpu.gpu_uuids
        self.progress = JobProgress(EngineState.FETCHING, "copying the model")
        self.problem: Problem | None = None
        self.needed_bytes: int | None = None
        """The GPU memory that the job needs, if it stopped because less was available."""
        self.done = False
        self.cancelled = threading.Event()
        self._gpu, self._may_compile, self._is_taken = gpu, may_compile, is_taken
        self._settings, self._cache, self._on_change = settings, cache, on_change
        self._watchdog = Watchdog(self.cancelled, assigned.assignment.timeout_seconds)
        self._copier = Copier(assigned, settings, cache, self._watchdog)

    @property
    def gives_way(self) -> bool:
        """Whether the job is cancelled when other work needs the node."""
        return False

    @property
    def _log_name(self) -> str:
        return self.assigned.gpu_class

    @property
    def _log(self) -> Path:
        return self._cache.log(self.assigned.owner, self.assigned.assignment.revision.name, self._log_name)

    def run(self) -> None:
        try:
            with (
                at_stage(Stage.CHECK, Scope.NODE),
                closing(SubprocessPool(self._sandbox(), self._cache.scratch)) as subprocesses,
            ):
                base_bytes = self._settings.build_memory_base_bytes
                self._run_steps(GpuSteps(self.assigned, self._cache, subprocesses, self._watchdog, base_bytes))
        except _NotEnoughGpuMemoryError:
            logger.info("%s: does not fit beside the pods on its GPU", self.assigned)
        except CancelledError:
            logger.info("%s: cancelled", self.assigned)
        except JobError as error:
            self.problem = error.problem
        finally:
            self.done = True
            self._on_change()

    def _sandbox(self) -> Sandbox:
        log = self._log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open(self._log_mode) as file:
            print(f"{self.assigned}, using {', '.join(self.gpu_uuids) or 'no GPU'}", file=file)
        return Sandbox(
            self.gpu_uuids,
            self.assigned.assignment.timeout_seconds,
            self._settings.memory_limit_bytes,
            log,
            self.cancelled,
            lambda percent, phase: self._report(EngineState.BUILDING, phase, percent),
        )

    def _run_steps(self, steps: GpuSteps) -> None:
        self._watchdog.run("hashing the plugins", partial(check_plugins, self.assigned.assignment.revision.runtime))
        steps.prepare(will_compile=self._may_compile and not self._cache.engines.get(self.assigned.engine_key))
        if not (source := self._copier.source()):
            logger.warning(
                "%s: the cached files were not the pinned ones, so the node waits for them again", self.assigned
            )
            return
        if not ((existing := self._existing_engine()) or self._may_compile):
            logger.warning("%s: the cached engine was damaged, so the node waits for another", self.assigned)
            return
        engine, origin = existing or self._compile(steps, source)
        try:
            verified = self._verify(steps, source, engine)
        except JobError as error:
            if origin != "Store" or error.problem.reason in DISK_REASONS:
                raise
            # Every retry would fetch the same object. An engine that passes here takes its place.
            engine, origin = self._compile(steps, source)
            verified = self._verify(steps, source, engine)
        with at_stage(Stage.VERIFY, Scope.NODE):
            publishing = partial(publish, self._cache, self.assigned, source.model, engine, origin, verified)
            self._watchdog.run("publishing", publishing)
        logger.info("%s: published (%s)", self.assigned, origin.lower())
        self._on_change()
        if origin == "Compiled":
            self._copier.to_store(engine.files)

    def _existing_engine(self) -> tuple[Artifact, str] | None:
        """Returns the engine and its origin from the cache, a peer or the engine store, or None if none has it."""
        engines, key = self._cache.engines, self.assigned.engine_key
        if cached := self._copier.cached(engines, key):
            return cached, "Cache"
        if peers := self.assigned.engine.peers:
            self._report(EngineState.FETCHING, "copying the engine from a peer")
            try:
                return self._copier.from_offers(engines, key, peers), "Peer"
            except JobError as error:
                if not (self._may_compile and error.problem.reason in COPY_REASONS):
                    raise
        return (stored, "Store") if self._may_compile and (stored := self._copier.from_store()) else None

    def _compile(self, steps: GpuSteps, source: SourceFiles) -> tuple[Artifact, str]:
        self._report(EngineState.BUILDING, "starting", 0)
        try:
            return steps.compile(source.model, self._gpu.workspace_mib), "Compiled"
        except JobError as error:
            is_our_limit = self._gpu.workspace_mib != self.assigned.revision.engine.workspace_mib
            lacks_memory = error.problem.reason in (Reason.GPU_OUT_OF_MEMORY, Reason.WORKSPACE_TOO_SMALL)
            if self._gpu.available_bytes and is_our_limit and lacks_memory:
                self._require_gpu_memory(int(_RETRY_MEMORY_FACTOR * self._gpu.available_bytes))
            raise

    @at_stage(Stage.VERIFY)
    def _verify(self, steps: GpuSteps, source: SourceFiles, engine: Artifact) -> VerificationResult:
        built, assignment = (
            BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes()),
            self.assigned.assignment,
        )
        revision = self.assigned.revision
        self._require_gpu_memory(
            CONTEXT_BYTES + built.needed_bytes(revision, revision.plan_keys(self.assigned.gpu_class))
        )
        self._report(EngineState.VERIFYING, "testing through Triton")
        steady = assignment.steady_speed and not assignment.verbose_log
        verified = steps.verify(source, engine.files, steady=steady)
        if (speed := verified.measurements.speed) and (self._gpu.is_shared or self._is_taken()):
            marked = verified.measurements.replace(speed=speed.replace(basis=SpeedBasis.BUSY_GPU))
            return verified.replace(measurements=marked)
        return verified

    def _require_gpu_memory(self, needed_bytes: int) -> None:
        """Stops the job if it shares its GPU and needs more memory than the pods leave."""
        if self._gpu.available_bytes is not None and needed_bytes > self._gpu.available_bytes:
            self.needed_bytes = needed_bytes
            raise _NotEnoughGpuMemoryError

    def _report(self, state: EngineState, message: str, percent: int | None = None) -> None:
        previous, self.progress = self.progress, JobProgress(state, message[:200], percent)
        if state != previous.state:  # progress within a state can wait for the next tick
            self._on_change()
