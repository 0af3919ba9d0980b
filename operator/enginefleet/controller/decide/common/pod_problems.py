"""Diagnoses one pod, from its status and its events."""

from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache

from enginefleet.api.model_status import Notice
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.scopes import with_default_scope
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.lookups import WarningsOf
from enginefleet.controller.views import Pod
from enginefleet.controller.views.pod import Crash
from enginefleet.diagnosis import Failure, Reason, diagnose_text
from enginefleet.diagnosis.evidence import excerpt

# A pod can be unschedulable for a moment merely because a holder pod is stopping or a PVC is being bound.
SCHEDULING_GRACE = timedelta(seconds=5)
_READ_EVENTS_AFTER = timedelta(seconds=15)
_CRASH_WARNING_DURATION = timedelta(hours=1)
_LAST_LINES = 4


def is_unschedulable(pod: Pod, context: PlanContext, grace: timedelta = SCHEDULING_GRACE) -> bool:
    """Whether the scheduler has found no node for the pod for at least `grace`."""
    return bool(pod.unschedulable and pod.scheduled_at and context.has_passed(grace, pod.scheduled_at))


def unschedulable_problem(pod: Pod, why: str | None = None) -> Problem:
    """Builds a problem from the scheduler's message, with `why` before it."""
    message = pod.unschedulable or ""
    failure = Failure(Reason.UNSCHEDULABLE, f"{why}: {message}" if why else message, [message[:1500]])
    return Problem.from_failure(failure, Stage.SCHEDULE, Scope.MODEL)


def reported_problem(of: Pod | Crash, stage: Stage) -> Problem | None:
    """Returns the problem that a pod's termination message or container statuses show."""
    message = of.termination_message
    if message and message.problem:
        return message.problem
    return _diagnosed("\n".join(of.complaints), stage, message.scope if message else None) if of.complaints else None


def recent_crashes(pods: Sequence[Pod], context: PlanContext) -> list[Notice]:
    """Returns a warning for the latest crash of each reason, since a restart hides the cause within seconds."""
    crashes = [(pod.last_crash, pod) for pod in pods if pod.last_crash]
    found = {}
    for crash, pod in sorted(crashes, key=lambda entry: (entry[0].at, entry[1].name)):
        if not context.has_passed(_CRASH_WARNING_DURATION, crash.at) and (cause := reported_problem(crash, Stage.LOAD)):
            proof = next((f": {line}" for line in cause.evidence if line not in cause.message), "")
            what = f"the pod {pod.name} on {pod.node} restarted at {crash.at:%H:%M:%S} UTC"
            found[cause.reason] = Notice(reason=cause.reason, message=f"{what}. {cause.message}{proof}. {cause.remedy}")
    return list(found.values())


def pod_problem(pod: Pod, context: PlanContext, stage: Stage) -> Problem | None:
    """Returns why a pod is not ready, if that is a failure and not just a start in progress."""
    if pod.ready or pod.metadata.deletion_timestamp:
        return None
    if is_unschedulable(pod, context):
        return unschedulable_problem(pod)
    if problem := reported_problem(pod, stage):
        return problem
    if (
        pod.node
        and pod.is_live
        and not pod.ip
        and context.has_passed(_READ_EVENTS_AFTER, pod.scheduled_at or context.now)
    ):
        return _problem_in_events(
            "\n".join(context.look_up(WarningsOf(pod.metadata.namespace, pod.metadata.uid)) or []), stage
        )
    return None


@lru_cache(maxsize=256)
def _diagnosed(log: str, stage: Stage, scope: Scope | None) -> Problem:
    problem, lines = with_default_scope(Problem.from_log(log, stage, scope)), log.strip().splitlines()
    if problem.reason == Reason.UNKNOWN and problem.evidence == lines[-1:]:  # an exit code alone explains nothing
        return problem.replace(evidence=[*map(excerpt, lines[-_LAST_LINES:])])
    return problem


@lru_cache(maxsize=256)
def _problem_in_events(events: str, stage: Stage) -> Problem | None:
    """Diagnoses a pod's Warning events. Those that name no cause, such as a missed startup probe, are ignored."""
    found = diagnose_text(events)
    names_cause = found and found.reason not in (Reason.UNKNOWN, Reason.PROBE_FAILED)
    return _diagnosed(events, stage, None) if names_cause else None
