"""Places the parts of a release, and splits its replicas among them.

A pod has one image, so a release with `fallbackRuntimes` has a part, and a Deployment, for each runtime.
"""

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

_MOVE_TO_BETTER_AFTER = timedelta(seconds=2)
_MOVE_TO_ANY_FREE_AFTER = timedelta(seconds=30)


def place_parts(release: Release, snapshot: ModelSnapshot, history: History, workload: Workload) -> Placement:
    unsettled = (record for record in snapshot.model.status.tuning or [] if not record.is_settled)
    searches = [record for record in unsettled if record.subject == release.tuning_subject]
    parts = [
        without_outvoted(
            place(part, snapshot, history, workload, searches), {pod.node for pod in workload.of(part).running}
        )
        for part in release.parts
    ]
    return JointPlacement.of(release, parts) if release.fallback_runtimes else parts[0]


def split_replicas(total: int, placement: Placement, history: History, workload: Workload) -> dict[str, int]:
    """Returns the replicas of each Deployment. Running pods stay, and the others go where there are GPUs for them."""
    if len(placement.parts) == 1:
        return {deployment_name(workload.model, placement.release): total}
    shares = [_PartReplicas(part, workload.without(placement.release), workload) for part in placement.parts]
    while sum(share.count for share in shares) > total:
        max(reversed(shares), key=_PartReplicas.surplus).count -= 1
    if not history.is_handing_over:  # the successor that waits has been promised a place
        for share in shares:
            _move_stuck_pod(share, [other for other in shares if other is not share])
    while sum(share.count for share in shares) < total:
        max(shares, key=_PartReplicas.prospects).count += 1
    return {share.name: share.count for share in shares}


class _PartReplicas:
    """The number of pods of one part, while it is being decided."""

    def __init__(self, part: Placement, outgoing: Workload, workload: Workload) -> None:
        self.name, self.own = deployment_name(workload.model, part.release), workload.of(part.release)
        self.count = self.own.asked_replicas
        self._free = sum(node.free_slots for node in part.usable_nodes.values())
        self._replaceable = sum(pod.node in part.usable_nodes for pod in outgoing.running)
        self._has_nodes = bool(part.usable_nodes)

    @property
    def unplaced(self) -> int:
        return max(self.count - len(self.own.placed), 0)

    def surplus(self) -> tuple[bool, bool, bool]:
        """Ranks highest the part that can best give up a pod."""
        return bool(self.count), bool(self.unplaced), self.count > len(self.own.available)

    def prospects(self, further: int = 1) -> tuple[bool, bool, bool]:
        """Ranks the part by whether its waiting pods and `further` ones would find free GPUs, or an old pod's."""
        waiting = self.unplaced + further
        return waiting <= self._free, waiting <= self._free + self._replaceable, self._has_nodes

    def has_waited(self, span: timedelta) -> bool:
        return bool(self.unplaced) and all(is_unschedulable(pod, self.own.context, span) for pod in self.own.pending)


def _move_stuck_pod(share: _PartReplicas, others: Sequence[_PartReplicas]) -> None:
    best = max(others, key=_PartReplicas.prospects)
    # A node may have a free GPU but no memory, which shows only in a pod that stays unschedulable.
    is_better = best.prospects() > share.prospects(0)
    if (is_better and share.has_waited(_MOVE_TO_BETTER_AFTER)) or (
        best.prospects()[0] and share.own.pending and share.has_waited(_MOVE_TO_ANY_FREE_AFTER)
    ):
        share.count, best.count = share.count - 1, best.count + 1
