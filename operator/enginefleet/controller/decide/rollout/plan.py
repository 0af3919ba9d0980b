"""Plans one step of a model's rollout, by five rules.

1. How many pods may stop is worked out from what serves now (`replicas`).
2. An old pod stops early only if it is what keeps a new pod from being scheduled (`making_room`).
3. A release is good once its pods have stayed ready, and it has one deadline for all of them (`progress`).
4. Every wait has a name. While a change waits, the serving release still scales and replaces lost pods (`deploy`).
5. A release that the spec no longer names gains no pod, unless it is the last good one (`superseded`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.model_status import FailureInfo, History, InterfaceChange, Release
from enginefleet.api.phases import needs_old_pods
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.common.waiting import ModelWait, lookup_wait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.comparison import PendingComparison
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout import superseded, transitions
from enginefleet.controller.decide.rollout.canary import too_many_errors
from enginefleet.controller.decide.rollout.deploy import ComparisonWait, Hold, deploy_target
from enginefleet.controller.decide.rollout.interface_change import interface_change, use_up_approval
from enginefleet.controller.decide.rollout.making_room.handover import gpu_taken_problem, track_handover
from enginefleet.controller.decide.rollout.making_room.plan import PodPlan, plan_pods
from enginefleet.controller.decide.rollout.pod_failures import pod_failures
from enginefleet.controller.decide.rollout.progress import track_progress
from enginefleet.controller.decide.rollout.replicas import share_replicas
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.snapshot import ModelSnapshot


@dataclass(frozen=True)
class RolloutPlan:
    """The rollout after this step."""

    history: History
    pod_plan: PodPlan
    target: Placement | None
    deployed: Placement | None
    obstacle: Hold | ModelWait | Problem | None
    """What keeps the target from being deployed, or its next pod from starting."""
    failing_pods: Sequence[FailureInfo]
    interface_change: InterfaceChange | None

    @property
    def comparison(self) -> PendingComparison | None:
        return self.obstacle.comparison if isinstance(self.obstacle, ComparisonWait) else None


def plan_rollout(
    history: History,
    target: Target,
    placements: Mapping[str, Placement],
    routers: Routers,
    workload: Workload,
    snapshot: ModelSnapshot,
) -> RolloutPlan:
    """Makes the transitions that are due, and then sets each Deployment's replicas. `placements` are by release ID."""

    def placement_of(release: Release | None) -> Placement | None:
        return placements[release.id] if release else None

    # The rollout under way goes on, completes or is rolled back.
    history = track_handover(history, workload)
    gpu_taken = gpu_taken_problem(history, workload)
    failures = pod_failures(placement_of(history.deployed), history, workload)
    history = track_progress(history, workload, failures, is_gpu_taken=bool(gpu_taken))
    if canary_failure := too_many_errors(history, routers):
        history = transitions.roll_back(history, canary_failure, workload)

    # The next rollout starts, or waits.
    wanted = placement_of(target.release)
    change = interface_change(wanted, history, placements, workload)
    history = use_up_approval(history, change, snapshot.model)
    if target.lacks_requests:
        held_by: Hold | ModelWait | None = lookup_wait(workload.context)
    else:
        history, held_by = deploy_target(history, wanted, placements, change, routers, workload)
    history = superseded.abandon(history, target, workload)
    workload = workload.with_history(history)

    # Each release gets its pods.
    deployed = placement_of(history.deployed)
    last_good = placement_of(history.last_good_before) if needs_old_pods(history) else None
    serving = [part for placement in (deployed, last_good) if placement for part in placement.parts]
    shares = share_replicas(history, placements, workload, superseded.pod_limit(history, target, workload))
    pod_plan = plan_pods(history, shares, serving, workload, snapshot) if serving else PodPlan(None, shares)

    remembered = [history.pod_failure] if history.pod_failure else []
    failures = pod_failures(deployed, history, workload) or remembered
    return RolloutPlan(
        history=history.replace(handover=pod_plan.handover),
        pod_plan=pod_plan,
        target=wanted,
        deployed=deployed,
        obstacle=held_by or gpu_taken or pod_plan.obstacle,
        failing_pods=failures + pod_failures(last_good, history, workload),
        interface_change=change,
    )
