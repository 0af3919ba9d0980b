"""Finds what a model waits for, and turns a wait that has lasted too long into a failure."""

from collections.abc import Sequence

from enginefleet.api.model_status import FailureInfo, ModelStatus, Waiting
from enginefleet.api.phases import needs_old_pods, phase_of
from enginefleet.api.problem import Problem
from enginefleet.api.source.fetch import FetchProgress
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait, lookup_wait
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.deploy import Hold
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.controller.views import Role

_ENGINE_WAITS_BY_PRIORITY = (
    WaitReason.GPU_MEMORY,
    WaitReason.GPU,
    WaitReason.RUNTIME,
    WaitReason.RESERVING_GPU,
    WaitReason.CALIBRATION,
    WaitReason.SOURCE,
    WaitReason.QUEUED,
)


def current_wait(decisions: Decisions, failures: Sequence[FailureInfo]) -> ModelWait | None:
    """Returns the wait to report. A model that neither serves in full nor has failed always has one."""
    rollout, target, workload = decisions.rollout, decisions.rollout.target, decisions.workload
    obstacle, phase = rollout.obstacle, phase_of(rollout.history)
    if isinstance(obstacle, ModelWait) and obstacle.reason not in (WaitReason.BUILDING, WaitReason.ROLLING_OUT):
        return obstacle
    if not (decisions.is_serving or isinstance(obstacle, Hold)):
        pods = [*workload.pending, *decisions.snapshot.pods(Role.SOURCE)]
        if held := gate_wait(pods, workload.context) or lookup_wait(workload.context):
            return held
        if pod := next(iter(decisions.steering.unadmitted), None):
            return ModelWait(WaitReason.ADMISSION, f"no GPU memory is set aside for the new pod on {pod.node} yet")
    is_working = bool(target and target.working_nodes) and not decisions.snapshot.refusals
    lacks_only_traffic = (
        not (decisions.traffic.is_settled or failures) and len(workload.available) >= workload.needed_replicas
    )
    if decisions.traffic.wait and (decisions.is_serving or lacks_only_traffic):
        return decisions.traffic.wait
    if decisions.is_serving or isinstance(obstacle, Hold) or (failures and not is_working):
        return None
    if not target:
        return None if workload.model.spec.suspend else _fetch_wait(decisions.source.progress)
    count = f"{len(workload.available)} of {workload.replicas} replicas are available"
    own = workload.of(target.release)
    is_held_up = target is not rollout.deployed or own.pending or not (own.placed and phase.is_rolling_out)
    if is_working and is_held_up:
        wanted = sum(bool(node.wanted) for node in target.nodes.values())
        return _engine_wait(target, f"{len(target.ready_nodes)} of {wanted} nodes hold the revision; {count}")
    if isinstance(obstacle, ModelWait) and obstacle.reason == WaitReason.BUILDING:
        return _engine_wait(target, obstacle.message)
    if failures or workload.model.spec.suspend:
        return None
    if decisions.awaits_deleted_model:
        return ModelWait(WaitReason.ROLLING_OUT, f"{count}; the pods of a deleted model of this name are stopping")
    progress = f"; {len(own.proven)} new pods have stayed ready" if needs_old_pods(rollout.history) else ""
    return ModelWait(WaitReason.ROLLING_OUT, count + progress)


def time_wait(
    wait: ModelWait | None, before: ModelStatus, context: PlanContext
) -> tuple[Waiting | None, Problem | None]:
    """Returns the wait as the status shows it, and a problem if it has lasted longer than its reason allows."""
    if wait is None:
        return None, None
    earlier = before.waiting
    # A rollout's message counts its pods, so a changed message is progress and restarts the clock.
    is_same = (
        earlier
        and earlier.reason == wait.reason
        and (wait.reason != WaitReason.ROLLING_OUT or earlier.message == wait.message)
    )
    since = earlier.since if earlier and is_same else context.now
    overdue = wait.reason.overdue(wait.message) if context.has_passed(wait.reason.patience, since) else None
    return Waiting(reason=wait.reason.value, message=wait.message, since=since), overdue


def _fetch_wait(progress: FetchProgress | None) -> ModelWait:
    if not progress:
        return ModelWait(WaitReason.FETCHING, "fetching and checking the model")
    of = f" of {progress.expected_bytes:,}" if progress.expected_bytes else ""
    return ModelWait(WaitReason.FETCHING, f"fetching the model: {progress.received_bytes:,}{of} bytes")


def _engine_wait(placement: Placement, otherwise: str) -> ModelWait:
    """Returns what holds up the first GPU class that lacks its engine and is not building it."""
    behind = placement.classes.keys() - placement.ready_classes or placement.classes.keys()
    for name in sorted(behind):
        engines = [engine for engine in placement.classes[name] if not (engine.skipped or engine.is_ready)]
        reports = [engine.report for engine in engines if engine.report]
        if not engines or any(report.state.is_at_work or report.problem for report in reports):
            continue
        if not any(placement.nodes[engine.node].agent_is_up and engine.report for engine in engines):
            return ModelWait(
                WaitReason.AGENT, f"{name}: no agent has taken up its assignment, on {engines[0].node} or elsewhere"
            )
        for reason in _ENGINE_WAITS_BY_PRIORITY:
            if report := next((report for report in reports if report.reason == reason), None):
                return ModelWait(reason, f"{name}: {report.message}")
    return ModelWait(WaitReason.BUILDING, otherwise)
