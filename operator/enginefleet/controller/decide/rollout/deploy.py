"""Decide which release is deployed: start a roll, follow it, and call it good or take it back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.model_status import FailedAttempt, FailureInfo, History, InterfaceChange, Release, RolloutProgress
from enginefleet.api.names import REFETCH_ANNOTATION, RETRY_ANNOTATION
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.pod_problems import unschedulable_problem
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout import canary
from enginefleet.controller.decide.rollout.interface_change import as_problem
from enginefleet.controller.decide.rollout.target import attempt_at
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.diagnosis import Reason

ROLLED_BACK, HELD = "RolledBack", "RolloutHeld"
_FETCH_AGAIN = f"If you change the files at storageUri, set the annotation {REFETCH_ANNOTATION} to a new value."
_TRY_AGAIN = f"To try the same spec and files again, set the annotation {RETRY_ANNOTATION} to a new value."
_LONGEST_DEADLINE_SECONDS = 2**31 - 1  # 0.1.0 stored larger ones


@dataclass(frozen=True)
class Hold:
    """Why the target will not be deployed until a person acts."""

    reason: str
    message: str
    cause: Problem | None = None


def follow(history: History, workload: Workload, failures: Sequence[FailureInfo], is_gpu_taken: bool) -> History:
    """`failures` are those of the deployed release's pods."""
    if not (roll := history.roll):
        return history
    new, old = workload.of(history.deployed), workload.without(history.deployed)
    if len(new.proven) > roll.proven:
        roll = RolloutProgress(proven=len(new.proven), alone=roll.alone)
        # The pod that made way has its successor.
        history = history.replace(handover=history.handover if history.is_handing_over else None)
    if _is_good(history, new, old):
        good, revision = history.last_good, history.deployed and history.deployed.revision
        previous = good.revision.name if good and good.revision != revision else history.previous_revision
        return history.replace(roll=None, last_good=history.deployed, outgoing=None, previous_revision=previous)

    roll = roll.replace(failure=next(iter(failures), roll.failure))
    is_canary = history.canary_percent is not None
    is_blameless = is_gpu_taken or (is_canary and bool(roll.proven or not workload.replicas))
    if not (workload.model.spec.replicas or is_canary):
        roll = RolloutProgress(alone=True)
    elif workload.paused or (is_blameless and not (roll.failure or new.has_unproven_pods)):
        roll = roll.replace(since=None)
    elif not roll.since and (roll.failure or new.has_unproven_pods or (history.handover and history.handover.freed_at)):
        roll = roll.replace(since=workload.context.now)

    if history.last_good_before and not history.failed_rollout and _is_overdue(roll, new):
        return take_back(history, _cause(roll, new), workload)
    return history.replace(roll=roll)


def take_back(history: History, cause: Problem, workload: Workload) -> History:
    assert history.deployed
    assert history.last_good_before
    remedy = cause.remedy
    if cause.stage is Stage.LOAD and REFETCH_ANNOTATION not in remedy:  # a retry fetches nothing
        remedy += f" {_FETCH_AGAIN}"
    if RETRY_ANNOTATION not in remedy:
        remedy += f" {_TRY_AGAIN}"
    problem = FailureInfo(**dict(cause)).replace(remedy=remedy)
    setback = FailedAttempt(attempt=attempt_at(workload.model, history.deployed), problem=problem)
    return start(history, history.last_good_before, workload, undoing=True).replace(failed_rollout=setback)


def advance(
    history: History,
    target: Placement | None,
    current: Placement | None,
    change: InterfaceChange | None,
    routers: Routers,
    workload: Workload,
) -> tuple[History, Hold | ModelWait | None]:
    """Deploy the target, unless something stands in the way."""
    failed = history.failed_rollout
    if failed and not (target and failed.attempt == attempt_at(workload.model, target.release)):
        history = history.replace(failed_rollout=None)
    if workload.paused:
        return history, ModelWait(WaitReason.PAUSED, f"the Deployment {workload.paused} is paused")
    if not target or target.release == history.deployed:
        return history, None
    if history.failed_rollout:
        return history, Hold(ROLLED_BACK, "its pods failed, so the last good revision was restored")
    if change and change.approve_command:
        return history, Hold(HELD, "the change is held until it is approved", as_problem(change))
    if obstacle := _obstacle(target, current, workload):
        return history, obstacle
    if not canary.would_be_canary(target.release, history, workload.model.spec):
        return start(history, target.release, workload), None
    if wait := canary.why_not_yet(history, routers, workload):
        return history, wait
    history = start(history, target.release, workload)
    percent = canary.asked_percent(workload.model.spec) if history.last_good_before else None
    return (history if percent is None else history.replace(canary_percent=percent, roll=RolloutProgress())), None


