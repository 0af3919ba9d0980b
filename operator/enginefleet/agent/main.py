"""Start the agent's threads, and reconcile for ever."""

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
from enginefleet.agent.heap import return_free_memory, share_one_heap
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


def run_agent(settings: AgentSettings) -> None:
    share_one_heap()
    os.umask(0o022)  # Triton pods read what the agent publishes
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # every step can be cut off anywhere
    changed = threading.Event()
    channel = GpuNodeClient(Kube(), settings.node, settings.runtime_name, changed.set)
    tokens = AssignedTokens(lambda: channel.node.spec if channel.node else None)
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
    agent = Agent(settings, cache, channel.last_report, changed.set)
    restart = RestartRule()
    while True:
        changed.clear()
        assert channel.node is not None
        if (spec := channel.node.spec) and spec.protocol_version != PROTOCOL_VERSION:
            logger.info("waiting for the operator: it has protocol %d, not %d", spec.protocol_version, PROTOCOL_VERSION)
            reconciled_at = time.monotonic()
            changed.wait(settings.probe_seconds)
            continue
        report = agent.reconcile(spec)
        is_sent = channel.send(report.replace(url=url, certificate=certificate))
        return_free_memory()
        reconciled_at = time.monotonic()
        if cause := restart.cause(report, reconciled_at):
            sys.exit(f"{cause}\nExiting, so that a new container gets the node's present driver.")
        changed.wait(_pause(report, settings.probe_seconds) if is_sent else RECHECK_SECONDS)


def _pause(report: AgentReport, at_rest: float) -> float:
    """The kubelet, a lock and a back-off send no event, so they are polled while something is owed."""
    owed = [engine for engine in report.engines if engine.state != EngineState.READY]
    if any(engine.reason == WaitReason.RESERVING_GPU for engine in owed):
        return 0.1
    if owed:
        return 1
    return min(at_rest, RECHECK_SECONDS) if report.problems else at_rest
