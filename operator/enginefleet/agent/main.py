"""The agent's entry point: it starts the GpuNode watch and the transfer server, then reconciles until it is stopped."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.cache.tokens import AssignedTokens
from enginefleet.agent.gpu_node import GpuNodeClient
from enginefleet.agent.gpus.inventory import RECHECK_SECONDS
from enginefleet.agent.reconciler import Agent
from enginefleet.agent.restart import RestartRule
from enginefleet.agent.settings import AgentSettings
from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, EngineState
from enginefleet.api.waits import WaitReason
from enginefleet.kube.client import Kube
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.server import HEALTH_PATH, TransferServer, base_url

logger = logging.getLogger(__name__)

_HUNG_SECONDS = 900  # above the longest check interval, plus hashing large plans
_M_ARENA_MAX = -8


def run_agent(settings: AgentSettings) -> None:
    _use_one_malloc_arena()
    os.umask(0o022)  # Triton pods read what the agent publishes
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # every step is safe to interrupt
    changed = threading.Event()
    client = GpuNodeClient(Kube(), settings.node, settings.runtime_name, changed.set)
    tokens = AssignedTokens(lambda: client.node.spec if client.node else None)
    cache = RuntimeCache(settings.cache / settings.runtime_name, settings.cache_quota_bytes, tokens)
    cache.scratch.clear()
    reconciled_at = float("-inf")

    def lookup(path: str, token: str) -> Path | None:
        if path == HEALTH_PATH:
            return Path(os.devnull) if time.monotonic() - reconciled_at < _HUNG_SECONDS else None
        return cache.shared_with(path, token)

    with tempfile.TemporaryDirectory() as directory:
        certificate = create_certificate(Path(directory, "identity.pem"))
        server = TransferServer(settings.address, settings.port, Path(directory, "identity.pem"), lookup)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = base_url(settings.address, server.server_port)

    changed.wait()
    logger.info("runtime %s on node %s", settings.runtime_name, settings.node)
    agent = Agent(settings, cache, client.last_report, changed.set)
    restart = RestartRule()
    while True:
        changed.clear()
        assert client.node is not None
        if (spec := client.node.spec) and spec.protocol_version != PROTOCOL_VERSION:
            logger.info("waiting for the operator: it has protocol %d, not %d", spec.protocol_version, PROTOCOL_VERSION)
            reconciled_at = time.monotonic()
            changed.wait(settings.probe_seconds)
            continue
        report = agent.reconcile(spec)
        is_sent = client.send(report.replace(url=url, certificate=certificate))
        _release_free_memory()
        reconciled_at = time.monotonic()
        if cause := restart.cause(report, reconciled_at):
            sys.exit(f"{cause}\nExiting, so that a new container gets the node's present driver.")
        idle_seconds = 1 if agent.has_timed_waits else settings.probe_seconds
        changed.wait(_poll_seconds(report, idle_seconds) if is_sent else RECHECK_SECONDS)


def _poll_seconds(report: AgentReport, idle_seconds: float) -> float:
    """Returns the time until the next reconcile.

    The kubelet, the GPU locks and a back-off send no event, so they are polled while an engine is pending.
    """
    pending = [engine for engine in report.engines if engine.state != EngineState.READY]
    if any(engine.reason == WaitReason.RESERVING_GPU for engine in pending):
        return 0.1
    if pending:
        return 1
    return min(idle_seconds, RECHECK_SECONDS) if report.problems else idle_seconds


def _use_one_malloc_arena() -> None:
    """Limits glibc to one malloc arena. Call it before any thread starts.

    By default, each thread gets its own arena, up to eight per core, and each arena keeps its last freed blocks.
    """
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _release_free_memory() -> None:
    """Returns the memory that a job has freed to the kernel. Otherwise, the agent on every GPU node would keep it."""
    ctypes.CDLL(None).malloc_trim(0)
