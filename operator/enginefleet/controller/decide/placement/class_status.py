"""Summarises a placement by GPU class, so that a model's status does not grow with the fleet."""

from collections.abc import Collection, Sequence

from enginefleet.api.gpunode import EngineReport, EngineState
from enginefleet.api.interface import Speed, SpeedBasis
from enginefleet.api.model_status import ClassStatus, Copies, FailureInfo
from enginefleet.api.spec.accelerators import compute_capability_of
from enginefleet.api.spec.llm import NO_REFERENCE
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.placement.eligibility import NodeEngine
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.diagnosis import Reason

SKIPPED = "Skipped"
_MAX_NAMED_CLASSES = 20
_STATES_BY_PRIORITY = (EngineState.BUILDING, EngineState.VERIFYING, EngineState.FETCHING, EngineState.FAILED)
_MEASURED = (
    *("relative_error", "cosine", "top_class_agreement"),
    *("compared_with", "real_samples", "not_checked", "greedy_answer"),
    *("latency_milliseconds", "throughput_per_second", "build_seconds"),
)


def class_statuses(placement: Placement, load_failures: Sequence[FailureInfo]) -> list[ClassStatus]:
    return [
        _class_status(placement, engines, [failure for failure in load_failures if failure.gpu_class == name])
        for name, engines in placement.classes.items()
    ]


def unknown_preferences(preferred: Sequence[str], existing: Collection[str]) -> str | None:
    """Returns a warning if `preferredClasses` names a class that no node has."""
    if not (unknown := [name for name in dict.fromkeys(preferred) if name not in existing]):
        return None
    names = sorted(set(existing))
    more = f" and {len(names) - _MAX_NAMED_CLASSES} more" if len(names) > _MAX_NAMED_CLASSES else ""
    there = (
        f"the GPU classes are {', '.join(names[:_MAX_NAMED_CLASSES])}{more}" if names else "no node has reported a GPU"
    )
    return f"acceleratorSelector.preferredClasses names {', '.join(unknown)}, which no node has; {there}"


def _class_status(placement: Placement, engines: Sequence[NodeEngine], failing: Sequence[FailureInfo]) -> ClassStatus:
    gpu = engines[0].gpus[0]
    status = ClassStatus(
        name=gpu.gpu_class, product=gpu.product, compute_capability=compute_capability_of(gpu.sm), state=SKIPPED
    )
    wanted = [engine for engine in engines if not engine.skipped]
    skipped = next((engine.skipped for engine in engines if engine.skipped), None)
    if skipped:
        status = status.replace(reason=skipped.reason, message=skipped.message)
    if not wanted:
        return status

    failed = {engine.node for engine in wanted if engine.problem} | {failure.node for failure in failing}
    ready = [engine.report for engine in wanted if engine.report and engine.is_ready and engine.node not in failed]
    status = status.replace(copies=Copies(available=len(ready), total=len(wanted), failed=len(failed)))
    if ready:
        worst = max(ready, key=lambda report: (report.relative_error or 0, report.compared_with == NO_REFERENCE))
        status = status.replace(
            **{name: getattr(worst, name) for name in _MEASURED},
            speed=_speed(ready),
            memory_mib=max(report.memory_mib or 0 for report in ready) or None,
        )
    if failing:
        return status.replace(state=EngineState.FAILED.value, reason=failing[0].reason, message=failing[0].message)
    if unready := [engine.report for engine in wanted if not engine.is_ready]:
        return _with_report(status, min(unready, key=_rank))
    status = status.replace(state=EngineState.READY.value)
    neighbours = (other for engine in wanted for other in placement.nodes[engine.node].engines)
    if not placement.release.dra and (broken := next((other for other in neighbours if other.problem), None)):
        message = f"node {broken.node} is left out, since a pod there could be given its {broken.gpus[0].product}"
        return status.replace(reason=Reason.UNUSABLE_GPU_ON_NODE.value, message=message)
    return status


def _speed(reports: Sequence[EngineReport]) -> Speed | None:
    """Returns the speed of the median node, among those whose speeds have the most reliable basis."""
    speeds = [report.speed for report in reports if report.speed]
    for basis in SpeedBasis:
        if alike := [speed for speed in speeds if speed.basis == basis]:
            return sorted(alike, key=lambda speed: speed.requests_per_second)[len(alike) // 2]
    return None


def _rank(report: EngineReport | None) -> tuple[int, bool, bool]:
    """Sorts first the unready report that best explains the class's state."""
    if report is None:
        return len(_STATES_BY_PRIORITY) + 1, True, True
    place = _STATES_BY_PRIORITY.index(report.state) if report.state in _STATES_BY_PRIORITY else len(_STATES_BY_PRIORITY)
    return place, report.problem is None, report.reason == WaitReason.BUILDER


def _with_report(status: ClassStatus, report: EngineReport | None) -> ClassStatus:
    if report is None:
        return status.replace(state=EngineState.WAITING.value, reason=WaitReason.AGENT.value, message=None)
    problem = report.problem
    return status.replace(
        state=report.state.value,
        progress=report.progress,
        reason=problem.reason if problem else report.reason,
        message=report.message or (problem.message if problem else None),
    )
