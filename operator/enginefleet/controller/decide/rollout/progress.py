"""Follows a rollout's new pods, until the release is good or its progress deadline has passed."""

from collections.abc import Sequence
from datetime import timedelta

from enginefleet.api.model_status import FailureInfo, History, RolloutProgress
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.controller.decide.common.pod_problems import unschedulable_problem
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout import transitions
from enginefleet.diagnosis import Reason

_LONGEST_DEADLINE_SECONDS = 2**31 - 1  # a model stored by 0.1.0 may have a larger one


def track_progress(
    history: History, workload: Workload, failures: Sequence[FailureInfo], *, is_gpu_taken: bool
) -> History:
    """Completes the rollout, rolls it back, or records its progress. `failures` are those of the new pods."""
    if not (progress := history.roll):
        return history
    is_canary = phase_of(history) is Phase.CANARY
    new, old = workload.of(history.deployed), workload.without(history.deployed)
    if len(new.proven) > progress.proven:
        # One more pod has stayed ready. That restarts the deadline, and replaces the pod that was stopped for it.
        progress = RolloutProgress(proven=len(new.proven), alone=progress.alone)
        history = history.replace(handover=history.handover if history.is_handing_over else None)
    if _has_replaced_all(history, new, old) and not is_canary:
        return transitions.complete(history)
    if not (workload.wanted_replicas or is_canary):
        return transitions.scale_to_zero(history)

    progress = progress.replace(failure=next(iter(failures), progress.failure))
    is_trying_pods = bool(progress.failure or new.has_unproven_pods)
    is_excused = is_gpu_taken or (is_canary and bool(progress.proven or not workload.replicas))
    if workload.paused or (is_excused and not is_trying_pods):
        progress = progress.replace(since=None)
    elif not progress.since and (is_trying_pods or (history.handover and history.handover.freed_at)):
        progress = progress.replace(since=workload.context.now)

    if history.last_good_before and not history.failed_rollout and _is_overdue(progress, new):
        return transitions.roll_back(history, _why_overdue(progress, new), workload)
    return history.replace(roll=progress)


def _has_replaced_all(history: History, new: Workload, old: Workload) -> bool:
    """Whether only new pods serve, and all stayed ready. Pods that lack a GPU count only if one is about to be free."""
    has_all = len(new.proven) >= new.replicas
    has_all_that_fit = not (new.has_unproven_pods or old.stopping or history.is_handing_over)
    return bool(new.proven) and not old.placed and (has_all or has_all_that_fit)


def _is_overdue(progress: RolloutProgress, new: Workload) -> bool:
    seconds = min(new.model.spec.rollout.progress_deadline_seconds, _LONGEST_DEADLINE_SECONDS)
    since, deadline = progress.since, timedelta(seconds=seconds)
    if not (since and new.context.has_passed(deadline, since)):
        return False
    # A pod that became ready before the deadline gets the rest of `minReadySeconds`.
    return not any(pod.ready_at and pod.ready_at - since <= deadline for pod in new.available if pod not in new.proven)


def _why_overdue(progress: RolloutProgress, new: Workload) -> FailureInfo:
    if progress.failure:
        return progress.failure.replace(transient=False)
    if waiting := next((pod for pod in new.pending if pod.unschedulable), None):
        cause = unschedulable_problem(waiting)
    elif gate := gate_wait(new.pending, new.context):
        cause = gate.reason.overdue(gate.message)
    elif new.refusal:
        cause = Problem.of(Reason.POD_REJECTED, new.refusal, Stage.LOAD, Scope.MODEL)
    else:
        message = f"no new pod became and stayed ready in {new.model.spec.rollout.progress_deadline_seconds} seconds"
        cause = Problem.of(Reason.PROBE_FAILED, message, Stage.LOAD, Scope.MODEL)
    return FailureInfo(**dict(cause)).replace(transient=False)
