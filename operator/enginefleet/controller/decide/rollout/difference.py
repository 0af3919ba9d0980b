"""Keeps a canary from its first request until its difference is known, and for good if that is past the limit."""

from collections.abc import Mapping
from dataclasses import replace

from enginefleet.api.difference import CanaryDifference, Difference
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History, Release
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.comparison import PendingComparison, compare
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.diagnosis import Failure, Reason


def difference_of(release: Release, baseline: Release | None, history: History) -> CanaryDifference | None:
    """Returns the recorded difference, if it is between these two."""
    found = history.canary_difference
    return found if found and baseline and (found.release, found.baseline) == (release.name, baseline.name) else None


def limit_problem(found: CanaryDifference | None, model: InferenceModel) -> Problem | None:
    """Returns why `rollout.maxCanaryDifference` allows this release no requests, if it does not."""
    if not found or (limit := model.spec.rollout.max_canary_difference) is None:
        return None
    if found.is_past(limit):
        reason, verdict = Reason.CANARY_DIFFERS, f"differs from {found.baseline} by more than the limit of {limit:g}"
    elif found.not_compared:
        reason, verdict = Reason.CANARY_NOT_COMPARED, f"cannot be shown to be within {limit:g} of {found.baseline}"
    else:
        return None
    evidence = [found.summary, *([f"Run: {found.method}"] if found.method else [])]
    failure = Failure(reason, f"release {found.release} {verdict}: {found.summary}", evidence)
    return Problem.from_failure(failure, Stage.VERIFY, Scope.MODEL)


def is_current(found: CanaryDifference | None, model: InferenceModel) -> bool:
    """Whether there is a difference, and the retry annotation has not asked for it anew."""
    return found is not None and (found.retry or "") == model.retry_token


def measure(
    canary: Placement, baseline: Release, placements: Mapping[str, Placement], workload: Workload
) -> CanaryDifference | PendingComparison:
    """Returns the difference once it is known, or known to be unmeasurable.

    Without a limit it only informs, so the canary goes on when the wait has lasted too long. With one it waits on.
    """
    model, found = workload.model, compare(workload.model, canary, placements[baseline.id])
    if isinstance(found, PendingComparison):
        waiting, patience = model.status.waiting, WaitReason.COMPARISON.patience
        since = waiting.since if waiting and waiting.reason == WaitReason.COMPARISON else workload.context.now
        if model.spec.rollout.max_canary_difference is not None or not workload.context.has_passed(patience, since):
            subject = f"the canary gets no requests until its answers are compared with those of {baseline.name}"
            return replace(found, message=f"{subject}; {found.message}")
        found = Difference(not_compared=f"no result came in {patience.seconds // 60} minutes ({found.message})")
    names = {"release": canary.release.name, "baseline": baseline.name}
    return CanaryDifference(**dict(found), **names, retry=model.retry_token or None)
