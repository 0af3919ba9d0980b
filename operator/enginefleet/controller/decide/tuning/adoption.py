"""Decides when the settings that were found enter the target, and takes them out again if their rollout goes wrong.

Nobody asked for that rollout, so it starts only if it can cost no replica, and it never leaves the model failed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.model_status import Release
from enginefleet.api.problem import Stage
from enginefleet.api.tuning import ClassTuning, SearchResult, TunedSetting, TuningState
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.deploy import Hold
from enginefleet.controller.decide.rollout.plan import RolloutPlan

POSTPONEMENT = timedelta(hours=6)
_START_TIME = timedelta(minutes=2)  # in which a search that has an idle GPU starts
_LONGEST_CAUSE = 400


@dataclass(frozen=True)
class _Setback:
    cause: str
    blamed: frozenset[str] = frozenset()
    """The GPU classes whose settings are at fault. The others are tried again."""
    is_lasting: bool = False
    """Whether it would happen again at once, even without the blamed settings."""


def adopt(
    records: Sequence[ClassTuning], serving: Placement, is_search_due: bool, workload: Workload
) -> list[ClassTuning]:
    """Puts all settings that were found into the target together, so that they cost one rollout."""
    context, has_spare_gpu = workload.context, any(node.free_slots for node in serving.usable_nodes.values())
    is_searching = any(record.state is TuningState.SEARCHING and not record.result for record in records)

    def why_not_yet(record: ClassTuning) -> str | None:
        if record.postponed_at and not context.has_passed(POSTPONEMENT, record.postponed_at):
            return record.message
        if is_searching or (is_search_due and record.ended_at and not context.has_passed(_START_TIME, record.ended_at)):
            return f"{record.result}. It rolls out with the other classes' results"
        return None if has_spare_gpu else f"{record.result}. It rolls out once a GPU is free for a new pod"

    def adopted(record: ClassTuning) -> ClassTuning:
        if not record.is_unused:
            return record
        if why := why_not_yet(record):
            return record.replace(message=why)
        return record.replace(setting=record.result and record.result.winner, postponed_at=None)

    return [*map(adopted, records)]


def withdraw(
    records: Sequence[ClassTuning], rollout: RolloutPlan, placements: Mapping[str, Placement], workload: Workload
) -> list[ClassTuning]:
    """Goes back to the last good release's settings, if the new ones fail or hold the model up."""
    target, good = rollout.target, rollout.history.last_good
    if not (target and good and records):
        return list(records)
    proven = proven_settings(good, records[0].subject)
    # Without a result, a record's setting differs because of the user's edit.
    changed = frozenset(each.name for each in records if each.result and each.setting != proven.get(each.name))
    if not changed or not (setback := _setback(changed, rollout, target, placements[good.id], workload)):
        return list(records)
    cause = setback.cause[:_LONGEST_CAUSE]

    def withdrawn(record: ClassTuning) -> ClassTuning:
        record = record.replace(setting=proven.get(record.name))
        if record.name in setback.blamed:
            return record.replace(result=SearchResult(failed=True, message=f"its setting was withdrawn: {cause}"))
        if setback.is_lasting:
            message = (
                f"its rollout is tried again {POSTPONEMENT.seconds // 3600} hours after it was called off: {cause}"
            )
            return record.replace(postponed_at=workload.context.now.replace(microsecond=0), message=message)
        return record

    return [withdrawn(record) if record.name in changed else record for record in records]


def proven_settings(good: Release | None, subject: str) -> Mapping[str, TunedSetting]:
    return good.revision.tuned if good and good.tuning_subject == subject else {}


def _setback(
    changed: frozenset[str], rollout: RolloutPlan, target: Placement, good: Placement, workload: Workload
) -> _Setback | None:
    if setback := _engine_setback(changed, target, good):
        return setback
    is_only_change = _untuned(target.release) == _untuned(good.release)
    failed, hold = rollout.history.failed_rollout, rollout.obstacle if isinstance(rollout.obstacle, Hold) else None
    if failed and not is_only_change:  # the user's edit may be at fault, and is tried alone
        return _Setback(str(failed.problem))
    if failed:
        return _Setback(str(failed.problem), changed & {failed.problem.gpu_class} or changed)
    if not is_only_change:
        return None
    if hold:
        return _Setback(str(hold.cause or hold.message), changed)
    wait = _overdue_wait(rollout, workload)
    return _Setback(f"{wait.reason}: {wait.message}", is_lasting=True) if wait else None


def _engine_setback(changed: frozenset[str], target: Placement, good: Placement) -> _Setback | None:
    """Finds a tuned engine that fails on a node where the last good one works."""
    for name in sorted(changed):
        sound = {engine.node for engine in good.classes.get(name, []) if engine.is_ready}
        for engine in target.classes.get(name, []):
            problem = engine.problem
            if problem and problem.stage in (Stage.BUILD, Stage.VERIFY) and (engine.is_doomed or engine.node in sound):
                if problem.transient:
                    return _Setback(str(problem), is_lasting=True)
                return _Setback(str(problem), frozenset({name}))
    return None


def _overdue_wait(rollout: RolloutPlan, workload: Workload) -> ModelWait | None:
    """Returns the model's wait, if it is about to be reported as a failure. A pause is the user's own."""
    if isinstance(rollout.obstacle, ModelWait) and rollout.obstacle.reason is WaitReason.DOWNTIME:
        return rollout.obstacle
    waiting = workload.model.status.waiting
    if not waiting or (reason := WaitReason(waiting.reason)) is WaitReason.PAUSED:
        return None
    return ModelWait(reason, waiting.message) if workload.context.has_passed(reason.patience, waiting.since) else None


def _untuned(release: Release) -> str:
    return release.replace(revision=release.revision.untuned).id
