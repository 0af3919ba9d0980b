"""Sum everything up in a model's status. The only place that derives its state and conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Condition, FailureInfo, ModelState, ModelStatus
from enginefleet.api.network import Interface
from enginefleet.api.problem import Stage
from enginefleet.controller.decide.classes import SKIPPED, class_statuses
from enginefleet.controller.decide.placement import Placement
from enginefleet.controller.decide.rollout import RolloutState
from enginefleet.controller.decide.source import SourceState
from enginefleet.controller.decide.workload import Workload
from enginefleet.controller.manifests.common import selector
from enginefleet.controller.manifests.serving import HTTP_PORT
from enginefleet.controller.snapshot import Role


@dataclass(frozen=True)
class Findings:
    source: SourceState
    target: Placement | None
    deployed: Placement | None
    rollout: RolloutState
    workload: Workload
    failures: Sequence[FailureInfo]
    """The weightiest first."""
    load_failures: Sequence[FailureInfo]
    """Those of them that pods report."""
    is_refused: bool
    """Whether the API server refused one of the model's objects."""


@dataclass(frozen=True)
class _Verdict:
    state: ModelState
    reason: str
    message: str
    ready: bool = False
    stalled: bool = False


def summarise(model: InferenceModel, findings: Findings) -> ModelStatus:
    workload, history = findings.workload, findings.rollout.history
    verdict = _judge(model, findings)
    shown = findings.target or findings.deployed
    failing_pods = findings.load_failures if shown is findings.deployed else []
    classes = class_statuses(shown, failing_pods) if shown else []
    counted = [entry for entry in classes if entry.state != SKIPPED]
    return ModelStatus(
        state=ModelState.SUSPENDED if model.spec.suspend else verdict.state,
        url=f"http://{model.short_name}.{model.namespace}.svc:{HTTP_PORT}/v2/models/{model.name}",
        observed_generation=model.metadata.generation,
        replicas=len(workload.live),
        available_replicas=len(workload.available),
        selector=",".join(f"{key}={value}" for key, value in selector(model, Role.SERVER).items()),
        engines=f"{sum(entry.copies.available > 0 for entry in counted)}/{len(counted)}",
        target_revision=findings.target.release.revision.name if findings.target else None,
        serving_revision=history.last_good.revision.name if history.last_good else None,
        conditions=_conditions(model, verdict, workload.now),
        last_failure_info=_stamped(findings.failures, model.status.last_failure_info, workload.now),
        gpu_classes=classes,
        interface=_interface(findings.deployed) or model.status.interface,
        source=findings.source.pinned,
        history=history.replace(failed_fetch=findings.source.stalled),
    )


def _judge(model: InferenceModel, findings: Findings) -> _Verdict:
    history, hold, target = findings.rollout.history, findings.rollout.hold, findings.target
    available, replicas = len(findings.workload.available), model.spec.replicas
    count = f"{available} of {replicas} replicas are available"
    failure = next(iter(findings.failures), None)
    told = f"{failure.gpu_class}: {failure.message}" if failure and failure.gpu_class else failure and failure.message
    troubled = ModelState.DEGRADED if available else ModelState.FAILED

    rolled_out = target is not None and target.release == history.deployed and history.roll is None
    if rolled_out and available >= replicas and not findings.is_refused:
        state = ModelState.DEGRADED if failure else ModelState.READY
        return _Verdict(state, "Serving", f"{count}; {told}" if told else count, ready=True)
    if hold and hold.needs_user:
        reason = failure.reason if failure and hold.reason != "WaitingForDowntime" else hold.reason
        return _Verdict(
            troubled,
            reason,
            f"{hold.message}: {told}" if reason != hold.reason else hold.message,
            stalled=True,
        )
    if target and target.working_sites and not findings.is_refused:
        built = f"{len(target.ready_sites)} of {sum(bool(site.wanted) for site in target.sites.values())} nodes"
        return _Verdict(ModelState.BUILDING, "Building", f"{built} hold the revision; {count}")
    if failure and told:
        if failure.stage == Stage.SCHEDULE:  # an autoscaler or an administrator may bring nodes
            return _Verdict(ModelState.DEGRADED if available else ModelState.PENDING, failure.reason, told)
        return _Verdict(troubled, failure.reason, told, stalled=not (failure.transient or _pods_progress(findings)))
    if model.spec.suspend and not target:
        return _Verdict(ModelState.SUSPENDED, "Suspended", "nothing was rolled out before the model was suspended")
    if not findings.source.is_current:
        return _Verdict(ModelState.FETCHING, "Fetching", "fetching and checking the model")
    if hold:
        return _Verdict(ModelState.BUILDING, hold.reason, hold.message)
    return _Verdict(ModelState.ROLLING_OUT, "RollingOut", count)


def _pods_progress(findings: Findings) -> bool:
    """Flux and Argo CD give up on `Stalled`, so a class that the pods can do without must not raise it."""
    target = findings.target
    has_nodes = target is not None and target is findings.deployed and bool(target.ready_sites)
    only_engines = all(failure.gpu_class for failure in findings.failures) and not findings.load_failures
    starting = any(pod.node and not (pod.ready or pod.complaints) for pod in findings.workload.live)
    return starting or (has_nodes and only_engines)


def _conditions(model: InferenceModel, verdict: _Verdict, now: datetime) -> list[Condition]:
    """As Flux reads them: `Reconciling` and `Stalled` are present only while true, and never together."""
    truths = {"Ready": verdict.ready}
    if not verdict.ready:
        truths["Stalled" if verdict.stalled else "Reconciling"] = True
    conditions = []
    for kind, truth in truths.items():
        before = model.status.condition(kind)
        unchanged = before and (before.status == "True") == truth
        conditions.append(
            Condition(
                type=kind,
                status="True" if truth else "False",
                reason=verdict.reason,
                message=verdict.message,
                observed_generation=model.metadata.generation,
                last_transition_time=before.last_transition_time if before and unchanged else now,
            )
        )
    return conditions


def _stamped(failures: Sequence[FailureInfo], before: FailureInfo | None, now: datetime) -> FailureInfo | None:
    if not failures:
        return None
    same = before and (before.reason, before.gpu_class) == (failures[0].reason, failures[0].gpu_class)
    return failures[0].replace(time=before.time if before and same else now)


def _interface(placement: Placement | None) -> Interface | None:
    if placement is None:
        return None
    name = placement.release.revision.name
    return next((found for site in placement.ready_sites if (found := site.agent.interfaces.get(name))), None)
