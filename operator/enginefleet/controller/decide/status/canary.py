"""Puts a canary's requests, errors and latency beside those of the release that serves."""

from datetime import timedelta

from enginefleet.api.model_status import CanaryStatus, History, Release, ReleaseTraffic
from enginefleet.api.phases import is_asleep
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout.canary import canary_status, counters_of
from enginefleet.controller.decide.traffic.routers import Routers

_REFRESH_INTERVAL = timedelta(seconds=15)


def canary_with_traffic(history: History, routers: Routers, workload: Workload) -> CanaryStatus | None:
    """Returns `status.canary`. Its counts are refreshed at intervals, since each change is a write."""
    if not (canary := canary_status(history, workload)):
        return None
    shares = [(history.last_good_before, 100 - canary.traffic_percent), (history.deployed, canary.traffic_percent)]
    rows = [_row(release, percent, routers, workload) for release, percent in shares if release]
    context, before = workload.context, workload.model.status.canary
    if not is_asleep(history):
        context.run_again_in(_REFRESH_INTERVAL)
    if before and before.counted_at and _continues(before.releases, rows):
        kept = [old.replace(pods=new.pods) for old, new in zip(before.releases, rows, strict=True)]
        if kept == rows or not context.has_passed(_REFRESH_INTERVAL, before.counted_at):
            return canary.replace(releases=kept, counted_at=before.counted_at)
    return canary.replace(releases=rows, counted_at=context.now)


def _continues(before: list[ReleaseTraffic], after: list[ReleaseTraffic]) -> bool:
    """Whether both are about the same releases and shares, and the routers have not started to count anew."""
    is_same = [(row.release, row.traffic_percent) for row in before] == [(r.release, r.traffic_percent) for r in after]
    return is_same and all((old.requests or 0) <= (new.requests or 0) for old, new in zip(before, after, strict=True))


def _row(release: Release, percent: int, routers: Routers, workload: Workload) -> ReleaseTraffic:
    row = ReleaseTraffic(release=release.name, pods=len(workload.of(release).available), traffic_percent=percent)
    if len(routers.silent) == len(routers.ready):
        return row
    counters = counters_of(release, routers)
    p50, p99 = (seconds and float(f"{seconds * 1000:.3g}") for seconds in map(counters.quantile_seconds, (0.5, 0.99)))
    return row.replace(requests=counters.requests, errors=counters.errors, p50_ms=p50, p99_ms=p99)
