"""Bring one engine of one revision onto this node: the order of the steps, and what follows when one fails."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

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

_MORE_ROOM = 1.5  # than a build had that ran out of it, before it is tried again beside a pod


@dataclass(frozen=True)
class JobProgress:
    state: EngineState
    message: str
    progress: int | None = None


class _NoRoomError(CancelledError):
    """No failure: the job stops short of the memory that belongs to a pod, and waits for more."""


class EngineJob(threading.Thread):
    _log_mode = "w"

    def __init__(
        self,
        order: AssignedEngine,
        gpu: UseGpus,
        may_compile: bool,
        settings: AgentSettings,
        cache: RuntimeCache,
        on_change: Callable[[], None],
        is_taken: Callable[[], bool],
    ) -> None:
        super().__init__(daemon=True)
        self.order, self.gpu_uuids = order, gpu.gpu_uuids
        self.activity = JobProgress(EngineState.FETCHING, "copying the model")
        self.problem: Problem | None = None
        self.needed_bytes: int | None = None
        """Set if it stopped since its GPU has less room than this."""
        self.done = False
        self.cancelled = threading.Event()
        self._gpu, self._may_compile, self._is_taken = gpu, may_compile, is_taken
        self._settings, self._cache, self._on_change = settings, cache, on_change
        self._watchdog = Watchdog(self.cancelled, order.assignment.timeout_seconds)
        self._copier = Copier(order, settings, cache, self._watchdog)

    def run(self) -> None:
        try:
            with (
                at_stage(Stage.CHECK, Scope.NODE),
                closing(SubprocessPool(self._sandbox(), self._cache.scratch)) as children,
            ):
                base_bytes = self._settings.build_memory_base_bytes
                self._deliver(GpuSteps(self.order, self._cache, children, self._watchdog, base_bytes))
        except _NoRoomError:
            logger.info("%s: does not fit beside the pods on its GPU", self.order)
        except CancelledError:
            logger.info("%s: cancelled", self.order)
        except JobError as error:
            self.problem = error.problem
        finally:
            self.done = True
            self._on_change()

    def _sandbox(self) -> Sandbox:
        log = self._cache.log(self.order.owner, self.order.assignment.revision.name, self.order.gpu_class)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open(self._log_mode) as file:
            print(f"{self.order}, using {', '.join(self.gpu_uuids)}", file=file)
        return Sandbox(
            self.gpu_uuids,
            self.order.assignment.timeout_seconds,
            self._settings.memory_limit_bytes,
            log,
            self.cancelled,
            lambda percent, phase: self._report(EngineState.BUILDING, phase, percent),
        )

    def _deliver(self, steps: GpuSteps) -> None:
        self._watchdog.run("hashing the plugins", partial(check_plugins, self.order.assignment.revision.runtime))
        steps.prepare(will_compile=self._may_compile and not self._cache.engines.get(self.order.engine_key))
        if not (source := self._copier.source()):
            logger.warning(
                "%s: the cached files were not the pinned ones, so the node waits for them again", self.order
            )
            return
        if not ((ready_made := self._ready_made_engine()) or self._may_compile):
            logger.warning("%s: the cached engine was damaged, so the node waits for another", self.order)
            return
        engine, origin = ready_made or self._compile(steps, source)
        try:
            verified = self._verify(steps, source, engine)
        except JobError as error:
            if origin != "Store" or error.problem.reason in DISK_REASONS:
                raise
            # Every retry would fetch the same object. An engine that passes here takes its place.
            engine, origin = self._compile(steps, source)
            verified = self._verify(steps, source, engine)
        with at_stage(Stage.VERIFY, Scope.NODE):
            publishing = partial(publish, self._cache, self.order, source.model, engine, origin, verified)
            self._watchdog.run("publishing", publishing)
        logger.info("%s: published (%s)", self.order, origin.lower())
        self._on_change()
        if origin == "Compiled":
            self._copier.to_store(engine)

    def _ready_made_engine(self) -> tuple[Artifact, str] | None:
        """With its origin. None means that it has yet to be compiled."""
        engines, key = self._cache.engines, self.order.engine_key
        if cached := self._copier.cached(engines, key):
            return cached, "Cache"
        if peers := self.order.engine.peers:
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
            is_our_limit = self._gpu.workspace_mib != self.order.revision.engine.workspace_mib
            lacks_memory = error.problem.reason in (Reason.GPU_OUT_OF_MEMORY, Reason.WORKSPACE_TOO_SMALL)
            if self._gpu.room_bytes and is_our_limit and lacks_memory:
                self._demand(int(_MORE_ROOM * self._gpu.room_bytes))
            raise

    @at_stage(Stage.VERIFY)
    def _verify(self, steps: GpuSteps, source: SourceFiles, engine: Artifact) -> VerificationResult:
        built, assignment = (
            BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes()),
            self.order.assignment,
        )
        revision = self.order.revision
        self._demand(CONTEXT_BYTES + built.needed_bytes(revision, revision.plan_keys(self.order.gpu_class)))
        self._report(EngineState.VERIFYING, "testing through Triton")
        steady = assignment.steady_speed and not assignment.verbose_log
        verified = steps.verify(source, engine, steady=steady)
        if (speed := verified.measurements.speed) and (self._gpu.is_shared or self._is_taken()):
            marked = verified.measurements.replace(speed=speed.replace(basis=SpeedBasis.BUSY_GPU))
            return verified.replace(measurements=marked)
        return verified

    def _demand(self, needed_bytes: int) -> None:
        if self._gpu.room_bytes is not None and needed_bytes > self._gpu.room_bytes:
            self.needed_bytes = needed_bytes
            raise _NoRoomError

    def _report(self, state: EngineState, message: str, progress: int | None = None) -> None:
        previous, self.activity = self.activity, JobProgress(state, message[:200], progress)
        if state != previous.state:  # progress within a state can wait for the next tick
            self._on_change()
