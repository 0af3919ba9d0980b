"""Turns each Deployment's share of the replicas into what it gets now, given the GPUs and the quota that are free."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.model_status import Handover, History
from enginefleet.api.phases import phase_of
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.handover import is_deployed, next_handover
from enginefleet.controller.decide.rollout.making_room.nominations import nominate
from enginefleet.controller.decide.rollout.making_room.obstruction import find_successor, room_is_coming
from enginefleet.controller.decide.rollout.making_room.stopping_pods import wait_for_all_pending
from enginefleet.controller.manifests.serving import deployment_name
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod


@dataclass(frozen=True)
class PodPlan:
    """How a model's Triton pods change in this step."""

    handover: Handover | None
    replicas: Mapping[str, int]
    """The replicas of each part of a release, by name."""
    nominations: Sequence[tuple[Pod, str | None]] = ()
    """Pending pods, each with the value to set as its `status.nominatedNodeName`."""
    obstacle: ModelWait | Problem | None = None


def plan_pods(
    history: History,
    shares: Mapping[str, int],
    placements: Sequence[Placement],
    workload: Workload,
    snapshot: ModelSnapshot,
) -> PodPlan:
    """Plans the pods of `placements`: the deployed release's parts, and the last good release's while it must serve."""
    is_rolling_out = phase_of(history).is_rolling_out
    deployed = [placement for placement in placements if is_deployed(placement, history)]
    names = {placement: deployment_name(workload.model, placement.release) for placement in placements}
    replicas = _without_preempting(shares, placements, workload) if is_rolling_out else dict(shares)
    successors = {
        placement: find_successor(placement, own, shares[name], snapshot, is_withheld=replicas[name] <= len(own.live))
        for placement, name in names.items()
        if len((own := workload.of(placement.release)).placed) < shares[name]
    }
    blocked = [found for found in successors.values() if found and not room_is_coming(found, workload, snapshot)]
    abandoned, new = workload.without(*(placement.release for placement in placements)), workload.of(history.deployed)

    # The last good release gets no GPU that the deployed release is about to ask for.
    awaits_scheduler = not (all(successors.get(part, True) for part in deployed) or snapshot.refusals or new.refusal)
    is_busy = history.is_handing_over or workload.without(history.deployed).stopping or awaits_scheduler
    handover = history.handover
    obstacle: ModelWait | Problem | None = None
    if not is_rolling_out:
        obstacle = next(filter(None, (wait_for_all_pending(found, workload, snapshot) for found in blocked)), None)
    elif not (is_busy or workload.paused):
        handover, obstacle = next_handover(history, blocked, abandoned, workload, snapshot)

    # The pods of an abandoned release keep their GPUs from other tenants, until those are handed over.
    if is_busy or len(blocked) < len(successors) or handover != history.handover or workload.context.lacks_lookups:
        replicas |= {
            name: max(shares[name], len(abandoned.only({name}).placed))
            for name in map(workload.part_name, abandoned.deployments)
        }
    if workload.paused and history.last_good_before:
        replicas |= {name: new.only({name}).asked_replicas for name in map(workload.part_name, new.deployments)}
    if handover and handover.keep is not None and handover.deployment in replicas:
        replicas[handover.deployment] = min(replicas[handover.deployment], handover.keep)
    return PodPlan(handover, replicas, nominate(handover, deployed, placements, workload, snapshot), obstacle)


def _without_preempting(
    shares: Mapping[str, int], placements: Sequence[Placement], workload: Workload
) -> dict[str, int]:
    """Withholds surge pods that have a priority class and no free GPU, since they would preempt others' pods."""
    allowed, room = dict(shares), max(workload.replicas - len(workload.running), 0)
    for placement in placements:
        name, live = deployment_name(workload.model, placement.release), len(workload.of(placement.release).live)
        if placement.release.pod.priority_class_name and not placement.release.dra:
            free = sum(node.free_slots for node in placement.usable_nodes.values()) - len(workload.pending)
            allowed[name] = min(shares[name], live + max(room, free))
        room = max(room - max(allowed[name] - live, 0), 0)
    return allowed
