"""Stops one old pod so that a new pod gets its GPU or quota, and follows that handover to its end.

If a new pod cannot be scheduled, one old pod is stopped to make room. No other stops until it is replaced.
"""

from collections.abc import Sequence
from datetime import timedelta

from enginefleet.api.model_status import Handover, History
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.pod_problems import unschedulable_problem
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait, lookup_wait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.canary import gpu_wait, may_take_a_gpu
from enginefleet.controller.decide.rollout.making_room.obstruction import Successor, blocking_pod
from enginefleet.controller.decide.rollout.making_room.stopping_pods import wait_for_all_pending, wait_for_stopping_pod
from enginefleet.controller.lookups import PodsOn
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role
from enginefleet.diagnosis import Failure, Reason

_ROOM_KEPT_FOR = timedelta(seconds=20)


def track_handover(history: History, workload: Workload) -> History:
    """Closes the handover once the freed room is taken or given up, and forgets it once the replica is back."""
    if not (handover := history.handover):
        return history
    if handover.keep is not None:
        old, now = workload.only({handover.deployment}), workload.context.now
        if len(old.live) <= handover.keep and not old.stopping:
            handover = handover.replace(freed_at=handover.freed_at or now)
        others = workload.only(workload.names - {handover.deployment})
        is_taken_over = any(pod.scheduled_at and pod.scheduled_at >= handover.since for pod in others.placed)
        is_called_off = handover.deployment in workload.names_of(history.deployed)
        freed_at = handover.freed_at
        if is_called_off or (freed_at and (is_taken_over or workload.context.has_passed(_ROOM_KEPT_FOR, freed_at))):
            handover = handover.replace(keep=None)
        return history.replace(handover=handover)
    last_good = workload.of(history.last_good_before)
    serving = len(last_good.available) + len(workload.without(history.last_good_before).proven)
    new = workload.of(history.deployed)
    is_replaced = serving >= min(handover.owed, workload.replicas) and not new.has_unproven_pods
    return history.replace(handover=None) if is_replaced or handover.retry != workload.model.retry_token else history


def gpu_taken_problem(history: History, workload: Workload) -> Problem | None:
    """Returns a problem if a GPU was freed for a new pod, and somebody else's pod took it."""
    handover = history.handover
    if not (handover and handover.freed_at and handover.node and not workload.of(history.deployed).has_unproven_pods):
        return None
    waiting = next((pod for pod in workload.of(history.deployed).pending if pod.unschedulable), None)
    others = (waiting and workload.context.look_up(PodsOn(handover.node))) or []
    newcomers = [pod for pod in others if pod.demands.gpus and pod.scheduled_at and pod.scheduled_at >= handover.since]
    ours = {pod.metadata.uid for pod in workload.pods}
    taker = next((pod for pod in newcomers if pod.metadata.uid not in ours and pod.role != Role.HOLDER), None)
    if not (waiting and taker):
        return None
    who = taker.named_for(workload.model.namespace)
    theirs, own = taker.demands.priority, waiting.demands.priority
    rank = f", of higher priority ({theirs} against {own})," if theirs > own else ""
    failure = Failure(
        Reason.GPU_TAKEN, f"{who}{rank} took the GPU freed on {handover.node}", [waiting.unschedulable or ""]
    )
    return Problem.from_failure(failure, Stage.SCHEDULE, Scope.MODEL)


def is_deployed(placement: Placement, history: History) -> bool:
    """Whether the placement is that of a part of the deployed release."""
    return history.deployed is not None and placement.release in history.deployed.parts


