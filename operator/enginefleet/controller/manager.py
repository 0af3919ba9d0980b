"""Keep the cache true, and feed the queues while this replica leads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable

from enginefleet.api.crd.definitions import is_current
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.cache.index import Affected
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.reconciler import Reconciler
from enginefleet.controller.reconcile.wake_watcher import WakeWatcher
from enginefleet.controller.reconcile.work_queue import WorkQueue
from enginefleet.controller.reconcile.writer import NotLeadingError
from enginefleet.controller.snapshot import ModelKey
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube

logger = logging.getLogger(__name__)

NODE_THREADS = 8
_MODEL_THREADS, _THREADS_PER_NAMESPACE = 32, 4
_RELIST_SECONDS, _RETRY_SECONDS = 120, 2
_RELIST_CPU_SHARE = 0.01
_STUCK_SECONDS = 60
_NEWS_KEPT = 1000
_PATIENCE_SECONDS_PER_NODE, _LONGEST_PATIENCE_SECONDS = 0.05, 30


class Manager:
    def __init__(self, kube: Kube, cache: ClusterCache, metrics: Metrics, is_leader: Callable[[], bool]) -> None:
        self._kube, self._cache, self._metrics, self._is_leader = kube, cache, metrics, is_leader
        doorbells = WakeWatcher(lambda key: self._models.add(key), self._may_act)
        # A key that is told 429 waits in its queue, where it holds no thread, and meets the lease again.
        self._reconciler = Reconciler(
            kube.without_waiting(), cache, metrics, self._may_act, self._wake_nodes, listen=doorbells.listen
        )
        self._models = WorkQueue(
            self._model, self._on_error, lambda key: key.namespace, _THREADS_PER_NAMESPACE, on_idle=self._take_turns
        )
        self._nodes = WorkQueue(self._node, self._on_error, on_idle=self._take_turns)
        self._is_in_step = False
        self._news = deque[ModelKey](maxlen=_NEWS_KEPT)
        """What changed while this replica stood by, newest first. Nobody may have acted on the newest."""
        cache.on_change = self._wake

    def keep_cache(self, stopping: threading.Event) -> None:
        """On the standby too, which can then act the moment that it leads."""
        while not stopping.is_set():
            cpu_before = time.thread_time()
            try:
                self._check_definitions()
                self._cache.relist(self._kube)
            except ApiError as error:
                self._metrics.errors += 1
                logger.warning("cannot list the cluster: %s", error)
                stopping.wait(_RETRY_SECONDS)
                continue
            # The first list also parses everything, and so says little about the later ones.
            cost, self._is_in_step = time.thread_time() - cpu_before if self._is_in_step else 0, True
            stopping.wait(max(_RELIST_SECONDS, cost / _RELIST_CPU_SHARE))

    def lead(self, stopping: threading.Event) -> None:
        self._models.start(_MODEL_THREADS)
        self._nodes.start(NODE_THREADS)
        while not stopping.wait(0.1):
            if self._metrics.is_leader != (leads := self._may_act()):
                logger.info("this replica now %s", "leads" if leads else "stands by")
                with self._cache.lock:
                    self._cache.index.forget_plans()
                    self._metrics.is_leader = leads
                    while self._news:
                        self._models.add(self._news.popleft())
                    self._wake(self._cache.index.everything())
            if leads and max(self._models.lag_seconds, self._nodes.lag_seconds) < _STUCK_SECONDS:
                self._metrics.reconciled_at = time.time()

    def stop(self, seconds: float) -> bool:
        """Returns whether nothing writes any more."""
        return all([self._models.stop(seconds / 2), self._nodes.stop(seconds / 2)])

    def _check_definitions(self) -> None:
        """Helm upgrades no CRD, and an old one would silently drop parts of what the operator records."""
        for kind in (kinds.INFERENCE_MODEL, kinds.GPU_NODE):
            name = f"{kind.plural}.{kind.api_version.partition('/')[0]}"
            if not (self._is_in_step or is_current(self._kube.get(kinds.DEFINITION, "", name))):
                raise ApiError(
                    None, f"the CRD {name} is older than the operator: `kubectl apply --server-side -f crds/`"
                )

    def _may_act(self) -> bool:
        return self._is_in_step and self._is_leader()

    def _model(self, key: ModelKey) -> float | None:
        return self._reconciler.reconcile_model(key) if self._metrics.is_leader else None

    def _node(self, name: str) -> float | None:
        return self._reconciler.reconcile_node(name) if self._metrics.is_leader else None

    def _wake(self, touched: Affected) -> None:
        if self._metrics.is_leader:
            for key in touched.models:
                if touched.is_progress and (plan := self._cache.index.plans.get(key)):
                    self._models.put_off(key, _patience(len(plan.duties)))
                else:
                    self._models.add(key)
            for name in touched.nodes:
                self._nodes.add(name)
        else:
            self._news.extendleft(touched.models)

    def _wake_nodes(self, names: Collection[str]) -> None:
        for name in names:
            self._nodes.put_off(name, _patience(len(names)))

    def _take_turns(self) -> None:
        """A node's one write then serves all its models, and a model's one plan hears from all its nodes."""
        if self._models.is_idle:
            self._nodes.catch_up()
        if self._nodes.is_idle:
            self._models.catch_up()

    def _on_error(self, key: Hashable, error: Exception) -> float:
        if not isinstance(error, NotLeadingError):
            self._metrics.errors += 1
            logger.warning("%s will be tried again: %s", key, error, exc_info=not isinstance(error, ApiError))
        return error.retry_after if isinstance(error, ApiError) else 0


def _patience(nodes: int) -> float:
    """How long one queue waits for the other at most, so that a small model is not held up by a large one."""
    return min(nodes * _PATIENCE_SECONDS_PER_NODE, _LONGEST_PATIENCE_SECONDS)
