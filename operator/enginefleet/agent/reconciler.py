"""The agent's one reconcile: compare the GpuNode's spec with the GPUs and the disk, act, and report."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import GpuAllocations, UseGpus
from enginefleet.agent.allocation.gpu_memory import GpuMemoryTracker
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.assigned import (
    AssignedEngine,
    EngineId,
    EngineWait,
    assigned_engines,
    may_compile,
    missing_input,
)
from enginefleet.agent.cache.published import EngineManifest
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.gpus.inventory import GpuDiscovery, Inventory
from enginefleet.agent.jobs.attempts import AttemptTracker
from enginefleet.agent.jobs.benchmark import BenchmarkJob, BenchmarkScheduler
from enginefleet.agent.jobs.engine_job import EngineJob, JobProgress
from enginefleet.agent.jobs.errors import DISK_REASONS, problem_of
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, EngineReport, EngineState, GpuNodeSpec
from enginefleet.api.names import holder_prefix
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason

_FRESH_MEMORY_SECONDS = 5


class Agent:
    def __init__(
        self, settings: AgentSettings, cache: RuntimeCache, earlier: AgentReport | None, wake: Callable[[], None]
    ) -> None:
        self._settings, self._cache, self._wake = settings, cache, wake
        self._last = earlier or AgentReport(runtime=settings.runtime)
        self._surveyor = GpuDiscovery(
            settings.runtime, Inventory(driver=self._last.driver_version, gpus=self._last.gpus)
        )
        self._pod_resources = PodResourcesClient(
            settings.pod_resources_socket, holder_prefix(settings.node, settings.runtime_name)
        )
        self._pod_resources.follow(wake)
        self._budgeter, self._retimer = GpuMemoryTracker(settings.cache), BenchmarkScheduler()
        self._broker = GpuAllocator(settings, self._pod_resources, self._budgeter)
        self._ledger = AttemptTracker(earlier)
        self._job: EngineJob | None = None
        self._can_isolate = False

    def reconcile(self, spec: GpuNodeSpec | None) -> AgentReport:
        try:
            self._last = self._reconcile(spec)
        except OSError as error:  # what cannot be read is not therefore gone, so the last report stands
            problems = [*self._last.problems, problem_of(error, Stage.CHECK, Scope.NODE)]
            if not self._job or self._job.done:
                self._broker.drop_reservation()
            return self._last.replace(problems=problems, reservation=self._broker.reservation)
        return self._last

    def _reconcile(self, spec: GpuNodeSpec | None) -> AgentReport:
        self._finish_job()
        inventory = self._surveyor.inventory(self._settings.probe_seconds)
        ours = self._settings.runtime_name
        assignments = [job for job in (spec.revisions if spec else []) if job.revision.runtime_name == ours]
        orders = assigned_engines(assignments, inventory, self._settings.runtime)
        if self._job and self._job.order.key not in {order.key for order in orders}:
            self._job.cancelled.set()
        if spec:
            self._cache.sweep(assignments + ([self._job.order.assignment] if self._job else []), spec.retain)
        problems = [*inventory.problems, *filter(None, [self._cache.problem(), self._isolation_problem()])]

        manifests = self._whole_manifests(orders)
        unmet = [order for order in orders if not order.is_met_by(manifests.get(order.key))]
        assigned = {(job.revision.name, engine.gpu_class) for job in assignments for engine in job.engines}
        for order, lifted in self._ledger.keep_only(unmet, without_gpu=assigned - {order.key for order in orders}):
            # A retry would only fail on the same plan again.
            if lifted.problem.stage == Stage.VERIFY and lifted.problem.reason not in DISK_REASONS:
                self._cache.engines.remove(order.engine_key)
        self._budgeter.refresh(spec.revisions if spec else [], unmet)
        blocker = next((problem for problem in problems if problem.reason != Reason.GPU_LOST), inventory.doubt)
        doing = {order.key: self._advance(order, blocker) for order in unmet}
        waits = {wait.reason for wait in doing.values() if isinstance(wait, EngineWait)}
        if not self._job and WaitReason.RESERVING_GPU not in waits:
            self._broker.drop_reservation()
        is_wanted = bool(blocker or waits & {WaitReason.QUEUED, WaitReason.RESERVING_GPU})
        self._retime([order for order in orders if order.key not in doing], manifests, inventory, give_way=is_wanted)

        engines = [
            self._ledger.report(order, doing[order.key])
            if order.key in doing
            else self._ready(order, manifests[order.key])
            for order in orders
        ]
        return self._report(inventory, problems, engines, manifests)

    def _isolation_problem(self) -> Problem | None:
        """No build runs in the open. What is published keeps serving."""
        if not self._can_isolate and (failure := why_not_isolated()):
            return Problem.from_failure(failure, Stage.CHECK, Scope.NODE)
        self._can_isolate = True
        return None

    def _finish_job(self) -> None:
        if not (self._job and self._job.done):
            return
        job, assignment = self._job, self._job.order.assignment
        held = sum(manifest.revision == assignment.revision.name for manifest in self._cache.published.manifests())
        self._job = None
        self._broker.unlock(pods_are_waiting=assignment.urgent and held >= len(assignment.engines))
        if isinstance(job, BenchmarkJob):
            if not job.cancelled.is_set():
                self._retimer.finish(job.order)
        elif job.needed_bytes:
            self._budgeter.note_need(job.order, job.needed_bytes)
        elif job.problem:
            self._ledger.record(job.order, job.problem, job.gpu_uuids)
            self._surveyor.distrust(job.gpu_uuids)
            if job.problem.reason == Reason.ENGINE_CORRUPT:
                self._cache.engines.remove(job.order.engine_key)

    def _whole_manifests(self, orders: Sequence[AssignedEngine]) -> dict[EngineId, EngineManifest]:
        manifests = {(m.revision, m.gpu_class): m for m in self._cache.published.manifests()}
        for order in orders:
            manifest = manifests.get(order.key)
            if manifest and not self._cache.published.is_whole(manifest, order.assignment.recheck):
                self._cache.published.withdraw(manifests.pop(order.key))
                message = "the published engine was changed or damaged on disk"
                self._ledger.record_damage(order, Problem.of(Reason.ENGINE_CORRUPT, message, Stage.LOAD, Scope.NODE))
        return manifests

    def _advance(self, order: AssignedEngine, blocker: Problem | None) -> JobProgress | EngineWait | None:
        """Start this order's job if it can start. None means that it has failed and is not due."""
        if self._job and self._job.order.key == order.key and not isinstance(self._job, BenchmarkJob):
            return self._job.activity
        if order.assignment.revision.is_outdated:
            message = "an earlier release of enginefleet made this engine, so this node cannot verify it again"
            return EngineWait.on(Problem.of(Reason.ENGINE_OUTDATED, message, Stage.VERIFY, Scope.NODE))
        failure = self._ledger.last_failure(order)
        if failure and not failure.is_due(time.monotonic()):
            return None
        if blocker:
            return EngineWait.on(blocker)
        cached = {
            entry.key for artifacts in (self._cache.sources, self._cache.engines) for entry in artifacts.entries()
        }
        inventory = self._surveyor.inventory(self._settings.probe_seconds)
        if wait := missing_input(order, self._settings.runtime, cached):
            return (None if self._job else self._broker.obstacle(order, inventory)) or wait
        if self._job:
            return EngineWait(WaitReason.QUEUED, "this node is working on another engine")
        if not self._broker.would_reserve(order, inventory):  # else the probe runs while the holder is scheduled
            inventory = self._surveyor.inventory(_FRESH_MEMORY_SECONDS)
        if inventory.doubt:
            return EngineWait.on(inventory.doubt)
        choice = self._broker.acquire(order, inventory, failure.gpu_uuids if failure else ())
        if isinstance(choice, EngineWait):
            return choice
        return self._start(EngineJob, order, choice, may_compile(order, failure)).activity

    def _retime(
        self,
        met: Sequence[AssignedEngine],
        manifests: Mapping[EngineId, EngineManifest],
        inventory: Inventory,
        *,
        give_way: bool,
    ) -> None:
        self._retimer.observe(inventory.gpus, self._pod_resources.latest, now := time.monotonic())
        if give_way and isinstance(self._job, BenchmarkJob):
            self._job.cancelled.set()
        if give_way or self._job:
            self._retimer.interrupt()
            return
        ours = [order for order in met if order.assignment.revision.can_be_made_by(self._settings.runtime)]
        if (due := self._retimer.next_due(ours, manifests, now)) and self._broker.borrow(due[1]):
            self._start(BenchmarkJob, due[0], UseGpus(tuple(due[1])), False)

    def _start(self, kind: type[EngineJob], order: AssignedEngine, gpu: UseGpus, compiles: bool) -> EngineJob:
        is_taken = partial(self._broker.is_taken, gpu.gpu_uuids)
        self._job = kind(order, gpu, compiles, self._settings, self._cache, self._wake, is_taken)
        self._job.start()
        return self._job

    def _ready(self, order: AssignedEngine, manifest: EngineManifest) -> EngineReport:
        shareable = self._cache.engines.get(order.engine_key)
        return EngineReport(
            revision=manifest.revision,
            gpu_class=manifest.gpu_class,
            state=EngineState.READY,
            since=manifest.verified_at,
            origin=manifest.origin,
            digest=shareable.digest if shareable and order.owner in shareable.owners else None,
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
            reservation=self._broker.reservation,
            free_gpus=dict(allocations.free) if allocations else None,
            pod_classes=_pod_classes(inventory, allocations) if allocations else {},
            protocol_version=PROTOCOL_VERSION,
        )


def _pod_classes(inventory: Inventory, allocations: GpuAllocations) -> dict[str, str]:
    classes = {gpu.uuid: gpu.gpu_class for gpu in inventory.gpus}
    if len(set(classes.values())) < 2:
        return {}
    servers = (tenant for tenant in allocations.tenants if tenant.is_triton and tenant.gpu_uuid in classes)
    return {f"{tenant.namespace}/{tenant.pod}": classes[tenant.gpu_uuid] for tenant in servers}
