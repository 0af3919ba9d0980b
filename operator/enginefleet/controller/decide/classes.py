"""Sum a placement up by GPU class, so that a model's status does not grow with the fleet."""

from collections.abc import Sequence

from enginefleet.api.accelerators import compute_capability_of
from enginefleet.api.gpunode import EngineReport, EngineState
from enginefleet.api.model_status import ClassStatus, Copies, FailureInfo
from enginefleet.controller.decide.placement import Copy, Placement
from enginefleet.diagnosis import Reason

SKIPPED = "Skipped"
_MOST_TELLING = (EngineState.BUILDING, EngineState.VERIFYING, EngineState.FETCHING, EngineState.FAILED)


def engine_failures(placement: Placement) -> list[FailureInfo]:
    """One for each class, stage and reason."""
    found: dict[tuple[str, str, str], FailureInfo] = {}
    for name, copies in placement.classes.items():
        for copy in copies:
            if (problem := copy.problem) and (key := (name, problem.stage, problem.reason)) not in found:
                found[key] = FailureInfo(**dict(problem), gpu_class=name, node=copy.node)
    return list(found.values())


def class_statuses(placement: Placement, load_failures: Sequence[FailureInfo]) -> list[ClassStatus]:
    return [
        _class_status(placement, copies, [failure for failure in load_failures if failure.gpu_class == name])
        for name, copies in placement.classes.items()
    ]


def _class_status(placement: Placement, copies: Sequence[Copy], failing: Sequence[FailureInfo]) -> ClassStatus:
    gpu = copies[0].gpus[0]
    status = ClassStatus(
        name=gpu.gpu_class,
        product=gpu.product,
        compute_capability=compute_capability_of(gpu.sm),
        state=SKIPPED,
    )
    wanted = [copy for copy in copies if not copy.skipped]
    skipped = next((copy.skipped for copy in copies if copy.skipped), None)
    if skipped:
        status = status.replace(reason=skipped.reason, message=skipped.message)
    if not wanted:
        return status

    failed = {copy.node for copy in wanted if copy.problem} | {failure.node for failure in failing}
    ready = [copy.report for copy in wanted if copy.report and copy.is_ready and copy.node not in failed]
    status = status.replace(copies=Copies(available=len(ready), total=len(wanted), failed=len(failed)))
    if ready:
        worst = max(ready, key=lambda report: report.relative_error or 0)
        measured = ("relative_error", "latency_milliseconds", "throughput_per_second", "build_seconds")
        status = status.replace(**{name: getattr(worst, name) for name in measured})
    if failing:
        return status.replace(state=EngineState.FAILED.value, reason=failing[0].reason, message=failing[0].message)
    if unready := [copy.report for copy in wanted if not copy.is_ready]:
        return _as_told_by(status, min(unready, key=_rank))
    status = status.replace(state=EngineState.READY.value)
    neighbours = (other for copy in wanted for other in placement.sites[copy.node].copies)
    if not placement.release.dra and (broken := next((other for other in neighbours if other.problem), None)):
        message = f"node {broken.node} is left out, since a pod there could be given its {broken.gpus[0].product}"
        return status.replace(reason=Reason.UNUSABLE_GPU_ON_NODE.value, message=message)
    return status


def _rank(report: EngineReport | None) -> tuple[int, bool, bool]:
    if report is None:
        return len(_MOST_TELLING) + 1, True, True
    place = _MOST_TELLING.index(report.state) if report.state in _MOST_TELLING else len(_MOST_TELLING)
    return place, report.problem is None, report.reason == "WaitingForBuilder"


def _as_told_by(status: ClassStatus, report: EngineReport | None) -> ClassStatus:
    if report is None:
        return status.replace(state=EngineState.WAITING.value, reason="WaitingForAgent", message=None)
    problem = report.problem
    return status.replace(
        state=report.state.value,
        progress=report.progress,
        reason=problem.reason if problem else report.reason,
        message=report.message or (problem.message if problem else None),
    )
