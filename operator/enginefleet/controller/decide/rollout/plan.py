"""One step of a model's rollout, by five rules.

1. How many pods may stop is worked out from what serves now (`replicas`).
2. An old pod makes way when it is what keeps its successor out, and only then (`obstruction`, `handover`).
3. A release is good once its pods have stayed ready, and the deadline is the release's (`rollout`).
4. Every wait has a name, and whatever a change waits for, the release that serves scales and heals.
5. A release that the spec no longer names gains no pod, unless it is the last good one (`superseded`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.model_status import FailureInfo, History, InterfaceChange, Release
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.common.waiting import ModelWait, for_lookups
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout import superseded
from enginefleet.controller.decide.rollout.canary import too_many_errors
from enginefleet.controller.decide.rollout.deploy import Hold, advance, follow, take_back
from enginefleet.controller.decide.rollout.interface_change import interface_change, use_up_approval
from enginefleet.controller.decide.rollout.making_room.handover import PodPlan, lost_gpu, make_way, review
from enginefleet.controller.decide.rollout.replicas import share_replicas
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.status.failures import load_failures
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.snapshot import ModelSnapshot


@dataclass(frozen=True)
class RolloutPlan:
    history: History
    pod_plan: PodPlan
    target: Placement | None
    deployed: Placement | None
    obstacle: Hold | ModelWait | Problem | None
    failing_pods: Sequence[FailureInfo]
    interface_change: InterfaceChange | None


def plan_rollout(
    history: History,
    target: Target,
    placements: Mapping[str, Placement],
    routers: Routers,
    workload: Workload,
    snapshot: ModelSnapshot,
) -> RolloutPlan:
    def placed(release: Release | None) -> Placement | None:
        return placements[release.id] if release else None

    def failures_of(release: Release | None) -> list[FailureInfo]:
        own = workload.of(release)
        is_short = len(workload.available) < workload.replicas
        is_unproven = bool(history.roll) and release == history.deployed != history.last_good and not own.proven
        return load_failures(own, placed(release), with_ended=is_unproven or (is_short and not history.roll))

    history = review(history, workload)
    taken = lost_gpu(history, workload)
    history = follow(history, workload, failures_of(history.deployed), is_gpu_taken=bool(taken))
    if verdict := too_many_errors(history, routers):
        history = take_back(history, verdict, workload)
    change = interface_change(placed(target.release), history, placements, workload)
    history = use_up_approval(history, change, snapshot.model)
    if target.lacks_requests:
        held_by: Hold | ModelWait | None = for_lookups(workload.context)
    else:
        history, held_by = advance(history, placed(target.release), placed(history.deployed), change, routers, workload)
    history = superseded.give_up(history, target, workload)
    workload = workload.with_history(history)

    fallback = history.last_good_before if history.roll and not history.roll.alone else None
    serving = [part for release in (history.deployed, fallback) if release for part in placements[release.id].parts]
    shares = share_replicas(history, placements, workload, superseded.most_pods(history, target, workload))
    moves = make_way(history, shares, serving, workload, snapshot) if serving else PodPlan(None, shares)
    remembered = [history.roll.failure] if history.roll and history.roll.failure else []
    return RolloutPlan(
        history=history.replace(handover=moves.handover),
        pod_plan=moves,
        target=placed(target.release),
        deployed=placed(history.deployed),
        obstacle=held_by or taken or moves.obstacle,
        failing_pods=(failures_of(history.deployed) or remembered) + failures_of(fallback),
        interface_change=change,
    )
