"""Decides whether the target release can be deployed now, and otherwise what it waits for."""

from collections.abc import Mapping
from dataclasses import dataclass

from enginefleet.api.model_status import History, InterfaceChange
from enginefleet.api.problem import Problem
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.comparison import PendingComparison
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout import canary, difference, transitions
from enginefleet.controller.decide.rollout.interface_change import as_problem
from enginefleet.controller.decide.rollout.target import attempt_id
from enginefleet.controller.decide.traffic.routers import Routers

ROLLED_BACK, HELD, WITHDRAWN = "RolledBack", "RolloutHeld", "CanaryWithdrawn"


@dataclass(frozen=True)
class Hold:
    """Why the target will not be deployed until a person acts."""

    reason: str
    message: str
    cause: Problem | None = None


@dataclass(frozen=True)
class ComparisonWait(ModelWait):
    """The wait for a canary's difference, with the order that ends it."""

    comparison: PendingComparison


def deploy_target(
    history: History,
    target: Placement | None,
    placements: Mapping[str, Placement],
    change: InterfaceChange | None,
    routers: Routers,
    workload: Workload,
) -> tuple[History, Hold | ModelWait | None]:
    """Returns the new history, and what keeps the target from being deployed. `placements` are by release ID."""
    failed = history.failed_rollout
    if failed and not (target and failed.attempt == attempt_id(workload.model, target.release)):
        history = history.replace(failed_rollout=None)
    if workload.paused:
        return history, ModelWait(WaitReason.PAUSED, f"the Deployment {workload.paused} is paused")
    if not target or target.release == history.deployed:
        return history, None
    if history.failed_rollout:
        return history, Hold(ROLLED_BACK, "its pods failed, so the last good release was restored")
    if change and change.approve_command:
        return history, Hold(HELD, "the change is held until it is approved", as_problem(change))
    # A release that is known to be past the limit stays held without a share too, as one that failed does.
    started = transitions.deploy(history, target.release, workload)
    known = difference.difference_of(target.release, started.last_good_before, history)
    percent = canary.starting_percent(target.release, history, workload.model.spec)
    must_compare = percent is not None and not difference.is_current(known, workload.model)
    if not must_compare and (problem := difference.limit_problem(known, workload.model)):
        return history, Hold(WITHDRAWN, "the canary is withdrawn", problem)
    current = placements[history.deployed.id] if history.deployed else None
    if obstacle := _missing_engines(target, current, workload) or _missing_capacity(target, workload):
        return history, obstacle
    if percent is None:
        return started, None
    if wait := canary.wait_before_start(history, routers, workload):
        return history, wait
    if must_compare and started.last_good_before:
        found = difference.measure(target, started.last_good_before, placements, workload)
        if isinstance(found, PendingComparison):
            return history, ComparisonWait(WaitReason.COMPARISON, found.message, found)
        return deploy_target(history.replace(canary_difference=found), target, placements, change, routers, workload)
    return transitions.deploy_canary(history, target.release, percent, workload), None


def _missing_engines(target: Placement, current: Placement | None, workload: Workload) -> Hold | ModelWait | None:
    """Checks that every GPU class that serves now has the target's engine."""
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
    return None if target.open_nodes else ModelWait(WaitReason.BUILDING, "no node holds the revision yet")


def _missing_capacity(target: Placement, workload: Workload) -> ModelWait | None:
    """Checks that the nodes with the target's engines have GPUs for the replicas, counting those of the old pods."""
    usable = target.usable_nodes
    gpus_held = sum(pod.demands.gpus for pod in workload.running if pod.node in usable)
    capacity = sum(node.free_slots for node in usable.values()) + gpus_held // target.release.revision.gpus_per_pod
    # If the cluster is too small for all replicas, room for those that serve now is enough.
    replicas = workload.replicas
    needed = replicas if target.working_nodes else min(replicas, len(workload.available))
    if workload.available and capacity < needed:
        reason = WaitReason.BUILDING if target.working_nodes else WaitReason.CAPACITY
        cordoned = [node.name for node in target.open_nodes if node.name not in usable]
        note = f"; cordoned or not ready: {', '.join(cordoned[:3])}" if cordoned else ""
        return ModelWait(reason, f"nodes with the new revision have room for {capacity} of {needed} replicas{note}")
    return None
