"""How many pods each of a model's Deployments should have, worked out from what serves now."""

from collections.abc import Mapping, Sequence

from enginefleet.api.model_status import History
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.parts import split_replicas
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.canary import canary_replicas
from enginefleet.controller.manifests.serving import deployment_name


def share_replicas(
    history: History, placements: Mapping[str, Placement], workload: Workload, most: int | None
) -> dict[str, int]:
    """By Deployment. An old pod is given up only for a new one that has stayed ready.

    `most` limits the deployed release.
    """
    roll, replicas = history.roll, workload.replicas
    if not history.deployed:
        return {}
    leader, shares = placements[history.deployed.id], dict.fromkeys(workload.names, 0)
    if not roll:
        return shares | split_replicas(replicas, leader, history, workload)

    def for_leader(count: int) -> dict[str, int]:
        return split_replicas(count if most is None else min(count, most), leader, history, workload)

    if history.canary_percent is not None and history.last_good_before:
        shares |= split_replicas(replicas, placements[history.last_good_before.id], history, workload)
        return shares | for_leader(canary_replicas(history, workload))
    if workload.is_asleep:  # one pod shows whether the change is good, before a request depends on it
        return shares | for_leader(1)

    new, old = workload.of(history.deployed), workload.without(history.deployed)
    fallback = None if roll.alone else history.last_good_before
    owed = max(replicas - len(new.proven), 0)
    # The fallback scales and heals. A release that was given up only keeps what still serves.
    gap = max(owed - len(workload.of(fallback).available), 0)
    for name in sorted(workload.without(history.deployed, fallback).names):
        shares[name] = min(len(workload.only({name}).proven), gap)
        gap, owed = gap - shares[name], owed - shares[name]
    if fallback:
        shares, owed = shares | split_replicas(owed, placements[fallback.id], history, workload), 0

    established = max(roll.proven, len(new.proven) + owed, 0 if old.available else len(new.available))
    surge = max(min(roll.proven, replicas // 4), 1)
    return shares | for_leader(min(max(established + surge, len(new.placed)), replicas))


def without_preempting(
    shares: Mapping[str, int], placements: Sequence[Placement], workload: Workload
) -> dict[str, int]:
    """The scheduler would find an extra pod of some priority its GPU by stopping another team's pod."""
    allowed, room = dict(shares), max(workload.replicas - len(workload.running), 0)
    for placement in placements:
        name, live = deployment_name(workload.model, placement.release), len(workload.of(placement.release).live)
        if placement.release.pod.priority_class_name and not placement.release.dra:
            free = sum(node.free_slots for node in placement.usable_nodes.values()) - len(workload.pending)
            allowed[name] = min(shares[name], live + max(room, free))
        room = max(room - max(allowed[name] - live, 0), 0)
    return allowed
