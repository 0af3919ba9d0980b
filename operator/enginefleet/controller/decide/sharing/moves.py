"""Moves a pod off a shared GPU that has become too busy. Its replacement serves before it stops."""

from datetime import timedelta

from enginefleet.api.model_status import History, Move
from enginefleet.api.phases import Phase, phase_of
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.packing import Packer
from enginefleet.controller.decide.placement.selection import nodes_to_pack
from enginefleet.controller.decide.placement.shared.admission import shared_node
from enginefleet.controller.decide.placement.shared.room import LEAST_LOAD
from enginefleet.controller.decide.scaling.preference import may_move
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views.memory_need import MemoryNeed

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


def _next_move(history: History, workload: Workload, snapshot: ModelSnapshot) -> Move | None:
    """Starts a move if a pod is busy beside busy neighbours, and another GPU has room for its memory and its load."""
    release, load = history.deployed, workload.pod_load
    if not (release and release.sharing and load >= LEAST_LOAD and may_move(history, workload)):
        return None
    crowded = [
        (gpu.load - own.load + load, pod.name)
        for pod in workload.available
        if (state := snapshot.fleet.state_of(pod.node)) and (node := shared_node(state, MemoryNeed.of_pod(pod)))
        for gpu in node.gpus_of(pod.metadata.namespace, pod.name)
        for own in gpu.occupants
        if own.pod == pod.name and gpu.load - own.load >= LEAST_LOAD
    ]
    total, pod = max(crowded, default=(0, ""))
    if total <= _TOO_BUSY:
        return None
    spots = (Packer(part, nodes_to_pack(part, snapshot, workload), workload).best() for part in release.parts)
    if not (any(spot and not spot.is_busy for spot in spots) and pods_within_quota(workload, 1)):
        return None
    message = f"the pod {pod} moves, since its GPU's load is {total:.0%}, of which {load:.0%} is its own"
    return Move(pod=pod, since=workload.context.now, message=message)
