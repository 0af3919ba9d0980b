"""The agent's one reconcile: compare the GpuNode's spec with the GPUs and the disk, act, and report."""

import time
from collections.abc import Callable, Mapping, Sequence

from enginefleet.agent.cache import Cache
from enginefleet.agent.gpu_broker import GpuBroker
from enginefleet.agent.inventory import Inventory, Surveyor
from enginefleet.agent.job import Activity, Job
from enginefleet.agent.ledger import Ledger
from enginefleet.agent.orders import Key, Order, Wait, may_compile, missing_input, orders_of
from enginefleet.agent.published import Manifest
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import AgentReport, EngineReport, EngineState, GpuNodeSpec
from enginefleet.api.problem import Problem, Stage
from enginefleet.diagnosis import Reason

_FRESH_MEMORY_SECONDS = 5


class Agent:
    def __init__(
        self, settings: AgentSettings, cache: Cache, earlier: AgentReport | None, wake: Callable[[], None]
    ) -> None:
        self._settings, self._cache, self._wake = settings, cache, wake
        self._surveyor = Surveyor(settings.runtime)
        self._broker = GpuBroker(settings)
        self._ledger = Ledger(earlier)
        self._job: Job | None = None

    def reconcile(self, spec: GpuNodeSpec | None) -> AgentReport:
        self._finish_job()
        inventory = self._surveyor.inventory(self._settings.probe_seconds)
        ours = self._settings.runtime_name
        assignments = [job for job in (spec.revisions if spec else []) if job.revision.runtime_name == ours]
        orders = orders_of(assignments, inventory, self._settings.runtime)
        if self._job and self._job.order.key not in {order.key for order in orders}:
            self._job.cancelled.set()
        if spec:
            self._cache.sweep(assignments + ([self._job.order.assignment] if self._job else []), spec.retain)
        problems = [*inventory.problems, *filter(None, [self._cache.problem()])]

        manifests = self._whole_manifests(orders)
        unmet = [order for order in orders if not order.is_met_by(manifests.get(order.key))]
        for order, setback in self._ledger.keep_only(unmet):
            if setback.problem.stage == Stage.VERIFY:  # a retry would only fail on the same plan again
                self._cache.engines.remove(order.engine_key)
        blocker = next((problem for problem in problems if problem.reason != Reason.GPU_LOST), None)
        doing = {order.key: self._advance(order, blocker) for order in unmet}
        if not self._job and not any(isinstance(d, Wait) and d.reason == "ReservingGpu" for d in doing.values()):
            self._broker.drop_reservation()

        engines = [
            self._ledger.report(order, doing[order.key]) if order.key in doing else self._ready(manifests[order.key])
            for order in orders
        ]
        return self._report(inventory, problems, engines, manifests)

    def _finish_job(self) -> None:
        if not (self._job and self._job.done):
            return
        job, self._job = self._job, None
        assignment = job.order.assignment
        held = sum(manifest.revision == assignment.revision.name for manifest in self._cache.published.manifests())
        self._broker.unlock(pods_are_waiting=assignment.urgent and held >= len(assignment.engines))
        if job.problem:
            self._ledger.record(job.order, job.problem, job.gpu_uuids)
            self._surveyor.distrust(job.gpu_uuids)
            if job.problem.reason == Reason.ENGINE_CORRUPT:
                self._cache.engines.remove(job.order.engine_key)

    def _whole_manifests(self, orders: Sequence[Order]) -> dict[Key, Manifest]:
        manifests = {(m.revision, m.gpu_class): m for m in self._cache.published.manifests()}
        for order in orders:
            manifest = manifests.get(order.key)
            if manifest and not self._cache.published.is_whole(manifest, order.assignment.recheck):
                self._cache.published.withdraw(manifests.pop(order.key))
                message = "the published engine was changed or damaged on disk"
                self._ledger.record_damage(order, Problem.of(Reason.ENGINE_CORRUPT, message, Stage.LOAD))
                self._cache.engines.remove(order.engine_key)
        return manifests

    def _advance(self, order: Order, blocker: Problem | None) -> Activity | Wait | None:
        """Start this order's job if it can start. None means that it has failed and is not due."""
        if self._job and self._job.order.key == order.key:
            return self._job.activity
        setback = self._ledger.setback(order)
        if setback and not setback.is_due(time.monotonic()):
            return None
        if blocker:
            return Wait(Reason(blocker.reason), blocker.message)
        cached = {entry.key for shelf in (self._cache.sources, self._cache.engines) for entry in shelf.entries()}
        if wait := missing_input(order, self._settings.runtime, cached):
            inventory = self._surveyor.inventory(self._settings.probe_seconds)
            return (None if self._job else self._broker.obstacle(order, inventory)) or wait
        if self._job:
            return Wait("Queued", "this node is working on another engine")
        inventory = self._surveyor.inventory(_FRESH_MEMORY_SECONDS)
        choice = self._broker.acquire(order, inventory, setback.gpu_uuids if setback else ())
        if isinstance(choice, Wait):
            return choice
        self._job = Job(order, choice, may_compile(order, setback), self._settings, self._cache, self._wake)
        self._job.start()
        return self._job.activity

    def _ready(self, manifest: Manifest) -> EngineReport:
        shareable = self._cache.engines.get(manifest.engine_key)
        return EngineReport(
            revision=manifest.revision,
            gpu_class=manifest.gpu_class,
            state=EngineState.READY,
            since=manifest.verified_at,
            origin=manifest.origin,
            digest=shareable.digest if shareable and manifest.owner in shareable.owners else None,
            build_seconds=manifest.build_seconds,
            **dict(manifest.verified.measurements),
        )

    def _report(
        self,
        inventory: Inventory,
        problems: list[Problem],
        engines: list[EngineReport],
        manifests: Mapping[Key, Manifest],
    ) -> AgentReport:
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
        )
