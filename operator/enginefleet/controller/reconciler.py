"""The one reconcile, over the whole fleet, and when it runs."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ModelState
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.model import ModelPlan, hold_model, plan_model
from enginefleet.controller.decide.nodes import plan_nodes
from enginefleet.controller.metrics import Metrics, samples_of
from enginefleet.controller.mirror import Mirror
from enginefleet.controller.snapshot import Snapshot
from enginefleet.controller.warnings import WarningReader
from enginefleet.controller.writer import Writer
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import ApiError, Kube

logger = logging.getLogger(__name__)

_RELIST_SECONDS = 120
_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 2, 30
_GATHER_SECONDS = 0.05


class Reconciler:
    def __init__(self, kube: Kube, mirror: Mirror, metrics: Metrics, is_leader: Callable[[], bool]) -> None:
        self._kube, self._mirror, self._metrics, self._is_leader = kube, mirror, metrics, is_leader
        self._writer = Writer(kube, mirror, is_leader)
        self._warnings = WarningReader(kube)

    def reconcile(self) -> bool:
        """Gather, decide, act. Returns whether all is at rest, so that no deadline or retry is pending."""
        snapshot = self._mirror.snapshot()
        snapshot = replace(snapshot, warnings=self._warnings.read(snapshot), refusals=self._writer.refusals)

        models = [self._plan(model, snapshot) for model in snapshot.models]
        nodes = list(plan_nodes(models, snapshot))

        failed_writes = self._writer.write(snapshot, models, nodes)
        self._metrics.samples = samples_of(snapshot, models)
        self._metrics.errors += failed_writes
        self._metrics.reconciled_at = time.time()
        return not failed_writes and all(plan.status.state == ModelState.READY for plan in models)

    def _plan(self, model: InferenceModel, snapshot: Snapshot) -> ModelPlan:
        try:
            return plan_model(model, snapshot)
        except Exception as error:
            # One tenant's odd spec must not stop the others, and dropping the model would take its pods down.
            logger.exception("cannot act on the spec of %s/%s, so it is held", model.namespace, model.name)
            self._metrics.errors += 1
            problem = Problem.of(Reason.UNKNOWN, f"the operator cannot act on this spec: {type(error).__name__}")
            return hold_model(model, problem, snapshot)

    def run(self, stopping: threading.Event) -> None:
        relist_at = 0.0
        while not stopping.is_set():
            if self._metrics.is_leader != self._is_leader():
                self._metrics.is_leader, relist_at = self._is_leader(), 0.0
                logger.info("this replica now %s", "leads" if self._metrics.is_leader else "stands by")
            if not self._metrics.is_leader:
                stopping.wait(0.2)
                continue
            at_rest, began, cpu_before = False, time.monotonic(), time.thread_time()
            try:
                if time.monotonic() >= relist_at:
                    self._mirror.relist(self._kube)
                    relist_at = time.monotonic() + _RELIST_SECONDS
                    began, cpu_before = time.monotonic(), time.thread_time()
                self._mirror.changed.clear()
                at_rest = self.reconcile()
            except ApiError as error:
                self._metrics.errors += 1
                logger.warning("cannot list the cluster: %s", error)
                stopping.wait(_BUSY_TICK_SECONDS)
            # A large fleet's changes are gathered for longer, so that deciding takes half a core at most.
            stopping.wait(max(began + 2 * (time.thread_time() - cpu_before) - time.monotonic(), _GATHER_SECONDS))
            self._mirror.changed.wait(_IDLE_TICK_SECONDS if at_rest else _BUSY_TICK_SECONDS)
