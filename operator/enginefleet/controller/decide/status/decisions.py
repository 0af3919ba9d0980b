"""All that a plan has decided, and what follows from it: whether the model serves, what fails, what it waits for."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.model_status import FailureInfo
from enginefleet.api.problem import Problem
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common import waiting
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.placeholders import Placeholders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.deploy import Hold
from enginefleet.controller.decide.rollout.plan import RolloutPlan
from enginefleet.controller.decide.rollout.sleep import failed_wake, is_wake_overdue
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.source.state import SourceState
from enginefleet.controller.decide.status.failures import (
    engine_failures,
    failed_engines_in_service,
    in_order,
    lack_of_nodes,
    refused_pods,
)
from enginefleet.controller.decide.traffic.plan import TrafficPlan
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Role


@dataclass(frozen=True)
class Decisions:
    snapshot: ModelSnapshot
    source: SourceState
    target: Target
    placements: Sequence[Placement]
    workload: Workload
    rollout: RolloutPlan
    traffic: TrafficPlan
    placeholders: Placeholders
    network_policy: Desired | None

    @property
    def awaits_deleted_model(self) -> bool:
        """Whether a deleted model of this name has pods that may still answer on their open connections."""
        ends = (
            pod.metadata.deletion_timestamp for pod in self.workload.stopping if self.snapshot.is_of_deleted_model(pod)
        )
        return any(end and not self.workload.context.has_passed(timedelta(0), end) for end in ends)

    @property
    def is_serving(self) -> bool:
        """Whether what the spec asks for answers in full. A first release does before it has become good."""
        history, workload = self.rollout.history, self.workload
        is_deployed = self.target.release is not None and self.target.release == history.deployed
        if not (is_deployed and self.traffic.is_settled) or self.snapshot.refusals or self.awaits_deleted_model:
            return False
        own, roll = workload.of(history.deployed), history.roll
        is_excused = bool(history.sleep) and not is_wake_overdue(history, workload)
        if roll and history.canary_percent is not None:
            has_all = (own.proven and len(workload.available) >= workload.replicas) or not workload.replicas
            return bool(has_all or is_excused) and not roll.failure
        is_done = not roll or (roll.alone and not roll.failure)
        has_all = len(own.available) >= workload.replicas or is_excused
        return is_done and has_all and not workload.without(history.deployed).live


def failures_in(situation: Decisions) -> list[FailureInfo]:
    rollout, workload, history = situation.rollout, situation.workload, situation.rollout.history
    whole_model = [
        situation.target.problem,
        situation.source.problem,
        failed_wake(history, workload),
        *situation.snapshot.refusals,
        history.failed_rollout.problem if history.failed_rollout else None,
        rollout.obstacle if isinstance(rollout.obstacle, Problem) else None,
        rollout.obstacle.cause if isinstance(rollout.obstacle, Hold) else None,
        refused_pods(history, workload),
    ]
    by_class = [failure for placement in situation.placements for failure in engine_failures(placement)]
    is_gpu_coming = isinstance(rollout.obstacle, ModelWait) and rollout.obstacle.reason == WaitReason.STOPPING_POD
    no_nodes = None if is_gpu_coming else lack_of_nodes(rollout.target, history, workload, situation.snapshot.fleet)
    in_service = failed_engines_in_service(rollout.target, history)
    return in_order(whole_model, [*by_class, *in_service, *rollout.failing_pods], no_nodes)


def wait_in(situation: Decisions, failures: Sequence[FailureInfo]) -> ModelWait | None:
    """Whatever is neither served nor failed waits for something."""
    rollout, target, workload = situation.rollout, situation.rollout.target, situation.workload
    obstacle = rollout.obstacle
    if isinstance(obstacle, ModelWait) and obstacle.reason not in (WaitReason.BUILDING, WaitReason.ROLLING_OUT):
        return obstacle
    if not (situation.is_serving or isinstance(obstacle, Hold)):
        pods = [*workload.pending, *situation.snapshot.pods(Role.SOURCE)]
        if held := gate_wait(pods, workload.context) or waiting.for_lookups(workload.context):
            return held
    is_working = bool(target and target.working_nodes) and not situation.snapshot.refusals
    is_all_that_lacks = not (situation.traffic.is_settled or failures) and len(workload.available) >= workload.replicas
    if situation.traffic.wait and (situation.is_serving or is_all_that_lacks):
        return situation.traffic.wait
    if situation.is_serving or isinstance(obstacle, Hold) or (failures and not is_working):
        return None
    if not target:
        return None if workload.model.spec.suspend else waiting.fetching(situation.source.progress)
    count = f"{len(workload.available)} of {workload.replicas} replicas are available"
    own = workload.of(target.release)
    is_held_up = target is not rollout.deployed or own.pending or not (own.placed and rollout.history.roll)
    if is_working and is_held_up:
        wanted = sum(bool(node.wanted) for node in target.nodes.values())
        return waiting.for_engines(target, f"{len(target.ready_nodes)} of {wanted} nodes hold the revision; {count}")
    if isinstance(obstacle, ModelWait) and obstacle.reason == WaitReason.BUILDING:
        return waiting.for_engines(target, obstacle.message)
    if failures or workload.model.spec.suspend:
        return None
    if situation.awaits_deleted_model:
        return ModelWait(WaitReason.ROLLING_OUT, f"{count}; the pods of a deleted model of this name are stopping")
    is_replacing = rollout.history.roll and not rollout.history.roll.alone
    progress = f"; {len(workload.of(target.release).proven)} new pods have stayed ready" if is_replacing else ""
    return ModelWait(WaitReason.ROLLING_OUT, count + progress)