def start(history: History, release: Release, workload: Workload, *, undoing: bool = False) -> History:
    served_alone = history.roll and history.roll.alone and workload.of(history.deployed).available and not undoing
    outgoing = history.deployed if served_alone else history.outgoing
    former = history.deployed.parts if history.deployed and history.canary_percent is not None else []
    withdrawn = {*history.withdrawn, *(part.id for part in former)} - {part.id for part in release.parts}
    history = history.replace(
        deployed=release,
        outgoing=None if outgoing == release else outgoing,
        canary_percent=None,
        withdrawn=sorted(withdrawn),
    )
    is_alone = not workload.without(release).available and not (
        history.last_good_before and workload.of(history.last_good_before).names
    )
    # The deadline of this release must not start with the place that was made for the last.
    handover = history.handover
    handover = handover.replace(freed_at=None) if handover and not handover.is_open else handover
    return history.replace(
        roll=RolloutProgress(proven=len(workload.of(release).proven), alone=is_alone), handover=handover
    )


def _is_good(history: History, new: Workload, old: Workload) -> bool:
    """Pods that only lack a GPU say nothing against a release, unless an old pod is about to give them one."""
    is_whole = len(new.proven) >= new.replicas
    is_all_that_fits = not (new.has_unproven_pods or old.stopping or history.is_handing_over)
    return bool(new.proven) and history.canary_percent is None and not old.placed and (is_whole or is_all_that_fits)


def _is_overdue(roll: RolloutProgress, new: Workload) -> bool:
    seconds = min(new.model.spec.rollout.progress_deadline_seconds, _LONGEST_DEADLINE_SECONDS)
    if not (roll.since and new.context.has_passed(deadline := timedelta(seconds=seconds), roll.since)):
        return False
    # A pod that became ready in time may still prove itself.
    return not any(
        pod.ready_at and pod.ready_at - roll.since <= deadline for pod in new.available if pod not in new.proven
    )


def _cause(roll: RolloutProgress, new: Workload) -> FailureInfo:
    if roll.failure:
        return roll.failure.replace(transient=False)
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


def _obstacle(target: Placement, current: Placement | None, workload: Workload) -> Hold | ModelWait | None:
    serving_nodes = [current.nodes[pod.node] for pod in workload.available if current and pod.node in current.nodes]
    serving_classes = {engine.gpu_class for node in serving_nodes for engine in node.wanted}
    for name in sorted(serving_classes & target.classes.keys() - target.ready_classes):
        engines = target.classes[name]
        wanted = [engine for engine in engines if not engine.skipped]
        is_broken = all(engine.has_stalled for engine in wanted) if wanted else any(e.gpus[0].problem for e in engines)
        if name in target.doomed_classes or is_broken:
            return Hold(HELD, f"the new revision fails on {name}, which serves now")
        if wanted:
            return ModelWait(WaitReason.BUILDING, f"waiting for the engine for {name}, which serves now")
    if not target.open_nodes:
        return ModelWait(WaitReason.BUILDING, "no node holds the revision yet")

    usable = target.usable_nodes
    gpus_held = sum(pod.demands.gpus for pod in workload.running if pod.node in usable)
    capacity = sum(node.free_slots for node in usable.values()) + gpus_held // target.release.revision.gpus_per_pod
    # Where the cluster is too small for all replicas, carrying those that run now must do.
    replicas = workload.replicas
    needed = replicas if target.working_nodes else min(replicas, len(workload.available))
    if workload.available and capacity < needed:
        reason = WaitReason.BUILDING if target.working_nodes else WaitReason.CAPACITY
        cordoned = [node.name for node in target.open_nodes if node.name not in usable]
        note = f"; cordoned or not ready: {', '.join(cordoned[:3])}" if cordoned else ""
        return ModelWait(reason, f"nodes with the new revision can carry {capacity} of {needed} replicas{note}")
    return None
