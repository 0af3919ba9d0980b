"""Which GPUs pods held and when, from a watch on all pods."""

import json
import math
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from e2e.bench.autoscale.hardware import CLASS_OF_NODE, GpuClass
from e2e.cluster.base import Cluster
from e2e.harness.fleet import Json
from enginefleet.kube import kinds

_WATCH_SECONDS = 30 * 86400  # by default, the API server ends a watch within an hour


@dataclass
class _Hold:
    gpu: GpuClass
    count: int
    since: float
    until: float = math.inf


class GpuUsage:
    def __init__(self) -> None:
        self._holds: dict[str, _Hold] = {}

    def note(self, event: Json, now: float) -> None:
        """A pod holds its GPUs from its scheduling until it has ended or is gone, so its start and drain count."""
        pod = event["object"]
        uid, node = pod["metadata"]["uid"], pod["spec"].get("nodeName")
        limits = (container.get("resources", {}).get("limits", {}) for container in pod["spec"]["containers"])
        count = sum(int(limit.get("nvidia.com/gpu", 0)) for limit in limits)
        if node and count:
            hold = self._holds.setdefault(uid, _Hold(CLASS_OF_NODE[node], count, now))
            if event["type"] == "DELETED" or pod["status"]["phase"] in ("Succeeded", "Failed"):
                hold.until = min(hold.until, now)

    def mean_held(self, gpu: GpuClass, start: float, end: float) -> float:
        """Returns how many GPUs of the class were held between two moments, on average."""
        holds = (hold for hold in self._holds.values() if hold.gpu == gpu)
        return sum(hold.count * max(min(hold.until, end) - max(hold.since, start), 0) for hold in holds) / (end - start)


@contextmanager
def watching(cluster: Cluster) -> Iterator[GpuUsage]:
    """The usage is on the monotonic clock, and is complete at the end."""
    usage = GpuUsage()
    command = [cluster.kubectl_script, "get", f"--raw={kinds.POD.path()}?watch=1&timeoutSeconds={_WATCH_SECONDS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:

        def follow() -> None:
            for line in watcher.stdout:
                if line.endswith("\n"):
                    usage.note(json.loads(line), time.monotonic())

        (reader := threading.Thread(target=follow)).start()
        try:
            yield usage
            assert reader.is_alive(), "the watch on pods ended early"
        finally:
            watcher.kill()
            reader.join()
