"""Name what a model waits for, and call that a failure once it has lasted too long."""

from dataclasses import dataclass

from enginefleet.api.model_status import ModelStatus, Waiting
from enginefleet.api.problem import Problem
from enginefleet.api.source.fetch import FetchProgress
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.placement.state import Placement

_MOST_TELLING = (
    WaitReason.GPU_MEMORY,
    WaitReason.GPU,
    WaitReason.RUNTIME,
    WaitReason.RESERVING_GPU,
    WaitReason.SOURCE,
    WaitReason.QUEUED,
)


@dataclass(frozen=True)
class ModelWait:
    reason: WaitReason
    message: str


def fetching(progress: FetchProgress | None) -> ModelWait:
    if not progress:
        return ModelWait(WaitReason.FETCHING, "fetching and checking the model")
    of = f" of {progress.expected_bytes:,}" if progress.expected_bytes else ""
    return ModelWait(WaitReason.FETCHING, f"fetching the model: {progress.received_bytes:,}{of} bytes")


def for_lookups(context: PlanContext) -> ModelWait | None:
    subjects = " or ".join(sorted(context.failed_lookups))
    return ModelWait(WaitReason.LOOKUP, f"the API server does not list {subjects}") if subjects else None


def for_engines(placement: Placement, otherwise: str) -> ModelWait:
    """What holds up the class that is furthest behind."""
    behind = placement.classes.keys() - placement.ready_classes or placement.classes.keys()
    for name in sorted(behind):
        engines = [engine for engine in placement.classes[name] if not (engine.skipped or engine.is_ready)]
        reports = [engine.report for engine in engines if engine.report]
        if not engines or any(report.state.is_at_work or report.problem for report in reports):
            continue
        if not any(placement.nodes[engine.node].agent_is_up and engine.report for engine in engines):
            return ModelWait(
                WaitReason.AGENT, f"{name}: no agent has taken the order, on {engines[0].node} or elsewhere"
            )
        for reason in _MOST_TELLING:
            if report := next((report for report in reports if report.reason == reason), None):
                return ModelWait(reason, f"{name}: {report.message}")
    return ModelWait(WaitReason.BUILDING, otherwise)


def timed(wait: ModelWait | None, before: ModelStatus, context: PlanContext) -> tuple[Waiting | None, Problem | None]:
    if wait is None:
        return None, None
    earlier = before.waiting
    # A rollout's message counts its pods, so a new one is progress.
    is_same = (
        earlier
        and earlier.reason == wait.reason
        and (wait.reason != WaitReason.ROLLING_OUT or earlier.message == wait.message)
    )
    since = earlier.since if earlier and is_same else context.now
    overdue = wait.reason.overdue(wait.message) if context.has_passed(wait.reason.patience, since) else None
    return Waiting(reason=wait.reason.value, message=wait.message, since=since), overdue
