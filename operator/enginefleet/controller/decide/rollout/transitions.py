"""Moves a model from one phase of its rollout to the next. `api/phases.py` lists the phases and transitions.

The other modules decide when a transition is due, and call one of these functions to record it in the history.
"""

from enginefleet.api.model_status import FailedAttempt, FailureInfo, History, Release, RolloutProgress
from enginefleet.api.names import REFETCH_ANNOTATION, RETRY_ANNOTATION
from enginefleet.api.phases import Phase, needs_old_pods, phase_of
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.revision import Revision
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout.target import attempt_id

_FETCH_AGAIN = f"If you change the files at storageUri, set the annotation {REFETCH_ANNOTATION} to a new value."
_TRY_AGAIN = f"To try the same spec and files again, set the annotation {RETRY_ANNOTATION} to a new value."


def deploy(history: History, release: Release, workload: Workload) -> History:
    """Starts a rollout. If the previous release serves alone, though not good yet, a rollback returns to it."""
    is_only_release = phase_of(history).is_rolling_out and not needs_old_pods(history)
    if is_only_release and workload.of(history.deployed).available:
        history = history.replace(outgoing=history.deployed)
    return _switch_to(release, history, workload)


def deploy_canary(history: History, release: Release, percent: int, workload: Workload) -> History:
    """Starts a release as a `Canary`, or as an ordinary rollout if there is no release to run it beside."""
    history = deploy(history, release, workload)
    return history.replace(canary_percent=percent, roll=RolloutProgress()) if history.last_good_before else history


def promote(history: History) -> History:
    """Lets a canary go on to replace the old pods."""
    return history.replace(canary_percent=None)


def scale_to_zero(history: History) -> History:
    """Resets a rollout's progress: with no replicas no old pod has to serve, and no new one can be proven."""
    return history.replace(roll=RolloutProgress(alone=True))


def complete(history: History) -> History:
    """Records the deployed release as good, which makes the model `Stable`."""
    good, previous = history.last_good, history.previous_revision
    # Tuning follows each edit, and must not push out the revision before that edit.
    if good and history.deployed and _differ_beyond_tuning(good.revision, history.deployed.revision):
        previous = good.revision.name
    return history.replace(roll=None, last_good=history.deployed, outgoing=None, previous_revision=previous)


def restore_last_good(history: History, workload: Workload) -> History:
    """Abandons the deployed release, and deploys the last good one again."""
    assert history.last_good_before
    return _switch_to(history.last_good_before, history, workload)


def roll_back(history: History, cause: Problem, workload: Workload) -> History:
    """Restores the last good release, and records the failure so that the same rollout is not tried again."""
    assert history.deployed
    remedy = cause.remedy
    if cause.stage is Stage.LOAD and REFETCH_ANNOTATION not in remedy:  # a retry fetches nothing
        remedy += f" {_FETCH_AGAIN}"
    if RETRY_ANNOTATION not in remedy:
        remedy += f" {_TRY_AGAIN}"
    problem = FailureInfo(**dict(cause)).replace(remedy=remedy)
    failed = FailedAttempt(attempt=attempt_id(workload.model, history.deployed), problem=problem)
    return restore_last_good(history, workload).replace(failed_rollout=failed)


def _differ_beyond_tuning(one: Revision, other: Revision) -> bool:
    return one.untuned != other.untuned if one.tuned != other.tuned else one != other


def _switch_to(release: Release, history: History, workload: Workload) -> History:
    canary_parts = history.deployed.parts if history.deployed and phase_of(history) is Phase.CANARY else []
    withdrawn = {*history.withdrawn, *(part.name for part in canary_parts)} - {part.name for part in release.parts}
    history = history.replace(
        deployed=release,
        outgoing=None if history.outgoing == release else history.outgoing,
        canary_percent=None,
        withdrawn=sorted(withdrawn),
    )
    has_old_pods = workload.without(release).available or workload.of(history.last_good_before).names
    # A GPU that was freed for the previous release must not start this release's deadline.
    handover = history.handover
    handover = handover.replace(freed_at=None) if handover and not handover.is_open else handover
    progress = RolloutProgress(proven=len(workload.of(release).proven), alone=not has_old_pods)
    return history.replace(roll=progress, handover=handover)
