"""What a model's pods say about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property, lru_cache

from enginefleet.api.model_status import FailureInfo, Release
from enginefleet.api.problem import Problem, Stage
from enginefleet.controller.decide.placement import Placement
from enginefleet.controller.snapshot import Snapshot
from enginefleet.controller.views import Pod
from enginefleet.diagnosis import Reason, diagnose_text
from enginefleet.serving.launcher import CLASS_PREFIX

# For a moment a pod is unschedulable merely because a holder is leaving or a claim is binding.
_SCHEDULING_GRACE = timedelta(seconds=5)


@dataclass(frozen=True)
class Workload:
    pods: Sequence[Pod]
    now: datetime
    nodes_changed_at: datetime | None = None
    """When a node last gained an engine. The scheduler's verdicts from before then are stale."""

    @cached_property
    def running(self) -> list[Pod]:
        """Stopping pods included."""
        return [pod for pod in self.pods if not pod.has_failed]

    @cached_property
    def live(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_live]

    @cached_property
    def available(self) -> list[Pod]:
        return [pod for pod in self.live if pod.ready]

    @cached_property
    def unschedulable(self) -> list[Pod]:
        if self.nodes_changed_at and abs(self.now - self.nodes_changed_at) < _SCHEDULING_GRACE:
            return []
        return [pod for pod in self.live if is_unschedulable(pod, self.now)]

    def of(self, release: Release) -> "Workload":
        release_id = release.id
        return replace(self, pods=[pod for pod in self.pods if pod.release == release_id])


def is_unschedulable(pod: Pod, now: datetime) -> bool:
    return bool(pod.unschedulable and pod.last_step and now - pod.last_step >= _SCHEDULING_GRACE)


def pod_problem(pod: Pod, snapshot: Snapshot, stage: Stage) -> Problem | None:
    if pod.ready or pod.metadata.deletion_timestamp:
        return None
    if is_unschedulable(pod, snapshot.now):
        return Problem.of(Reason.UNSCHEDULABLE, pod.unschedulable or "", Stage.SCHEDULE)
    log = "\n".join([*pod.complaints, *snapshot.warnings.get(pod.metadata.uid, [])])
    return _diagnosed(log, stage, bool(pod.complaints)) if log else None


def load_failures(
    workload: Workload, replicas: int, placements: Sequence[Placement], snapshot: Snapshot
) -> list[FailureInfo]:
    # An evicted pod lingers after its successor is up, and is then no longer news.
    pods = workload.pods if len(workload.available) < replicas else workload.live
    return [
        FailureInfo(**dict(problem), node=pod.node, gpu_class=_class_of(pod, placements))
        for pod in pods
        if pod.node and (problem := pod_problem(pod, snapshot, Stage.LOAD))
    ]


def _class_of(pod: Pod, placements: Sequence[Placement]) -> str | None:
    site = next((placement.sites[pod.node] for placement in placements if pod.node in placement.sites), None)
    classes = [copy.gpu_class for copy in site.copies] if site else []
    said = "\n".join(pod.complaints).splitlines()
    return next((name for name in classes if len(classes) == 1 or f"{CLASS_PREFIX}{name}" in said), None)


@lru_cache(maxsize=256)
def _diagnosed(log: str, stage: Stage, has_failed: bool) -> Problem | None:
    """Warnings alone, such as a startup probe that a slow load misses, count only if they name a cause."""
    if not has_failed and ((found := diagnose_text(log)) is None or found.reason is Reason.UNKNOWN):
        return None
    return Problem.from_log(log, stage)
