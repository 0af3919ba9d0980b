"""Shares the pods that a model should have among its releases."""

from collections.abc import Mapping

from enginefleet.api.model_status import History
from enginefleet.api.phases import Phase, needs_old_pods, phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.parts import split_replicas
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.canary import canary_replicas


def share_replicas(
    history: History, placements: Mapping[str, Placement], workload: Workload, limit: int | None
) -> dict[str, int]:
    """Returns the replicas of each part, by name. `limit` caps those of a release that is rolling out."""
    if not history.deployed:
        return {}
    phase, last_good = phase_of(history), history.last_good_before
    if phase is Phase.STABLE:
        old, new = {}, workload.replicas
    elif phase is Phase.CANARY and last_good:
        old = split_replicas(workload.replicas, placements[last_good.id], history, workload)
        new = canary_replicas(history, workload)
    elif workload.is_asleep:  # one pod shows whether the change is good, before a request depends on it
        old, new = {}, 1
    else:
        old, new = _rolling_update(history, placements, workload)
    new = new if limit is None else min(new, limit)
    deployed = split_replicas(new, placements[history.deployed.id], history, workload)
    return dict.fromkeys(workload.names, 0) | old | deployed


def _rolling_update(
    history: History, placements: Mapping[str, Placement], workload: Workload
) -> tuple[dict[str, int], int]:
    """Returns the old Deployments' replicas, and the deployed release's. One old pod goes for each proven new one."""
    replicas, new, old = workload.replicas, workload.of(history.deployed), workload.without(history.deployed)
    last_good = history.last_good_before if needs_old_pods(history) else None
    unreplaced, shares = max(replicas - len(new.proven), 0), {}
    # The last good release scales and replaces lost pods. An abandoned release keeps only pods that are still needed.
    gap = max(unreplaced - len(workload.of(last_good).available), 0)
    for name in sorted(workload.without(history.deployed, last_good).names):
        shares[name] = min(len(workload.only({name}).proven), gap)
        gap, unreplaced = gap - shares[name], unreplaced - shares[name]
    if last_good:
        shares |= split_replicas(unreplaced, placements[last_good.id], history, workload)
        unreplaced = 0

    established = max(history.proven_pods, len(new.proven) + unreplaced, 0 if old.available else len(new.available))
    surge = max(min(history.proven_pods, replicas // 4), 1)
    return shares, min(max(established + surge, len(new.placed)), replicas)
