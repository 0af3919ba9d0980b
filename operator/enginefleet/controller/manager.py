"""Runs the operator's two loops: one lists the cluster into the cache, and one feeds the work queue while leading."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from enginefleet.api.crd.definitions import is_current
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.cache.index import Affected
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.reconcile.reconciler import Reconciler
from enginefleet.controller.reconcile.wake_watcher import WakeWatcher
from enginefleet.controller.reconcile.work_queue import WorkQueue
from enginefleet.controller.reconcile.writer import NotLeadingError
from enginefleet.controller.snapshot import Key, ModelKey
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube

logger = logging.getLogger(__name__)

_RELIST_SECONDS, _RETRY_SECONDS = 120, 2
_RELIST_CPU_SHARE = 0.01
_STUCK_SECONDS = 60
_STANDBY_CHANGES_KEPT = 1000


class Manager:
    def __init__(self, kube: Kube, cache: ClusterCache, metrics: Metrics, is_leader: Callable[[], bool]) -> None:
        self._kube, self._cache, self._metrics, self._is_leader = kube, cache, metrics, is_leader
        self._queue = WorkQueue(self._reconcile, self._on_error)
        wake_watcher = WakeWatcher(self._queue.add, self._may_act)
        # After a 429 a key waits in the queue, where it holds no thread, and the lease is checked again when it runs.
        self._reconciler = Reconciler(
            kube.without_waiting(), cache, metrics, self._may_act, self._queue.add, watch_routers=wake_watcher.watch
        )
        self._has_synced = False
        self._changed_on_standby = deque[ModelKey](maxlen=_STANDBY_CHANGES_KEPT)
        """Models that changed on standby, newest first. They go first, since the old leader may have missed them."""
        cache.on_change = self._on_change

    def sync_cache(self, stopping: threading.Event) -> None:
        """Lists the cluster periodically. The standby does so too, so that it can act as soon as it leads."""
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
            cost, self._has_synced = time.thread_time() - cpu_before if self._has_synced else 0, True
            stopping.wait(max(_RELIST_SECONDS, cost / _RELIST_CPU_SHARE))

    def lead(self, stopping: threading.Event) -> None:
        """Runs the work queue, and reconciles everything whenever this replica becomes the leader."""
        self._queue.start()
        while not stopping.wait(0.1):
            if self._metrics.is_leader != (leads := self._may_act()):
                logger.info("this replica now %s", "leads" if leads else "stands by")
                with self._cache.lock:
                    self._cache.index.forget_plans()
                    self._metrics.is_leader = leads
                    while self._changed_on_standby:
                        self._queue.add(self._changed_on_standby.popleft())
                    self._on_change(self._cache.index.everything())
            if leads and self._queue.lag_seconds < _STUCK_SECONDS:
                self._metrics.reconciled_at = time.time()

    def stop(self, seconds: float) -> bool:
        """Returns whether all reconciles ended within `seconds`, so that nothing writes any more."""
        return self._queue.stop(seconds)

    def _check_definitions(self) -> None:
        """Refuses an outdated CRD, which would silently drop fields that the operator writes. Helm upgrades no CRD."""
        for kind in (kinds.INFERENCE_MODEL, kinds.GPU_NODE):
            name = f"{kind.plural}.{kind.api_version.partition('/')[0]}"
            if not (self._has_synced or is_current(self._kube.get(kinds.DEFINITION, "", name))):
                raise ApiError(
                    None, f"the CRD {name} is older than the operator: `kubectl apply --server-side -f crds/`"
                )

    def _may_act(self) -> bool:
        return self._has_synced and self._is_leader()

    def _reconcile(self, key: Key) -> float | None:
        return self._reconciler.reconcile(key) if self._metrics.is_leader else None

    def _on_change(self, affected: Affected) -> None:
        for key, slack in affected.items():
            if self._metrics.is_leader:
                self._queue.add(key, within=slack)
            elif isinstance(key, ModelKey):
                self._changed_on_standby.appendleft(key)

    def _on_error(self, key: Key, error: Exception) -> float:
        if not isinstance(error, NotLeadingError):
            self._metrics.errors += 1
            logger.warning("%s will be tried again: %s", key, error, exc_info=not isinstance(error, ApiError))
        return error.retry_after if isinstance(error, ApiError) else 0
