"""A pod has one image, so a release with `fallbackRuntimes` has a part, and a Deployment, for each runtime."""

from collections.abc import Sequence
from datetime import timedelta

from enginefleet.api.model_status import History, Release
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.agreement import without_outvoted
from enginefleet.controller.decide.placement.selection import place
from enginefleet.controller.decide.placement.state import JointPlacement, Placement
from enginefleet.controller.manifests.serving import deployment_name
from enginefleet.controller.snapshot import ModelSnapshot

_VERDICT_STANDS = timedelta(seconds=2)
_FREE_GPU_IS_NO_USE = timedelta(seconds=30)


def place_parts(release: Release, snapshot: ModelSnapshot, history: History, workload: Workload) -> Placement:
    parts = [
        without_outvoted(place(part, snapshot, history, workload), {pod.node for pod in workload.of(part).running})
        for part in release.parts
    ]
    return JointPlacement.of(release, parts) if release.fallback_runtimes else parts[0]


def split_replicas(total: int, placement: Placement, history: History, workload: Workload) -> dict[str, int]:
    """A release's pods by Deployment. Pods that run stay, and the others go where there are GPUs for them."""
    if len(placement.parts) == 1:
        return {deployment_name(workload.model, placement.release): total}
    shares = [_Share(part, workload.without(placement.release), workload) for part in placement.parts]
    while sum(share.count for share in shares) > total:
        max(reversed(shares), key=_Share.surplus).count -= 1
    if not history.is_handing_over:  # the successor that waits has been promised a place
        for share in shares:
            _move_stuck_pod(share, [other for other in shares if other is not share])
    while sum(share.count for share in shares) < total:
        max(shares, key=_Share.prospects).count += 1
    return {share.name: share.count for share in shares}


class _Share:
    def __init__(self, part: Placement, outgoing: Workload, workload: Workload) -> None:
        self.name, self.own = deployment_name(workload.model, part.release), workload.of(part.release)
        self.count: int = sum(found.spec["replicas"] for found in self.own.deployments.values())
        self._free = sum(node.free_slots for node in part.usable_nodes.values())
        self._replaceable = sum(pod.node in part.usable_nodes for pod in outgoing.running)
        self._has_nodes = bool(part.usable_nodes)

    @property
    def unplaced(self) -> int:
        return max(self.count - len(self.own.placed), 0)

    def surplus(self) -> tuple[bool, bool, bool]:
        return bool(self.count), bool(self.unplaced), self.count > len(self.own.available)

    def prospects(self, further: int = 1) -> tuple[bool, bool, bool]:
        """Whether its waiting pods and `further` ones would find free GPUs, or those of another release's pods."""
        waiting = self.unplaced + further
        return waiting <= self._free, waiting <= self._free + self._replaceable, self._has_nodes

    def has_waited(self, span: timedelta) -> bool:
        return bool(self.unplaced) and all(is_unschedulable(pod, self.own.context, span) for pod in self.own.pending)


def _move_stuck_pod(share: _Share, others: Sequence[_Share]) -> None:
    best = max(others, key=_Share.prospects)
    # A node may have a free GPU and no memory, which only the scheduler's lasting verdict shows.
    is_better = best.prospects() > share.prospects(0)
    if (is_better and share.has_waited(_VERDICT_STANDS)) or (
        best.prospects()[0] and share.own.pending and share.has_waited(_FREE_GPU_IS_NO_USE)
    ):
        share.count, best.count = share.count - 1, best.count + 1
