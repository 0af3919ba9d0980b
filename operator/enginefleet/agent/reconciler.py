"""The agent's reconcile loop: it compares the GpuNode's spec with the GPUs and the disk, starts jobs, and reports."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import GpuAllocations, UseGpus
from enginefleet.agent.allocation.gpu_memory import GpuMemoryTracker
from enginefleet.agent.allocation.gpu_use import gpu_use
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.assigned import (
    AssignedEngine,
    EngineId,
    EngineWait,
    assigned_engines,
    may_compile,
    missing_input,
)
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.gpus.inventory import GpuDiscovery, Inventory
from enginefleet.agent.jobs.attempts import AttemptTracker
from enginefleet.agent.jobs.benchmark import BenchmarkJob, BenchmarkScheduler
from enginefleet.agent.jobs.comparison import ComparisonJob, ComparisonTracker
from enginefleet.agent.jobs.engine_job import EngineJob, JobProgress
from enginefleet.agent.jobs.errors import DISK_REASONS, problem_of
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import (
    PROTOCOL_VERSION,
    AgentReport,
    ComparisonReport,
    EngineReport,
    EngineState,
    GpuNodeSpec,
)
from enginefleet.api.names import holder_prefix
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason

_FRESH_MEMORY_SECONDS = 5


class Agent:
    """Reconciles one runtime on one node. It runs at most one job at a time."""

    def __init__(
        self, settings: AgentSettings, cache: RuntimeCache, earlier: AgentReport | None, wake: Callable[[], None]
    ) -> None:
        self._settings, self._cache, self._wake = settings, cache, wake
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
        self._attempts, self._comparisons = AttemptTracker(earlier), ComparisonTracker(earlier)
        self._job: EngineJob | None = None
        self._can_isolate = False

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
        ordered = {assigned.comparison_id: assigned for assigned in wanted if assigned.comparison_id}
        self._comparisons.prune(ordered)
        is_called_off = isinstance(self._job, ComparisonJob) and self._job.assigned.comparison_id not in ordered
        if self._job and (is_called_off or self._job.assigned.key not in wanted_keys):
            self._job.cancelled.set()
        if spec:
            in_use = [self._job.assigned, self._job.assigned.baseline] if self._job else []
            self._cache.sweep(assignments + [each.assignment for each in in_use if each], spec.retain)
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
        # A comparison is short, so it goes ahead of the builds that no pod waits for.
        states = {each.key: self._advance(each, blocking_problem) for each in unmet if each.assignment.urgent}
        comparing = {key: self._compare(assigned, blocking_problem) for key, assigned in ordered.items()}
        states |= {each.key: self._advance(each, blocking_problem) for each in unmet if each.key not in states}
        waits = {wait.reason for wait in (*states.values(), *comparing.values()) if isinstance(wait, EngineWait)}
        if not self._job and WaitReason.RESERVING_GPU not in waits:
            self._allocator.drop_reservation()
        met = [assigned for assigned in wanted if assigned.key not in states]
        has_other_work = bool(blocking_problem or waits & {WaitReason.QUEUED, WaitReason.RESERVING_GPU})
        self._schedule_benchmark(met, manifests, inventory, should_yield=has_other_work)

        engines = [
            self._attempts.report(assigned, states[assigned.key])
            if assigned.key in states
            else self._ready(assigned, manifests[assigned.key])
            for assigned in wanted
        ]
        comparisons = [
            ComparisonReport(id=key, message=state.message) if isinstance(state, EngineWait) else state
            for key, state in comparing.items()
        ]
        return self._report(inventory, problems, engines, manifests).replace(comparisons=comparisons)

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
        self._job = None
        self._allocator.unlock(pods_are_waiting=assignment.urgent and held >= len(assignment.engines))
        if isinstance(job, BenchmarkJob):
            if not job.cancelled.is_set():
                self._benchmarks.finish(job.assigned)
        elif isinstance(job, ComparisonJob):
            self._comparisons.record(job)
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

    def _advance(self, assigned: AssignedEngine, blocking_problem: Problem | None) -> JobProgress | EngineWait | None:
        """Starts the engine's job if it can start, and returns its progress or what it waits for.

        Returns None if the last attempt failed and no retry is due.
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
        cached = {
            entry.key for artifacts in (self._cache.sources, self._cache.engines) for entry in artifacts.entries()
        }
        inventory = self._discovery.inventory(self._settings.probe_seconds)
        if wait := missing_input(assigned, self._settings.runtime, cached):
            return (None if self._job else self._allocator.blocking_wait(assigned, inventory)) or wait
        if self._job:
            return EngineWait(WaitReason.QUEUED, "this node is working on another engine")
        # Free memory must be current before a job starts, but a reservation need not wait for that probe.
        if not self._allocator.would_reserve(assigned, inventory):
            inventory = self._discovery.inventory(_FRESH_MEMORY_SECONDS)
        if inventory.probe_failure:
            return EngineWait.on(inventory.probe_failure)
        choice = self._allocator.acquire(assigned, inventory, failure.gpu_uuids if failure else ())
        if isinstance(choice, EngineWait):
            return choice
        return self._start(EngineJob, assigned, choice, may_compile(assigned, failure)).progress

    def _compare(self, assigned: AssignedEngine, blocking_problem: Problem | None) -> ComparisonReport | EngineWait:
        """Starts the comparison that is ordered for this engine if it can start, and returns its state."""
        running = ComparisonReport(id=assigned.comparison_id, is_running=True)
        if isinstance(self._job, ComparisonJob) and self._job.assigned.comparison_id == running.id:
            return running
        if report := self._comparisons.report(running.id):
            return report
        if blocking_problem:
            return EngineWait.on(blocking_problem)
        if self._job:
            return EngineWait(WaitReason.QUEUED, "this node is working on another engine")
        choice = self._allocator.acquire(assigned, self._discovery.inventory(_FRESH_MEMORY_SECONDS), ())
        if isinstance(choice, EngineWait) and choice.reason in (WaitReason.QUEUED, WaitReason.RESERVING_GPU):
            return choice
        self._start(ComparisonJob, assigned, UseGpus(()) if isinstance(choice, EngineWait) else choice, False)
        return running

    def _schedule_benchmark(
        self,
        met: Sequence[AssignedEngine],
        manifests: Mapping[EngineId, EngineManifest],
        inventory: Inventory,
        *,
        should_yield: bool,
    ) -> None:
        """Starts a benchmark on an idle GPU, or cancels the running one if other work needs the node."""
        self._benchmarks.observe(inventory.gpus, self._pod_resources.latest, now := time.monotonic())
        if should_yield and isinstance(self._job, BenchmarkJob):
            self._job.cancelled.set()
        if should_yield or self._job:
            self._benchmarks.interrupt()
            return
        ours = [assigned for assigned in met if assigned.assignment.revision.can_be_made_by(self._settings.runtime)]
        if (due := self._benchmarks.next_due(ours, manifests, now)) and self._allocator.lock_without_reserving(due[1]):
            self._start(BenchmarkJob, due[0], UseGpus(tuple(due[1])), False)

    def _start(self, kind: type[EngineJob], assigned: AssignedEngine, gpu: UseGpus, compiles: bool) -> EngineJob:
        is_taken = partial(self._allocator.is_taken, gpu.gpu_uuids, if_unknown=kind is BenchmarkJob)
        self._job = kind(assigned, gpu, compiles, self._settings, self._cache, self._wake, is_taken)
        self._job.start()
        return self._job

    def _ready(self, assigned: AssignedEngine, manifest: EngineManifest) -> EngineReport:
        shareable = self._cache.engines.get(assigned.engine_key)
        return EngineReport(
            revision=manifest.revision,
            gpu_class=manifest.gpu_class,
            state=EngineState.READY,
            since=manifest.verified_at,
            origin=manifest.origin,
            digest=shareable.digest if shareable and assigned.owner in shareable.owners else None,
            build_seconds=manifest.build_seconds,
            **dict(manifest.verified.measurements),
        )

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
            interfaces={manifest.revision: manifest.verified.interface for manifest in manifests.values()},
            sources=[entry.key for entry in self._cache.sources.entries()],
            reservation=self._allocator.reservation,
            free_gpus=dict(allocations.free) if allocations and not self._settings.dra else None,
            gpu_use=gpu_use(allocations, inventory, self._gpu_memory.is_ours, self._last.gpu_use)
            if allocations
            else {},
            pod_classes=_pod_classes(inventory, allocations) if allocations else {},
            protocol_version=PROTOCOL_VERSION,
        )


def _pod_classes(inventory: Inventory, allocations: GpuAllocations) -> dict[str, str]:
    """Returns each Triton pod's GPU class, on a node that has more than one class."""
    classes = {gpu.uuid: gpu.gpu_class for gpu in inventory.gpus}
    if len(set(classes.values())) < 2:
        return {}
    serving = (
        container for container in allocations.containers if container.is_triton and container.gpu_uuid in classes
    )
    return {container.pod_key: classes[container.gpu_uuid] for container in serving}
