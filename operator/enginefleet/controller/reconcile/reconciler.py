"""Reconciles one model or one node: takes a snapshot, plans without the cache's lock, and writes the difference."""

import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

from enginefleet.api.model import InferenceModel
from enginefleet.api.problem import Problem, Scope
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.cache.plan_record import PlanRecord
from enginefleet.controller.decide import writes
from enginefleet.controller.decide.model import ModelPlan, hold_model, plan_model
from enginefleet.controller.decide.nodes import plan_node
from enginefleet.controller.lookups import Lookup
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.resolver import LookupResolver
from enginefleet.controller.reconcile.writer import WriteHistory, Writer
from enginefleet.controller.snapshot import Key, ModelKey, ModelSnapshot, NodeKey
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import Kube

logger = logging.getLogger(__name__)

_MAX_LOOKUP_ROUNDS = 6
# Housekeeping may wait far longer than any model's work, so it runs once the queue is otherwise empty.
_HOUSEKEEPING_SLACK_SECONDS, _HOUSEKEEPING_SLACK_SECONDS_PER_NODE, _MAX_HOUSEKEEPING_SLACK_SECONDS = 50, 0.2, 300


@dataclass
class _ModelMemory:
    """What one reconcile of a model leaves for the next."""

    lookups: LookupResolver
    writes: WriteHistory = field(default_factory=WriteHistory)
    prefetch: Collection[Lookup[Any]] = ()


class Reconciler:
    """Brings one key at a time to its desired state. It may be called on many threads, for different keys."""

    def __init__(
        self,
        kube: Kube,
        cache: ClusterCache,
        metrics: Metrics,
        may_write: Callable[[], bool],
        enqueue: Callable[[Key, float], None],
        clock: Callable[[], float] = time.time,
        watch_routers: Callable[[ModelKey, Collection[str]], None] = lambda _key, _addresses: None,
    ) -> None:
        self._kube, self._cache, self._metrics, self._enqueue = kube, cache, metrics, enqueue
        self._index, self._writer, self._clock = cache.index, Writer(kube, cache, may_write, clock), clock
        self._watch_routers = watch_routers
        self._memories: dict[ModelKey, _ModelMemory] = {}
        # Under the GIL, concurrent plans would be no faster. They would only be staler, and starve the watches.
        self._planning = threading.Lock()
        self._node_locks = WeakValueDictionary[str, threading.Lock]()

    def reconcile(self, key: Key) -> float | None:
        """Returns in how many seconds the key must be reconciled again, if at all."""
        if isinstance(key, ModelKey):
            return self._reconcile_model(key)
        with self._cache.lock:
            node_lock = self._node_locks.setdefault(key.name, threading.Lock())
        with node_lock:  # a node's housekeeping has a key of its own, and must not undo a newer write
            self._reconcile_node(key)
        return None

    def _reconcile_model(self, key: ModelKey) -> float | None:
        memory = self._memories.setdefault(key, _ModelMemory(LookupResolver(self._kube, self._clock)))
        if not (planned := self._plan(key, memory)):
            self._watch_routers(key, ())
            self._reconcile_absent_model(key)
            return None
        snapshot, plan = planned
        self._watch_routers(key, plan.traffic.wake_addresses)
        # The status goes first, since it records the decisions that the objects carry out.
        for write in writes.for_status(plan):
            self._writer.write(write)
        try:
            self._metrics.errors += self._writer.write_all(
                writes.for_model(plan, snapshot, memory.writes.applied), memory.writes
            )
        finally:  # the next plan starts from the new status, and would find no change to report
            self._post_events(plan, snapshot.now, memory.writes)
        memory.writes.applied = {d.key: seen for d in plan.objects if (seen := memory.writes.applied.get(d.key))}

        if memory.writes.problems != snapshot.refusals:
            return 0
        moments = (plan.next_run and plan.next_run.timestamp(), memory.writes.retry_at)
        return min((moment - self._clock() for moment in moments if moment), default=None)

    def _reconcile_node(self, key: NodeKey) -> None:
        with self._cache.lock:
            snapshot, fleet_size = self._index.node_snapshot(key.name), len(self._index.fleet.gpu_nodes)
        plan = plan_node(snapshot)
        for write in writes.for_node(plan, snapshot, housekeeping=key.housekeeping):
            self._writer.write(write)
        if not key.housekeeping and plan.needs_housekeeping(snapshot.gpu_node):
            slack = _HOUSEKEEPING_SLACK_SECONDS + fleet_size * _HOUSEKEEPING_SLACK_SECONDS_PER_NODE
            self._enqueue(NodeKey(key.name, housekeeping=True), min(slack, _MAX_HOUSEKEEPING_SLACK_SECONDS))

    def _plan(self, key: ModelKey, memory: _ModelMemory) -> tuple[ModelSnapshot, ModelPlan] | None:
        """Plans until no lookup is pending, and records the plan. Returns None for a deleted or unreadable model."""
        results = dict(memory.lookups.fresh())
        results |= {lookup: memory.lookups.resolve(lookup) for lookup in memory.prefetch if lookup not in results}
        for rounds_left in reversed(range(_MAX_LOOKUP_ROUNDS)):
            with self._planning:
                with self._cache.lock:
                    if not isinstance(model := self._index.model(key), InferenceModel):
                        return None
                    snapshot = self._index.model_snapshot(model, datetime.fromtimestamp(int(self._clock()), UTC))
                    node_change_count = self._index.node_change_count
                snapshot = replace(snapshot, lookup_results=results, refusals=memory.writes.problems)
                plan = self._decide(snapshot)
                if not (plan.pending_lookups and rounds_left):
                    self._record(key, PlanRecord.of(plan), node_change_count)
                    break
            results |= {lookup: memory.lookups.resolve(lookup) for lookup in plan.pending_lookups}
        memory.prefetch = [lookup for lookup in plan.used_lookups if lookup.is_prefetched]
        return snapshot, plan

    def _record(self, key: ModelKey, plan: PlanRecord | None, node_change_count: int | None = None) -> None:
        with self._cache.lock:
            affected = self._index.record(key, plan, node_change_count)
        for other, slack in affected.items():
            self._enqueue(other, slack)

    def _decide(self, snapshot: ModelSnapshot) -> ModelPlan:
        try:
            return plan_model(snapshot)
        except Exception as error:
            # Without a plan, what serves would neither scale nor heal.
            logger.exception("cannot act on the spec of %s/%s", snapshot.model.namespace, snapshot.model.name)
            self._metrics.errors += 1
            message = f"the operator cannot act on this spec: {type(error).__name__}"
            return hold_model(snapshot, Problem.of(Reason.UNKNOWN, message, scope=Scope.MODEL))

    def _reconcile_absent_model(self, key: ModelKey) -> None:
        del self._memories[key]
        with self._cache.lock:
            model = self._index.model(key)
            if model is None:
                self._record(key, None)
            left = writes.for_absent_model(model, self._index.objects(key), self._index.settings)
        for write in left:
            self._writer.write(write)

    def _post_events(self, plan: ModelPlan, now: datetime, history: WriteHistory) -> None:
        events = list(writes.for_events(plan, now))
        for write in events:
            logger.info(
                "%s/%s: %s: %s", plan.model.namespace, plan.model.name, write.body["reason"], write.body["message"]
            )
        self._writer.post_events(events, history)
