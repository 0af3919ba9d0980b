"""Derives a model's `status.state`, and the reason and message of its conditions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from enginefleet.api.model_status import FailureInfo, History, ModelState
from enginefleet.api.phases import Phase, SleepPhase, phase_of, sleep_phase_of
from enginefleet.api.problem import Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout.canary import canary_status
from enginefleet.controller.decide.rollout.deploy import Hold
from enginefleet.controller.decide.status.decisions import Decisions

NEEDS_A_PERSON = (WaitReason.DOWNTIME, WaitReason.PAUSED)
_STATE_WHILE_WAITING = {
    WaitReason.FETCHING: ModelState.FETCHING,
    WaitReason.ROLLING_OUT: ModelState.ROLLING_OUT,
    WaitReason.COMPARISON: ModelState.ROLLING_OUT,
    WaitReason.STOPPING_POD: ModelState.ROLLING_OUT,
    WaitReason.ADMISSION: ModelState.ROLLING_OUT,
    WaitReason.GATE: ModelState.PENDING,
    WaitReason.LOOKUP: ModelState.PENDING,
    WaitReason.ROUTER: ModelState.ROLLING_OUT,
    WaitReason.OLD_ROUTERS: ModelState.ROLLING_OUT,
}


@dataclass(frozen=True)
class StateSummary:
    """A model's state, with the reason and message that its conditions share."""

    state: ModelState
    reason: str
    message: str
    ready: bool = False
    stalled: bool = False


def derive_state(
    decisions: Decisions, failures: Sequence[FailureInfo], wait: ModelWait | None, is_overdue: bool
) -> StateSummary:
    is_shut = decisions.traffic.door.admits_nobody
    available = 0 if is_shut else len(decisions.workload.available)
    failure = next(iter(failures), None)
    cause = f"{failure.gpu_class}: {failure.message}" if failure and failure.gpu_class else failure and failure.message
    can_answer = available or (decisions.workload.is_asleep and not is_shut)
    failed_state = ModelState.DEGRADED if can_answer else ModelState.FAILED

    if decisions.is_serving:
        serving = _serving(decisions.rollout.history, decisions.workload)
        if not failure:
            return replace(serving, message=f"{serving.message}; {wait.message}") if wait else serving
        return replace(serving, state=ModelState.DEGRADED, message=f"{serving.message}; {cause}")
    if isinstance(hold := decisions.rollout.obstacle, Hold):
        message = f"{hold.message}: {cause}" if cause else hold.message
        return StateSummary(failed_state, failure.reason if failure else hold.reason, message, stalled=True)
    if wait and is_overdue:
        state = ModelState.DEGRADED if available else ModelState.PENDING
        return StateSummary(state, wait.reason.value, wait.message, stalled=wait.reason in NEEDS_A_PERSON)
    if wait:
        is_rolling = decisions.rollout.target is decisions.rollout.deployed and wait.reason == WaitReason.REPLICA
        state = _STATE_WHILE_WAITING.get(wait.reason, ModelState.ROLLING_OUT if is_rolling else ModelState.BUILDING)
        return StateSummary(state, state.value, wait.message)
    if failure and cause:
        if failure.stage == Stage.SCHEDULE:  # an autoscaler or an administrator may bring nodes
            return StateSummary(ModelState.DEGRADED if available else ModelState.PENDING, failure.reason, cause)
        is_stalled = not (failure.transient or _may_still_progress(decisions, failures))
        return StateSummary(failed_state, failure.reason, cause, stalled=is_stalled)
    if phase_of(decisions.rollout.history) is not Phase.NOT_DEPLOYED:
        message = f"changes are held back; {available} of {decisions.workload.replicas} replicas are available"
        return StateSummary(ModelState.SUSPENDED, "Suspended", message)
    return StateSummary(ModelState.SUSPENDED, "Suspended", "nothing was rolled out before the model was suspended")


def _serving(history: History, workload: Workload) -> StateSummary:
    count = f"{len(workload.available)} of {workload.replicas} replicas are available"
    sleep = sleep_phase_of(history)
    if sleep is SleepPhase.ASLEEP:
        return StateSummary(ModelState.SLEEPING, "Sleeping", "it is idle, and the next request wakes it", ready=True)
    if sleep is SleepPhase.WAKING:
        return StateSummary(ModelState.SLEEPING, "Waking", f"a request has woken it; {count}", ready=True)
    if canary := canary_status(history, workload):
        old_pods = len(workload.of(history.last_good_before).available)
        message = (
            f"the canary has {canary.traffic_percent}% of the requests and {canary.available_replicas} of "
            f"{canary.replicas} pods, beside {old_pods} of the last good release"
        )
        return StateSummary(ModelState.CANARY, "Canary", message, ready=True)
    return StateSummary(ModelState.READY, "Serving", count, ready=True)


def _may_still_progress(decisions: Decisions, failures: Sequence[FailureInfo]) -> bool:
    """Whether the pods may become ready despite the failures.

    Flux and Argo CD give up on `Stalled`, so a GPU class that the pods can do without must not raise it.
    """
    rollout = decisions.rollout
    has_nodes = rollout.target is not None and rollout.target is rollout.deployed and bool(rollout.target.ready_nodes)
    only_engines = all(failure.gpu_class for failure in failures) and not rollout.failing_pods
    starting = any(not (pod.ready or pod.complaints) for pod in decisions.workload.placed)
    return (starting and not (rollout.history.pod_failure or decisions.snapshot.refusals)) or (
        has_nodes and only_engines
    )