def next_handover(
    history: History, successors: Sequence[Successor], abandoned: Workload, workload: Workload, snapshot: ModelSnapshot
) -> tuple[Handover | None, ModelWait | Problem | None]:
    """Chooses an old pod to stop for one of the `successors`, or else returns what they wait for."""
    obstacle: ModelWait | Problem | None = None
    is_canary = phase_of(history) is Phase.CANARY
    for successor in successors:
        is_new = is_deployed(successor.placement, history)
        may_stop_serving_pod = is_new and (not is_canary or may_take_a_gpu(history, workload))
        idle = [pod for pod in abandoned.live if pod not in abandoned.proven]
        old = workload.without(history.deployed).live if may_stop_serving_pod else idle
        # Pods whose loss costs least come first: pending, then abandoned, then unready ones.
        old = sorted(old, key=lambda pod: (bool(pod.node), pod not in idle, pod.ready, not pod.complaints, pod.name))
        if not (pod := blocking_pod(successor, old, workload, snapshot)):
            wait = wait_for_all_pending(successor, workload, snapshot) or gate_wait([successor.pod], workload.context)
            if wait:
                obstacle = obstacle or wait
            elif may_stop_serving_pod and old and not workload.of(history.deployed).has_unproven_pods:
                obstacle = _no_room_problem(successor)
            elif is_canary and is_new:
                obstacle = gpu_wait(history, workload)
            continue
        costs_nothing = not pod.ready or (pod in idle and len(workload.available) > 1)
        coming = None if costs_nothing else wait_for_stopping_pod(successor, workload, snapshot)
        if workload.context.lacks_lookups:  # no pod stops on incomplete information
            break
        if not costs_nothing and (wait := coming or _why_not_stop(pod, history, workload)):
            obstacle = obstacle or wait
            continue
        own = workload.only({workload.part_name(pod.deployment)})
        earlier = history.handover.owed if history.handover else 0
        return Handover(
            deployment=workload.part_name(pod.deployment),
            pod=pod.name,
            node=pod.node,
            since=workload.context.now,
            # A ReplicaSet gives up pending pods first, then unready ones, and only then goes by deletion cost.
            keep=len(own.available if pod.ready else own.placed if pod.node else own.live) - 1,
            reserve=bool(pod.node) and not (successor.pod.name or successor.placement.release.dra),
            owed=earlier if pod in idle or not pod.node else max(earlier, len(workload.available) + (not pod.ready)),
            retry=workload.model.retry_token,
        ), None
    return history.handover, lookup_wait(workload.context) or obstacle


def _why_not_stop(pod: Pod, history: History, workload: Workload) -> ModelWait | None:
    """Returns what must happen before this serving pod may stop, such as that the last one is replaced."""
    spec, own = workload.model.spec, workload.only({workload.part_name(pod.deployment)})
    patience = timedelta(seconds=min(spec.rollout.progress_deadline_seconds, 3600))
    starting = [other.scheduled_at for other in own.placed if not (other.ready or other.complaints)]
    is_failing = history.pod_failure and not history.failed_rollout
    if (
        is_failing
        or workload.of(history.deployed).has_unproven_pods
        or any(at and not workload.context.has_passed(patience, at) for at in starting)
    ):
        return ModelWait(WaitReason.ROLLING_OUT, "pods that have started must first stay ready")
    if history.handover and history.handover.owed:
        served = min(history.handover.owed, workload.replicas)
        return ModelWait(
            WaitReason.REPLICA, f"{len(workload.available)} pods serve, where {served} did before one was stopped"
        )
    if len(workload.available) == 1 and phase_of(history) is Phase.CANARY:
        return ModelWait(WaitReason.CAPACITY, "no GPU is spare, and a canary needs one beside the only pod that serves")
    if len(workload.available) == 1 and not spec.rollout.allow_downtime:
        return ModelWait(WaitReason.DOWNTIME, "no GPU is spare, and stopping the only pod needs rollout.allowDowntime")
    return None


def _no_room_problem(successor: Successor) -> Problem:
    """Builds the problem for a new pod that stopping an old one would not help."""
    why = "the new pod would not be admitted even if an old one stopped"
    if successor.quota_refusal:
        return Problem.of(Reason.POD_REJECTED, f"{why}: {successor.quota_refusal}", Stage.LOAD, Scope.MODEL)
    return (
        unschedulable_problem(successor.pod, why)
        if successor.pod.name
        else Problem.of(Reason.UNSCHEDULABLE, why, Stage.SCHEDULE, Scope.MODEL)
    )
