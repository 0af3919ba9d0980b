"""Moves a pod off a shared GPU that is too busy, or that can be emptied. Its replacement serves before it stops."""

from collections.abc import Iterator
from datetime import timedelta

from enginefleet.api.model_status import History, Move, Release
from enginefleet.api.phases import Phase, phase_of
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.packing import Packer, Spot
from enginefleet.controller.decide.placement.selection import nodes_to_pack
from enginefleet.controller.decide.placement.shared.room import LEAST_LOAD, LOAD_WINDOW
from enginefleet.controller.decide.scaling.preference import may_move
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.decide.sharing.consolidation import can_be_emptied
from enginefleet.controller.fleet import Share, ShareState
from enginefleet.controller.snapshot import ModelSnapshot

_TOO_BUSY = 0.9  # above FULL_LOAD, so that a GPU that has just been filled stays as it is
_GIVEN_UP_AFTER = timedelta(minutes=5)
_REMEMBERED_FOR = timedelta(minutes=10)


def plan_move(history: History, workload: Workload, snapshot: ModelSnapshot) -> History:
    if not (move := history.move):
        return history.replace(move=_next_move(history, workload, snapshot))
    if move.outcome:
        return history.replace(move=None) if workload.context.has_passed(_REMEMBERED_FOR, move.since) else history
    if phase_of(history) is not Phase.STABLE or workload.is_asleep or move.pod not in (p.name for p in workload.live):
        return history.replace(move=move.replace(outcome="CalledOff"))
    if len(workload.proven) >= workload.wanted_replicas:
        return history.replace(move=move.replace(outcome="Replaced"))
    is_stuck = workload.refusal or any(is_unschedulable(pod, workload.context) for pod in workload.pending)
    if is_stuck or workload.context.has_passed(_GIVEN_UP_AFTER, move.since):
        return history.replace(move=move.replace(outcome="CalledOff"))
    return history


def may_be_consolidated(history: History, workload: Workload) -> bool:
    """Whether the pods' load is known, and they could run on any node with their class of GPU."""
    release, now = history.deployed, workload.context.now
    if not (release and release.sharing and may_move(history, workload)) or history.move:
        return False
    is_settled = all(pod.ready_at and now - pod.ready_at >= LOAD_WINDOW for pod in workload.live)
    return is_settled and not (release.pod.node_selector or release.pod.affinity)


def _next_move(history: History, workload: Workload, snapshot: ModelSnapshot) -> Move | None:
    release, now, shares = history.deployed, workload.context.now, snapshot.fleet.shares
    if not (release and release.sharing and may_move(history, workload)):
        return None
    move = None
    own = list(_own_shares(workload, snapshot))
    crowded = ((_neighbours_load(node, share, snapshot), share.pod) for node, share in own)
    others, pod = max(crowded, default=(0.0, ""))
    if min(others, load := workload.pod_load) >= LEAST_LOAD and others + load > _TOO_BUSY:
        if any(not spot.is_busy for spot in _spots(release, pod, workload, snapshot)):
            why = f"its GPU's load is {others + load:.0%}, of which {load:.0%} is its own"
            move = Move(pod=pod, since=now, message=f"the pod {pod} moves, since {why}")
    elif may_be_consolidated(history, workload):
        emptied = ((n, s.pod) for n, s in own if can_be_emptied(n, s.gpu.uuid if release.dra else None, shares))
        node, pod = next(emptied, ("", ""))
        spots = _spots(release, pod, workload, snapshot) if pod else ()
        if any(s.gpu.occupants and not s.is_busy and (release.dra or s.node.name != node) for s in spots):
            move = Move(pod=pod, since=now, message=f"the pod {pod} moves to a fuller GPU, so that its own comes free")
    return move if move and pods_within_quota(workload, 1) else None


def _own_shares(workload: Workload, snapshot: ModelSnapshot) -> Iterator[tuple[str, Share]]:
    for pod in workload.available:
        on_node = snapshot.fleet.shares.get(pod.node, ())
        yield from ((pod.node, s) for s in on_node if (s.namespace, s.pod) == (pod.metadata.namespace, pod.name))


def _neighbours_load(node: str, own: Share, snapshot: ModelSnapshot) -> float:
    beside = (share for share in snapshot.fleet.shares[node] if share is not own and share.gpu.uuid == own.gpu.uuid)
    return sum(share.load for share in beside if share.state is not ShareState.LEAVING)


def _spots(release: Release, pod: str, workload: Workload, snapshot: ModelSnapshot) -> Iterator[Spot]:
    """Yields where the pod's replacement would go, for each of the release's runtimes."""
    moving = workload.moving(pod)
    for part in release.parts:
        if spot := Packer(part, nodes_to_pack(part, snapshot, moving), moving).best():
            yield spot
