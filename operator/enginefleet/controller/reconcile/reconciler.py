"""Reconcile one model or one node: gather, decide, act. Each returns in how many seconds it must run again."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from enginefleet.api.model import InferenceModel
from enginefleet.api.problem import Problem, Scope
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.decide import writes
from enginefleet.controller.decide.model import ModelPlan, hold_model, plan_model
from enginefleet.controller.decide.nodes import plan_node
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.resolver import LookupResolver
from enginefleet.controller.reconcile.writer import WriteHistory, Writer
from enginefleet.controller.snapshot import ModelKey, ModelSnapshot
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import Kube

logger = logging.getLogger(__name__)

_ROUNDS_OF_QUESTIONS = 6
_CHORE_SECONDS, _CHORE_SECONDS_PER_NODE, _LONGEST_CHORE_SECONDS = 1, 0.2, 300


@dataclass
class _Memory:
    lookups: LookupResolver
    ledger: WriteHistory = field(default_factory=WriteHistory)


class Reconciler:
    def __init__(
        self,
        kube: Kube,
        cache: ClusterCache,
        metrics: Metrics,
        may_write: Callable[[], bool],
        wake_nodes: Callable[[Collection[str]], None],
        clock: Callable[[], float] = time.time,
        listen: Callable[[ModelKey, Collection[str]], None] = lambda _key, _addresses: None,
    ) -> None:
        self._kube, self._cache, self._metrics, self._wake_nodes = kube, cache, metrics, wake_nodes
        self._index, self._writer, self._clock = cache.index, Writer(kube, cache, may_write, clock), clock
        self._listen = listen
        self._memories: dict[ModelKey, _Memory] = {}
        self._chores_since: dict[str, float] = {}

    def reconcile_model(self, key: ModelKey) -> float | None:
        memory = self._memories.setdefault(key, _Memory(LookupResolver(self._kube, self._clock)))
        if not (planned := self._plan(key, memory)):
            self._listen(key, ())
            self._without_plan(key)
            return None
        snapshot, plan = planned
        self._listen(key, plan.traffic.wake_addresses)
        # The status goes first, since it records the decisions that the objects carry out.
        for write in writes.for_status(plan):
            self._writer.write(write)
        try:
            self._metrics.errors += self._writer.write_all(
                writes.for_model(plan, snapshot, memory.ledger.applied), memory.ledger
            )
        finally:  # the next plan starts from the new status, and would find nothing to tell
            self._tell(plan, snapshot.now, memory.ledger)
        memory.ledger.applied = {d.key: seen for d in plan.objects if (seen := memory.ledger.applied.get(d.key))}

        if memory.ledger.problems != snapshot.refusals:
            return 0
        moments = (plan.next_run and plan.next_run.timestamp(), memory.ledger.retry_at)
        return min((moment - self._clock() for moment in moments if moment), default=None)

    def reconcile_node(self, name: str) -> float | None:
        with self._cache.lock:
            snapshot, spread = self._index.node_snapshot(name), self._index.widest_spread(name)
        urgent, chores = writes.for_node(plan_node(snapshot), snapshot)
        # Nobody waits for a chore, the next change often overtakes it, and it would stand in other nodes' way.
        since = self._chores_since.pop(name, None) or self._clock()
        due = since + min(_CHORE_SECONDS + spread * _CHORE_SECONDS_PER_NODE, _LONGEST_CHORE_SECONDS)
        is_time = not urgent and due <= self._clock()
        for write in chores if is_time else urgent:
            self._writer.write(write)
        if chores and not is_time:
            self._chores_since[name] = since
            return max(due - self._clock(), 0)
        return None

    def _plan(self, key: ModelKey, memory: _Memory) -> tuple[ModelSnapshot, ModelPlan] | None:
        answers = dict(memory.lookups.fresh())
        for rounds_left in reversed(range(_ROUNDS_OF_QUESTIONS)):
            with self._cache.lock:
                if not isinstance(model := self._index.model(key), InferenceModel):
                    return None
                snapshot = self._index.model_snapshot(model, datetime.fromtimestamp(int(self._clock()), UTC))
                snapshot = replace(snapshot, answers=answers, refusals=memory.ledger.problems)
                plan = self._decide(snapshot)
                if not (plan.pending_lookups and rounds_left):
                    self._record(key, plan)
                    break
            answers |= {question: memory.lookups.answer(question) for question in plan.pending_lookups}
        return snapshot, plan

    def _record(self, key: ModelKey, plan: ModelPlan | None) -> None:
        spread = self._index.spread_of(key)
        self._wake_nodes(self._index.record(key, plan))
        # Chores that gave way to this model are due now. They go behind its last labels.
        if spread and not self._index.spread_of(key):
            self._wake_nodes([node for node in spread if self._index.widest_spread(node) < len(spread)])

    def _decide(self, snapshot: ModelSnapshot) -> ModelPlan:
        try:
            return plan_model(snapshot)
        except Exception as error:
            # Without a plan, what serves would neither scale nor heal.
            logger.exception("cannot act on the spec of %s/%s", snapshot.model.namespace, snapshot.model.name)
            self._metrics.errors += 1
            message = f"the operator cannot act on this spec: {type(error).__name__}"
            return hold_model(snapshot, Problem.of(Reason.UNKNOWN, message, scope=Scope.MODEL))

    def _without_plan(self, key: ModelKey) -> None:
        del self._memories[key]
        with self._cache.lock:
            model = self._index.model(key)
            if model is None:
                self._record(key, None)
            left = writes.for_absent_model(model, self._index.objects(key), self._index.settings)
        for write in left:
            self._writer.write(write)

    def _tell(self, plan: ModelPlan, now: datetime, ledger: WriteHistory) -> None:
        events = list(writes.for_events(plan, now))
        for write in events:
            logger.info(
                "%s/%s: %s: %s", plan.model.namespace, plan.model.name, write.body["reason"], write.body["message"]
            )
        self._writer.post_events(events, ledger)
