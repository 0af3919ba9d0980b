"""Decide which release the Deployment runs: start a roll, finish it, or take it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, History, Release, Roll, Setback
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Problem, Stage
from enginefleet.controller.decide.placement import Placement, resource_of
from enginefleet.controller.decide.workload import Workload
from enginefleet.diagnosis import Reason


@dataclass(frozen=True)
class Hold:
    """Why the pods do not run the target yet."""

    reason: str
    message: str
    needs_user: bool = False


@dataclass(frozen=True)
class RolloutState:
    history: History
    max_unavailable: int = 0
    hold: Hold | None = None


def decide_rollout(
    model: InferenceModel,
    target: Placement | None,
    current: Placement | None,
    workload: Workload,
    failures: Sequence[FailureInfo],
) -> RolloutState:
    history = model.status.history
    if history.failed_rollout and (not target or history.failed_rollout.attempt != _attempt(model, target.release)):
        history = history.replace(failed_rollout=None)
    if history.roll and current:
        history = _follow_roll(model, history, history.roll, current, workload, failures)

    hold = None
    if target and target.release != history.deployed:
        if history.failed_rollout:
            hold = Hold("RolledBack", "its pods failed, so the last good revision was restored", needs_user=True)
        elif not (hold := _reason_to_wait(model.spec.replicas, target, current, workload)):
            history = _start(history, target.release, workload)

    roll = history.roll
    if not (roll and roll.no_spare_gpu and history.deployed):
        return RolloutState(history, hold=hold)
    # Without a spare GPU, one pod must stop before its successor can start.
    before = min(roll.available_before, model.spec.replicas)
    floor = max(before - 1, 0) if before > 1 or model.spec.rollout.allow_downtime else before
    # A pod that holds a GPU without serving, as after a failed change, can make way at no cost.
    can_make_way = any(pod.node and not (pod.ready and pod.is_live) for pod in workload.running)
    if floor == before and workload.available and not (can_make_way or workload.of(history.deployed).available):
        message = "no GPU is spare, and stopping the only pod needs rollout.allowDowntime"
        history = history.replace(roll=roll.replace(no_spare_gpu=False))
        return RolloutState(history, hold=hold or Hold("WaitingForDowntime", message, needs_user=True))
    return RolloutState(history, model.spec.replicas - floor, hold)


def _start(history: History, release: Release, workload: Workload) -> History:
    return history.replace(deployed=release, roll=Roll(since=workload.now, available_before=len(workload.available)))


def _follow_roll(
    model: InferenceModel,
    history: History,
    roll: Roll,
    current: Placement,
    workload: Workload,
    failures: Sequence[FailureInfo],
) -> History:
    new = workload.of(current.release)
    is_whole = len(new.available) >= min(roll.available_before, model.spec.replicas)
    # A pod that has a node and is not ready may yet fail. One that has none only waits for a GPU.
    is_settled = is_whole or (not any(pod.node and not pod.ready for pod in new.live) and not _lingering(workload))
    if len(new.live) == len(workload.live) and is_settled and (new.available or model.spec.replicas == 0):
        good = history.last_good
        replaced = good and good.revision != current.release.revision
        previous = good.revision.name if good and replaced else history.previous_revision
        return history.replace(roll=None, last_good=current.release, previous_revision=previous)

    if history.last_good and history.last_good != current.release and _is_overdue(model, roll, new, workload):
        deadline = model.spec.rollout.progress_deadline_seconds
        unexplained = Problem.of(Reason.UNKNOWN, f"no new pod became ready in {deadline} seconds", Stage.LOAD)
        cause = next(iter(failures), FailureInfo(**dict(unexplained))).replace(transient=False)
        setback = Setback(attempt=_attempt(model, current.release), problem=cause)
        return _start(history, history.last_good, workload).replace(failed_rollout=setback)

    lack = "cannot allocate all claims" if current.release.dra else f"Insufficient {resource_of(current.release)}"
    out_of_gpus = any(lack in (pod.unschedulable or "") for pod in new.unschedulable)
    if out_of_gpus and not roll.no_spare_gpu and not current.working_sites:
        return history.replace(roll=roll.replace(no_spare_gpu=True))
    return history


def _lingering(workload: Workload) -> bool:
    """Whether a stopping pod still holds a GPU, on which a new one will then be tried."""
    return any(pod.metadata.deletion_timestamp for pod in workload.pods)


def _is_overdue(model: InferenceModel, roll: Roll, new: Workload, workload: Workload) -> bool:
    """The deadline runs from the last sign of life, so that a long but healthy roll is not undone."""
    starting = any(pod.node and not pod.ready for pod in new.live)
    short = len(workload.available) < min(roll.available_before, model.spec.replicas)
    steps = [pod.last_step for pod in new.live if pod.last_step and pod.node]
    steps += [pod.metadata.deletion_timestamp for pod in workload.pods if pod.metadata.deletion_timestamp]
    deadline = timedelta(seconds=model.spec.rollout.progress_deadline_seconds)
    return (starting or short) and workload.now > max([roll.since, *steps]) + deadline


def _reason_to_wait(replicas: int, target: Placement, current: Placement | None, workload: Workload) -> Hold | None:
    serving_sites = [current.sites[p.node] for p in workload.available if current and p.node in current.sites]
    serving_classes = {copy.gpu_class for site in serving_sites for copy in site.wanted}
    for name in sorted(serving_classes & target.classes.keys() - target.ready_classes):
        copies = target.classes[name]
        if any(copy.has_stalled or copy.gpus[0].problem for copy in copies):
            return Hold("RolloutHeld", f"the new revision fails on {name}, which serves now", needs_user=True)
        if not all(copy.skipped for copy in copies):
            return Hold("Building", f"waiting for the engine for {name}, which serves now")
    if not target.ready_sites:
        return Hold("Building", "no node holds the revision yet")
    capacity = sum(site.capacity for site in target.ready_sites)
    # Where the cluster is too small for all replicas, carrying those that run now must do.
    needed = replicas if target.working_sites else min(replicas, len(workload.available))
    if workload.available and capacity < needed:
        return Hold("Building", f"nodes with the new revision can carry {capacity} of {needed} replicas")
    return None


def _attempt(model: InferenceModel, release: Release) -> str:
    return fingerprint([release.id, model.retry_token])
