"""When an idle model gives up its GPUs, and when it takes them back."""

from datetime import timedelta

from enginefleet.api.model_status import History, Sleep
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.diagnosis import Failure, Reason

_ASK_AGAIN = timedelta(seconds=10)


def follow_use(history: History, routers: Routers, workload: Workload) -> History:
    spec, sleep, now = workload.model.spec, history.sleep, workload.context.now
    if not (spec.sleep_after_seconds and spec.replicas):
        return history.replace(sleep=None)
    if not sleep:
        is_idle = _is_settled(history, workload) and _is_idle(routers, workload, spec.sleep_after_seconds)
        return history.replace(sleep=Sleep(since=now)) if is_idle else history
    if not sleep.woken_at:
        # A pod that was already stopping may have answered, so that nothing had to be held.
        is_called = routers.counters.held or routers.counters.used_within((now - sleep.since).total_seconds())
        is_unheard = not routers.ready or routers.silent  # no request could wake it
        return history.replace(sleep=sleep.replace(woken_at=now)) if is_called or is_unheard else history
    available = len(workload.available)
    is_awake = available >= spec.replicas or (available and is_wake_overdue(history, workload))
    return history.replace(sleep=None) if is_awake else history


def is_wake_overdue(history: History, workload: Workload) -> bool:
    woken_at = history.sleep.woken_at if history.sleep else None
    timeout = timedelta(seconds=workload.model.spec.router_settings.wake_timeout_seconds)
    return woken_at is not None and workload.context.has_passed(timeout, woken_at)


def failed_wake(history: History, workload: Workload) -> Problem | None:
    """The model goes on asking for its GPUs, so that a later request finds a pod."""
    if not is_wake_overdue(history, workload):
        return None
    verdicts = [pod.unschedulable for pod in workload.pending if pod.unschedulable]
    why = next(iter(verdicts), None) or workload.refusal or "its pods are not ready"
    seconds = workload.model.spec.router_settings.wake_timeout_seconds
    failure = Failure(Reason.WAKE_TIMED_OUT, f"no pod answered within {seconds} s of a request: {why}", [why[:1500]])
    return Problem.from_failure(failure, Stage.LOAD, Scope.MODEL)


def _is_settled(history: History, workload: Workload) -> bool:
    """A rollout needs its pods, to learn whether they are good."""
    is_rolling = history.roll and (history.canary_percent is None or not history.roll.proven or history.roll.failure)
    return bool(workload.available) and not (is_rolling or history.is_handing_over or workload.has_unproven_pods)


def _is_idle(routers: Routers, workload: Workload, seconds: int) -> bool:
    context, span = workload.context, timedelta(seconds=seconds)
    first_ready = min(pod.ready_at or context.now for pod in workload.available)
    if not (routers.are_in_front and routers.ready and context.has_passed(span, first_ready)):
        return False
    left = span - timedelta(seconds=routers.counters.idle_seconds)
    if routers.silent or left > timedelta(0):
        context.run_again_in(_ASK_AGAIN if routers.silent else max(left, timedelta(seconds=2)))
        return False
    return True
