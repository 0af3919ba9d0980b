"""The agent's reconcile loop: it compares the GpuNode's spec with the GPUs and the disk, starts jobs, and reports."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import UseGpus
from enginefleet.agent.allocation.gpu_memory import GpuMemoryTracker
from enginefleet.agent.allocation.gpu_use import gpu_use
from enginefleet.agent.allocation.idle import IdleGpus
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.assigned import (
    AssignedEngine,
    EngineId,
    EngineWait,
    LastFailure,
    assigned_engines,
    may_compile,
    missing_input,
    refused_recipe,
)
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.cache.runtime_cache import CALIBRATION_LOG, RuntimeCache
from enginefleet.agent.calibrations import Calibrations
from enginefleet.agent.comparisons import Comparisons
from enginefleet.agent.gpus.inventory import GpuDiscovery, Inventory
from enginefleet.agent.jobs.attempts import AttemptTracker
from enginefleet.agent.jobs.benchmark import BenchmarkJob, BenchmarkScheduler
from enginefleet.agent.jobs.calibration import CalibrationJob
from enginefleet.agent.jobs.comparison import ComparisonJob
from enginefleet.agent.jobs.engine_job import EngineJob, JobProgress
from enginefleet.agent.jobs.errors import DISK_REASONS, problem_of
from enginefleet.agent.jobs.search import TuningJob
from enginefleet.agent.jobs.slot import BUSY, JobSlot
from enginefleet.agent.reports import pod_classes, ready_engine
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.searches import Searches
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import (
    PROTOCOL_VERSION,
    AgentReport,
    EngineReport,
    GpuNodeSpec,
)
from enginefleet.api.names import holder_prefix
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason

_FRESH_MEMORY_SECONDS = 5
_EngineState = JobProgress | EngineWait | LastFailure | None


class Agent:
    """Reconciles one runtime on one node. It runs at most one job at a time."""

    def __init__(
        self, settings: AgentSettings, cache: RuntimeCache, earlier: AgentReport | None, wake: Callable[[], None]
    ) -> None:
        self._settings, self._cache = settings, cache
        self._last = earlier or AgentReport(runtime=settings.runtime)
        self._discovery = GpuDiscovery(
            settings.runtime, Inventory(driver=self._last.driver_version, gpus=self._last.gpus)
        )
        self._pod_resources = PodResourcesClient(
            settings.pod_resources_socket, holder_prefix(settings.node, settings.runtime_name)
        )
        self._pod_resources.follow(wake)
        self._gpu_memory, self._benchmarks = GpuMemoryTracker(settings.cache), BenchmarkScheduler()
        self._allocator = GpuAllocator(settings, self._pod_resources, self._gpu_memory)
        self._attempts = AttemptTracker(earlier)
        self._slot, self._idle_gpus = JobSlot(settings, cache, self._allocator, wake), IdleGpus()
        self._comparisons = Comparisons(self._slot, self._allocator, earlier)
        self._calibrations = Calibrations(settings.runtime, cache, self._slot, earlier)
        self._searches = Searches(settings.runtime, cache, self._slot, self._allocator, self._idle_gpus, earlier)
        self._can_isolate = False

    @property
    def has_timed_waits(self) -> bool:
        """Whether a comparison, a calibration or a search may become due without any event."""
        waits = (*self._comparisons.waits.values(), *self._calibrations.waits.values(), *self._searches.waits.values())
        return not self._job and any(wait.is_timed for wait in waits)

    @property
    def _job(self) -> EngineJob | None:
        return self._slot.job

    def reconcile(self, spec: GpuNodeSpec | None) -> AgentReport:
        try:
            self._last = self._reconcile(spec)
        except OSError as error:  # an unreadable file may still exist, so the last report stands
            problems = [*self._last.problems, problem_of(error, Stage.CHECK, Scope.NODE)]
            if not self._job or self._job.done:
                self._allocator.drop_reservation()
            return self._last.replace(problems=problems, reservation=self._allocator.reservation)
        return self._last

    def _reconcile(self, spec: GpuNodeSpec | None) -> AgentReport:
        if spec:  # pods wait for this, so it comes before the probes
            self._cache.published.admit(spec.admitted if spec.time_sliced else None)
        self._finish_job()
        inventory = self._discovery.inventory(self._settings.probe_seconds)
        self._pod_resources.identify_gpus(inventory.uuids_by_minor)
        ours = self._settings.runtime_name
        assignments = [each for each in (spec.revisions if spec else []) if each.revision.runtime_name == ours]
        wanted = assigned_engines(assignments, inventory, self._settings.runtime)
        wanted_keys = {assigned.key for assigned in wanted}
        self._comparisons.refresh(wanted)
        self._calibrations.refresh(assignments, wanted)
        self._searches.refresh(assignments, wanted)
        # A calibration holds for every revision with the same files, so its order may move to another.
        if self._job and self._job.assigned.key not in wanted_keys and not isinstance(self._job, CalibrationJob):
            self._job.cancelled.set()
        if spec:
            in_use = [self._job.assigned, self._job.assigned.baseline] if self._job else []
            kept = assignments + [each.assignment for each in in_use if each]
            self._cache.sweep(kept, spec.retain, self._searches.cache_owners)
        problems = [*inventory.problems, *filter(None, [self._cache.problem(), self._isolation_problem()])]

        manifests = self._intact_manifests(wanted)
        unmet = [assigned for assigned in wanted if not assigned.is_met_by(manifests.get(assigned.key))]
        in_spec = {(each.revision.name, engine.gpu_class) for each in assignments for engine in each.engines}
        for assigned, cleared in self._attempts.prune(unmet, without_gpu=in_spec - wanted_keys):
            # Verifying the same plan would only fail again.
            if cleared.problem.stage == Stage.VERIFY and cleared.problem.reason not in DISK_REASONS:
                self._cache.engines.remove(assigned.engine_key)
        self._gpu_memory.refresh(spec or GpuNodeSpec(), unmet)
        blocking_problem = next(
            (problem for problem in problems if problem.reason != Reason.GPU_LOST), inventory.probe_failure
        )
        states = self._schedule(unmet, blocking_problem)
        held_up = self._held_up(states, blocking_problem, WaitReason.QUEUED, WaitReason.RESERVING_GPU)
        self._schedule_idle_work(wanted, states.keys(), manifests, inventory, held_up)

        engines = [
            self._attempts.report(assigned, states[assigned.key])
            if assigned.key in states
            else ready_engine(assigned, manifests[assigned.key], self._cache.engines.get(assigned.engine_key))
            for assigned in wanted
        ]
        return self._report(inventory, problems, engines, manifests)

    def _schedule(self, unmet: Sequence[AssignedEngine], problem: Problem | None) -> dict[EngineId, _EngineState]:
        """Starts the most urgent job that can start, unless the node has a `problem`. Returns the engines' states."""
        states: dict[EngineId, _EngineState] = {}
        for urgent in (True, False):
            states |= {each.key: self._advance(each, problem) for each in unmet if each.assignment.urgent == urgent}
            self._calibrations.advance_awaited(self._held_up(states, problem, WaitReason.RESERVING_GPU), urgent=urgent)
            if urgent:  # a comparison is short, so it goes ahead of the builds that no pod waits for
                self._comparisons.advance(self._held_up({}, problem), self._fresh_inventory)
        is_building = self._job and self._job.gpu_uuids and not self._job.gives_way
        if not (is_building or self._held_up(states, None, WaitReason.RESERVING_GPU)):
            self._allocator.drop_reservation()
        return states

    def _held_up(
        self, states: Mapping[EngineId, _EngineState], problem: Problem | None, *reasons: WaitReason
    ) -> EngineWait | None:
        """Returns a wait for later work if the node has a problem, or earlier work waits for one of these reasons."""
        if problem:
            return EngineWait.on(problem)
        earlier = (*states.values(), *self._comparisons.waits.values(), *self._calibrations.waits.values())
        return BUSY if any(isinstance(state, EngineWait) and state.reason in reasons for state in earlier) else None

    def _isolation_problem(self) -> Problem | None:
        """Returns a problem if builds cannot be sandboxed. No build starts then, but published engines keep serving."""
        if not self._can_isolate and (failure := why_not_isolated()):
            return Problem.from_failure(failure, Stage.CHECK, Scope.NODE)
        self._can_isolate = True
        return None

    def _finish_job(self) -> None:
        """Releases the GPUs of a job that has ended, and records its outcome."""
        if not (self._job and self._job.done):
            return
        job, assignment = self._job, self._job.assigned.assignment
        held = sum(manifest.revision == assignment.revision.name for manifest in self._cache.published.manifests())
        self._slot.job = None
        self._allocator.unlock(pods_are_waiting=assignment.urgent and held >= len(assignment.engines))
        if job.gives_way and job.gpu_uuids:  # the memory that it had must not keep a build waiting
            self._discovery.expire()
        if isinstance(job, BenchmarkJob):
            if not job.cancelled.is_set():
                self._benchmarks.finish(job.assigned)
        elif isinstance(job, ComparisonJob):
            self._comparisons.record(job)
        elif isinstance(job, CalibrationJob):
            self._calibrations.record(job)
        elif isinstance(job, TuningJob):
            self._searches.record(job)
        elif job.needed_bytes:
            self._gpu_memory.record_need(job.assigned, job.needed_bytes)
        elif job.problem:
            self._attempts.record(job.assigned, job.problem, job.gpu_uuids)
            self._discovery.recheck(job.gpu_uuids)
            if job.problem.reason == Reason.ENGINE_CORRUPT:
                self._cache.engines.remove(job.assigned.engine_key)

    def _intact_manifests(self, wanted: Sequence[AssignedEngine]) -> dict[EngineId, EngineManifest]:
        """Returns the manifests of the published engines, after withdrawing any whose files have changed on disk."""
        manifests = {(m.revision, m.gpu_class): m for m in self._cache.published.manifests()}
        for assigned in wanted:
            manifest = manifests.get(assigned.key)
            if manifest and not self._cache.published.is_intact(manifest, assigned.assignment.recheck):
                self._cache.published.withdraw(manifests.pop(assigned.key))
                message = "the published engine was changed or damaged on disk"
                damage = Problem.of(Reason.ENGINE_CORRUPT, message, Stage.LOAD, Scope.NODE)
                self._attempts.record_damage(assigned, damage)
        return manifests

    def _advance(self, assigned: AssignedEngine, blocking_problem: Problem | None) -> _EngineState:
        """Starts the engine's job if it can start, and returns its progress or what it waits for.

        Returns None if the last attempt failed and no retry is due, and a failure if its recipe was refused.
        """
        if type(self._job) is EngineJob and self._job.assigned.key == assigned.key:
            return self._job.progress
        if assigned.assignment.revision.is_outdated:
            message = "an earlier release of enginefleet made this engine, so this node cannot verify it again"
            return EngineWait.on(Problem.of(Reason.ENGINE_OUTDATED, message, Stage.VERIFY, Scope.NODE))
        failure = self._attempts.last_failure(assigned)
        if failure and not failure.is_due(time.monotonic()):
            return None
        if blocking_problem:
            return EngineWait.on(blocking_problem)
        if problem := refused_recipe(assigned, cached := self._cache.cached_keys()):
            # The calibration counts as an attempt on the node that ran it, whose log `enginefleet logs` then shows.
            log = self._cache.log(assigned.owner, assigned.key[0], CALIBRATION_LOG)
            return LastFailure(problem, "", attempts=int(log.exists()))
        inventory = self._discovery.inventory(self._settings.probe_seconds)
        if wait := missing_input(assigned, self._settings.runtime, cached):
            # The operator chooses another node if no build could start here.
            return (None if self._job else self._allocator.blocking_wait(assigned, inventory)) or wait
        if self._job and self._job.gives_way:  # but not to a build that could not start anyway
            return self._allocator.blocking_wait(assigned, self._fresh_inventory(), self._job.gpu_uuids) or BUSY
        if self._job:
            return BUSY
        # Free memory must be current before a job starts, but a reservation need not wait for that probe.
        if not self._allocator.would_reserve(assigned, inventory):
            inventory = self._fresh_inventory()
        if inventory.probe_failure:
            return EngineWait.on(inventory.probe_failure)
        choice = self._allocator.acquire(assigned, inventory, failure.gpu_uuids if failure else ())
        if isinstance(choice, EngineWait):
            return choice
        return self._slot.start(EngineJob, assigned, choice, compiles=may_compile(assigned, failure)).progress

    def _fresh_inventory(self) -> Inventory:
        return self._discovery.inventory(_FRESH_MEMORY_SECONDS)

    def _schedule_idle_work(
        self,
        wanted: Sequence[AssignedEngine],
        unmet: Collection[EngineId],
        manifests: Mapping[EngineId, EngineManifest],
        inventory: Inventory,
        held_up: EngineWait | None,
    ) -> None:
        """Starts a benchmark, a calibration for `auto` or a search, or cancels it if other work needs the node."""
        self._idle_gpus.observe(inventory.gpus, self._pod_resources.latest, time.monotonic())
        if held_up and self._job and self._job.gives_way:
            self._job.cancelled.set()
        if held_up or (self._job and self._job.gpu_uuids):
            self._idle_gpus.interrupt()
        if not (held_up or self._job):
            ours = (each for each in wanted if each.assignment.revision.can_be_made_by(self._settings.runtime))
            met = [each for each in ours if each.key not in unmet]
            due = self._benchmarks.next_due(met, manifests, self._idle_gpus)
            if due and self._allocator.lock_without_reserving(due[1]):
                self._slot.start(BenchmarkJob, due[0], UseGpus(tuple(due[1])))
        self._calibrations.advance_others(held_up)
        has_rivals = BUSY in self._calibrations.waits.values()
        self._searches.advance(unmet, held_up, self._fresh_inventory, has_rivals=has_rivals)

    def _report(
        self,
        inventory: Inventory,
        problems: list[Problem],
        engines: list[EngineReport],
        manifests: Mapping[EngineId, EngineManifest],
    ) -> AgentReport:
        allocations = self._pod_resources.latest
        return AgentReport(
            runtime=self._settings.runtime,
            tensorrt_version=inventory.tensorrt,
            driver_version=inventory.driver,
            cache_path=str(self._settings.cache),
            problems=problems,
            gpus=inventory.gpus,
            engines=sorted(engines, key=lambda engine: (engine.revision, engine.gpu_class)),
            comparisons=self._comparisons.reports(),
            calibrations=self._calibrations.reports(),
            searches=self._searches.reports(),
            interfaces={manifest.revision: manifest.verified.interface for manifest in manifests.values()},
            sources=[entry.key for entry in self._cache.sources.entries()],
            reservation=self._allocator.reservation,
            free_gpus=dict(allocations.free) if allocations and not self._settings.dra else None,
            gpu_use=gpu_use(allocations, inventory, self._gpu_memory.is_ours, self._last.gpu_use)
            if allocations
            else {},
            pod_classes=pod_classes(inventory, allocations) if allocations else {},
            protocol_version=PROTOCOL_VERSION,
        )
