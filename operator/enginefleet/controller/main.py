"""The operator's entry point. kopf runs the watches and the process, and stores nothing on any object."""

import asyncio
import gc
import logging
import os
import resource
import secrets
import socket
import threading
from typing import Any

import kopf
from prometheus_client import REGISTRY, start_http_server

from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.election import Election
from enginefleet.controller.log_relay import LogRelay
from enginefleet.controller.manager import Manager
from enginefleet.controller.metrics import Metrics
from enginefleet.controller.settings import Settings
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import Kind

logger = logging.getLogger(__name__)

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def run_operator(settings: Settings, address: str, metrics_port: int, health_port: int, logs_port: int = 0) -> None:
    # A plan allocates thousands of objects but few cycles, and each full collection walks the whole cache.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Each router of a sleeping model takes a connection, and a container may start with a limit of 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    kube, cache = Kube(), ClusterCache(settings)
    metrics = Metrics(cache)
    # A renewal that honoured a 429's Retry-After would lose the lease.
    election = Election(kube.without_waiting(), settings.namespace, f"{socket.gethostname()}-{secrets.token_hex(4)}")
    manager = Manager(kube, cache, metrics, election.is_leader)
    stopping = threading.Event()

    REGISTRY.register(metrics)
    start_http_server(metrics_port, address)
    if logs_port:
        LogRelay(cache, address, logs_port).start()
    threading.excepthook = _die
    election.start()
    for loop in (manager.sync_cache, manager.lead):
        threading.Thread(target=loop, args=(stopping,), daemon=True).start()
    host = f"[{address}]" if ":" in address else address
    try:
        asyncio.run(_watch(cache, f"http://{host}:{health_port}/healthz"))
    finally:
        stopping.set()
        if manager.stop(10):
            election.resign()


def _die(crash: threading.ExceptHookArgs) -> None:
    """Ends the process when a thread dies, since the health check would not notice."""
    logger.critical("a thread failed", exc_info=crash.exc_value)
    os._exit(1)


class _NoDiffs(kopf.DiffBaseStorage):
    """Turns off kopf's copying and diffing of each event's object, which only change handlers need."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


async def _watch(cache: ClusterCache, health_endpoint: str) -> None:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.scanning.disabled = True  # so that no right to watch CRDs or namespaces is needed
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.watching.chunk_size = 25
    settings.queueing.idle_timeout = 0.01  # until then, each object's worker holds its last event in memory
    settings.networking.error_backoffs = [1, 2, 4] + [5] * 120  # ten minutes without an API server
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind, selector in cache.selectors.items():
        _watch_kind(kind, cache, registry)
        if selector:
            settings.watching.label_selectors[kind.api_version, kind.plural] = selector
    for chatty in ("kopf.objects", "kopf.activities", "kopf._core", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    await kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=True, liveness_endpoint=health_endpoint
    )


def _watch_kind(kind: Kind, cache: ClusterCache, registry: kopf.OperatorRegistry) -> None:
    async def observe(event: kopf.RawEvent, **_: Any) -> None:
        cache.observe(kind, dict(event["object"]), deleted=event["type"] == "DELETED")

    kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)(observe)
