"""How long one more replica takes to start, which is the baseline for waking and for scaling."""

import statistics
import time

from e2e.harness.fleet import Fleet, is_serving
from e2e.harness.routers import await_pods

_STARTS = 3


def replica_start_seconds(fleet: Fleet, name: str) -> float:
    """Returns the median time from an edit of `replicas` to the new pod's readiness, for a model with one replica."""
    starts = []
    for _ in range(_STARTS):
        await_pods(fleet, "server", 1)
        edited = time.perf_counter()
        fleet.edit(name, replicas=2)
        while sum(map(is_serving, fleet.pods(name))) < 2:
            time.sleep(0.1)
        starts.append(time.perf_counter() - edited)
        fleet.edit(name, replicas=1)
    return statistics.median(starts)
