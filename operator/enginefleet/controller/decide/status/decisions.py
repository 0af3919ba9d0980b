"""What the steps of a plan have decided, gathered for the status."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.phases import Phase, SleepPhase, needs_old_pods, phase_of, sleep_phase_of
from enginefleet.api.tuning import ClassTuning
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.placeholders import Placeholders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.plan import RolloutPlan
from enginefleet.controller.decide.rollout.sleep import is_wake_overdue
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.scaling.state import Scaling
from enginefleet.controller.decide.sharing.steering import Steering
from enginefleet.controller.decide.source.state import SourceState
from enginefleet.controller.decide.traffic.plan import TrafficPlan
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.snapshot import ModelSnapshot


@dataclass(frozen=True)
class Decisions:
    """The results of a plan's steps, from which the status is derived."""

    snapshot: ModelSnapshot
    source: SourceState
    target: Target
    placements: Sequence[Placement]
    workload: Workload
    scaling: Scaling
    rollout: RolloutPlan
    traffic: TrafficPlan
    placeholders: Placeholders
    network_policies: Sequence[Desired]
    steering: Steering
    routers: Routers
    tuning: Sequence[ClassTuning]

    @property
    def awaits_deleted_model(self) -> bool:
        """Whether a deleted model of this name has pods that may still answer on their open connections."""
        ends = (
            pod.metadata.deletion_timestamp for pod in self.workload.stopping if self.snapshot.is_of_deleted_model(pod)
        )
        return any(end and not self.workload.context.has_passed(timedelta(0), end) for end in ends)

    @property
    def is_serving(self) -> bool:
        """Whether all that the spec asks for serves. A `Starting` release does so before it has become good."""
        history, workload = self.rollout.history, self.workload
        is_deployed = self.target.release is not None and self.target.release == history.deployed
        if not (is_deployed and self.traffic.is_settled) or self.snapshot.refusals or self.awaits_deleted_model:
            return False
        own = workload.of(history.deployed)
        is_sleeping = sleep_phase_of(history) is not SleepPhase.AWAKE and not is_wake_overdue(history, workload)
        if phase_of(history) is Phase.CANARY:
            has_all = (own.proven and len(workload.available) >= workload.needed_replicas) or not workload.replicas
            return bool(has_all or is_sleeping) and not history.pod_failure
        is_done = not (needs_old_pods(history) or history.pod_failure)
        has_all = len(own.available) >= workload.needed_replicas or is_sleeping
        return is_done and has_all and not workload.without(history.deployed).live
