"""Decides when an idle model gives up its GPUs, and when it asks for them again."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from enginefleet.api.model_status import History, Sleep
from enginefleet.api.phases import Phase, SleepPhase, phase_of, sleep_phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.snapshot import Sleeper
from enginefleet.diagnosis import Failure, Reason

_RETRY_UNREACHABLE_AFTER = timedelta(seconds=10)
_CLOCK_JITTER = timedelta(seconds=3)  # between two readings of one idle time


def sleep_or_wake(history: History, routers: Routers, others: Sequence[Sleeper], workload: Workload) -> History:
    """Makes the transition of `SLEEP_TRANSITIONS` that is due, if any."""
    idle_seconds, sleep, now = workload.model.spec.sleep_after_seconds, history.sleep, workload.context.now
    if not (idle_seconds and workload.wanted_replicas):
        return history.replace(sleep=None)
    match sleep_phase_of(history):
        case SleepPhase.AWAKE if _may_sleep(history, workload) and _is_idle(routers, workload, idle_seconds):
            return history.replace(sleep=Sleep(since=now))
        case SleepPhase.AWAKE if waking := _needs_its_room(others, history, routers, workload):
            return history.replace(sleep=Sleep(since=now, made_room_for=waking))
        case SleepPhase.ASLEEP if sleep and _must_wake(routers, now - sleep.since, workload):
            return history.replace(sleep=sleep.replace(woken_at=now))
        case SleepPhase.WAKING if _has_woken(history, workload):
            return history.replace(sleep=None)
    return history


def as_sleeper(history: History, routers: Routers, workload: Workload) -> Sleeper | None:
    """Returns what the namespace's other models need to know, if the model may sleep."""
    if not (workload.model.spec.sleep_after_seconds and workload.wanted_replicas):
        return None
    pods = [pod for pod in workload.running if pod.node]
    return Sleeper(workload.model.short_name, pods, workload.is_asleep, _idle_since(history, routers, workload))


def is_wake_overdue(history: History, workload: Workload) -> bool:
    woken_at = history.sleep.woken_at if history.sleep else None
    timeout = timedelta(seconds=workload.model.spec.router_settings.wake_timeout_seconds)
    return woken_at is not None and workload.context.has_passed(timeout, woken_at)


def wake_problem(history: History, workload: Workload) -> Problem | None:
    """Reports a wake that timed out. The model goes on asking for its GPUs, so that a later request finds a pod."""
    if not is_wake_overdue(history, workload):
        return None
    unschedulable = (pod.unschedulable for pod in workload.pending if pod.unschedulable)
    why = next(unschedulable, None) or workload.refusal or "its pods are not ready"
    seconds = workload.model.spec.router_settings.wake_timeout_seconds
    failure = Failure(Reason.WAKE_TIMED_OUT, f"no pod answered within {seconds} s of a request: {why}", [why[:1500]])
    return Problem.from_failure(failure, Stage.LOAD, Scope.MODEL)


def _may_sleep(history: History, workload: Workload) -> bool:
    """Whether no rollout needs its pods to learn if they are good. A canary that has stayed ready does not."""
    phase = phase_of(history)
    is_sound_canary = phase is Phase.CANARY and history.proven_pods and not history.pod_failure
    needs_pods = phase.is_rolling_out and not is_sound_canary
    return bool(workload.available) and not (needs_pods or history.is_handing_over or workload.has_unproven_pods)


def _idle_since(history: History, routers: Routers, workload: Workload) -> datetime | None:
    now = workload.context.now
    if history.sleep or not (_may_sleep(history, workload) and routers.are_in_front and routers.ready):
        return None
    first_ready = min(pod.ready_at or now for pod in workload.available)
    return None if routers.silent else max(first_ready, now - timedelta(seconds=int(routers.counters.idle_seconds)))


def _needs_its_room(others: Sequence[Sleeper], history: History, routers: Routers, workload: Workload) -> str | None:
    """Names a waking model that has chosen this one, unless a request has come since the time that it went by."""
    name = workload.model.short_name
    if not (asking := [other for other in others if name in other.asks]):
        return None
    since = _idle_since(history, routers, workload)
    return next((other.name for other in asking if since and since <= other.asks[name] + _CLOCK_JITTER), None)


def _is_idle(routers: Routers, workload: Workload, seconds: int) -> bool:
    context, span = workload.context, timedelta(seconds=seconds)
    first_ready = min(pod.ready_at or context.now for pod in workload.available)
    if not (routers.are_in_front and routers.ready and context.has_passed(span, first_ready)):
        return False
    left = span - timedelta(seconds=routers.counters.idle_seconds)
    if routers.silent or left > timedelta(0):
        context.run_again_in(_RETRY_UNREACHABLE_AFTER if routers.silent else max(left, timedelta(seconds=2)))
        return False
    return True


def _must_wake(routers: Routers, asleep_for: timedelta, workload: Workload) -> bool:
    # A pod that was already stopping may have answered the request, so that no router had to hold it.
    has_request = routers.counters.held or routers.counters.used_within(asleep_for.total_seconds())
    # With tokens or TLS, no request can come without a router.
    would_miss_requests = routers.silent or not (routers.ready or workload.model.spec.access.is_guarded)
    return bool(has_request or would_miss_requests)


def _has_woken(history: History, workload: Workload) -> bool:
    available = len(workload.available)
    return available >= workload.model.spec.least_replicas or (available > 0 and is_wake_overdue(history, workload))
