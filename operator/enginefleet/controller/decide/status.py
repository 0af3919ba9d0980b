"""Sum everything up in a model's status. The only place that derives its state and conditions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ClassStatus, Condition, FailureInfo, History, ModelState, ModelStatus, Notice
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide import waiting
from enginefleet.controller.decide.canary import canary_status
from enginefleet.controller.decide.classes import SKIPPED, class_statuses, unknown_preferences
from enginefleet.controller.decide.failures import engine_failures, in_order, lack_of_nodes, refused_pods
from enginefleet.controller.decide.placeholders import Placeholders
from enginefleet.controller.decide.placement import Placement
from enginefleet.controller.decide.releases import RolloutStep
from enginefleet.controller.decide.rollout import Hold
from enginefleet.controller.decide.sleep import failed_wake, is_wake_overdue
from enginefleet.controller.decide.source import SourceState
from enginefleet.controller.decide.target import Target
from enginefleet.controller.decide.traffic import Traffic
from enginefleet.controller.decide.waiting import ModelWait
from enginefleet.controller.decide.workload import Workload
from enginefleet.controller.manifests.common import selector
from enginefleet.controller.manifests.serving import HTTP_PORT
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Role

_NEEDS_A_PERSON = (WaitReason.DOWNTIME, WaitReason.PAUSED)
_PHASES = {
    WaitReason.FETCHING: ModelState.FETCHING,
    WaitReason.ROLLING_OUT: ModelState.ROLLING_OUT,
    WaitReason.ROUTER: ModelState.ROLLING_OUT,
}


@dataclass(frozen=True)
class Situation:
    snapshot: ModelSnapshot
    source: SourceState
    target: Target
    placements: Sequence[Placement]
    workload: Workload
    rollout: RolloutStep
    traffic: Traffic
    placeholders: Placeholders

    @property
    def is_serving(self) -> bool:
        """Whether what the spec asks for answers in full. A first release does before it has become good."""
        history, workload = self.rollout.history, self.workload
        is_deployed = self.target.release is not None and self.target.release == history.deployed
        if not (is_deployed and self.traffic.is_settled) or self.snapshot.refusals:
            return False
        own, roll = workload.of(history.deployed), history.roll
        is_excused = bool(history.sleep) and not is_wake_overdue(history, workload)
        if roll and history.canary_percent is not None:
            has_all = (own.proven and len(workload.available) >= workload.replicas) or not workload.replicas
            return bool(has_all or is_excused) and not roll.failure
        is_done = not roll or (roll.alone and not roll.failure)
        has_all = len(own.available) >= workload.replicas or is_excused
        return is_done and has_all and not workload.without(history.deployed).live


@dataclass(frozen=True)
class _Verdict:
    state: ModelState
    reason: str
    message: str
    ready: bool = False
    stalled: bool = False


def summarise(situation: Situation) -> tuple[ModelStatus, list[FailureInfo]]:
    """Returns all current failures too, of which the status shows the first."""
    model, workload, rollout = situation.snapshot.model, situation.workload, situation.rollout
    failures = _failures(situation)
    wait = _wait(situation, failures)
    named, overdue = waiting.timed(wait, model.status, workload.agenda)
    if wait and overdue:
        failures.insert(0 if wait.reason in _NEEDS_A_PERSON else len(failures), FailureInfo(**dict(overdue)))
    verdict = _judge(situation, failures, wait, bool(overdue))

    shown = rollout.target or rollout.deployed
    classes = _classes(shown, rollout.failing_pods if shown is rollout.deployed else []) if shown else []
    counted = [entry for entry in classes if entry.state != SKIPPED]
    history = rollout.history
    serving = (
        history.deployed if verdict.ready and history.canary_percent is None else history.outgoing or history.last_good
    )
    status = ModelStatus(
        state=ModelState.SUSPENDED if model.spec.suspend else verdict.state,
        url=f"http://{model.short_name}.{model.namespace}.svc:{HTTP_PORT}/v2/models/{model.name}",
        observed_generation=model.metadata.generation,
        replicas=len(workload.live),
        available_replicas=len(workload.available),
        selector=",".join(f"{key}={value}" for key, value in selector(model, Role.SERVER).items()),
        engines=f"{sum(entry.copies.available > 0 for entry in counted)}/{len(counted)}",
        target_revision=rollout.target.release.revision.name if rollout.target else None,
        serving_revision=serving.revision.name if serving else None,
        canary=canary_status(history, workload),
        conditions=_conditions(model, verdict, workload.agenda.now),
        last_failure_info=_stamped(failures, model.status.last_failure_info, workload.agenda.now),
        warnings=_warnings(situation.snapshot),
        waiting=named,
        fetch_progress=situation.source.progress,
        placeholders=situation.placeholders.count,
        operator_namespace=situation.snapshot.settings.namespace,
        gpu_classes=classes,
        interface=(rollout.deployed and rollout.deployed.interface) or model.status.interface,
        interface_change=rollout.interface_change,
        source=situation.source.pinned,
        history=history.replace(failed_fetch=situation.source.stalled, misplaced=situation.placeholders.misplaced),
    )
    return status, failures


def _classes(placement: Placement, failing_pods: Sequence[FailureInfo]) -> list[ClassStatus]:
    """Each as the runtime that serves it sees it, or else as the first does."""
    if len(placement.parts) == 1:
        return class_statuses(placement, failing_pods)
    seen = [
        entry if entry.state == SKIPPED else entry.replace(runtime=revision.runtime_name, revision=revision.name)
        for part, revision in ((part, part.release.revision) for part in reversed(placement.parts))
        for entry in class_statuses(part, failing_pods)
    ]
    by_name = {entry.name: entry for entry in sorted(seen, key=lambda entry: entry.state != SKIPPED)}
    return [by_name[name] for name in sorted(by_name)]


def _failures(situation: Situation) -> list[FailureInfo]:
    rollout, workload, history = situation.rollout, situation.workload, situation.rollout.history
    whole_model = [
        situation.target.problem,
        situation.source.problem,
        failed_wake(history, workload),
        *situation.snapshot.refusals,
        history.failed_rollout.problem if history.failed_rollout else None,
        rollout.obstacle if isinstance(rollout.obstacle, Problem) else None,
        rollout.obstacle.cause if isinstance(rollout.obstacle, Hold) else None,
        refused_pods(history, workload),
    ]
    by_class = [failure for placement in situation.placements for failure in engine_failures(placement)]
    no_nodes = lack_of_nodes(rollout.target, history, workload, situation.snapshot.fleet)
    return in_order(whole_model, [*by_class, *rollout.failing_pods], no_nodes)


def _warnings(snapshot: ModelSnapshot) -> list[Notice] | None:
    spec = snapshot.model.spec
    classes = [gpu_class for runtime, gpu_class in snapshot.fleet.pools if runtime in spec.runtimes]
    message = unknown_preferences(spec.accelerator_selector.preferred_classes, classes)
    return [Notice(reason="UnknownPreferredClass", message=message)] if message else None


def _wait(situation: Situation, failures: Sequence[FailureInfo]) -> ModelWait | None:
    """Whatever is neither served nor failed waits for something."""
    rollout, target, workload = situation.rollout, situation.rollout.target, situation.workload
    obstacle = rollout.obstacle
    if isinstance(obstacle, ModelWait) and obstacle.reason not in (WaitReason.BUILDING, WaitReason.ROLLING_OUT):
        return obstacle
    is_working = bool(target and target.working_nodes) and not situation.snapshot.refusals
    if situation.traffic.wait and (situation.is_serving or len(workload.available) >= workload.replicas):
        return situation.traffic.wait
    if situation.is_serving or isinstance(obstacle, Hold) or (failures and not is_working):
        return None
    if not target:
        return None if workload.model.spec.suspend else waiting.fetching(situation.source.progress)
    count = f"{len(workload.available)} of {workload.replicas} replicas are available"
    own = workload.of(target.release)
    is_held_up = target is not rollout.deployed or own.pending or not (own.placed and rollout.history.roll)
    if is_working and is_held_up:
        wanted = sum(bool(node.wanted) for node in target.nodes.values())
        return waiting.for_engines(target, f"{len(target.ready_nodes)} of {wanted} nodes hold the revision; {count}")
    if isinstance(obstacle, ModelWait) and obstacle.reason == WaitReason.BUILDING:
        return waiting.for_engines(target, obstacle.message)
    if failures:
        return None
    is_replacing = rollout.history.roll and not rollout.history.roll.alone
    progress = f"; {len(workload.of(target.release).proven)} new pods have stayed ready" if is_replacing else ""
    return ModelWait(WaitReason.ROLLING_OUT, count + progress)


def _judge(situation: Situation, failures: Sequence[FailureInfo], wait: ModelWait | None, is_overdue: bool) -> _Verdict:
    available = len(situation.workload.available)
    failure = next(iter(failures), None)
    told = f"{failure.gpu_class}: {failure.message}" if failure and failure.gpu_class else failure and failure.message
    troubled = ModelState.DEGRADED if available or situation.workload.is_asleep else ModelState.FAILED

    if situation.is_serving:
        well = _serving(situation.rollout.history, situation.workload)
        return replace(well, state=ModelState.DEGRADED, message=f"{well.message}; {told}") if failure else well
    if isinstance(hold := situation.rollout.obstacle, Hold):
        message = f"{hold.message}: {told}" if told else hold.message
        return _Verdict(troubled, failure.reason if failure else hold.reason, message, stalled=True)
    if wait and is_overdue:
        state = ModelState.DEGRADED if available else ModelState.PENDING
        return _Verdict(state, wait.reason.value, wait.message, stalled=wait.reason in _NEEDS_A_PERSON)
    if wait:
        is_rolling = situation.rollout.target is situation.rollout.deployed and wait.reason == WaitReason.REPLICA
        state = _PHASES.get(wait.reason, ModelState.ROLLING_OUT if is_rolling else ModelState.BUILDING)
        return _Verdict(state, state.value, wait.message)
    if failure and told:
        if failure.stage == Stage.SCHEDULE:  # an autoscaler or an administrator may bring nodes
            return _Verdict(ModelState.DEGRADED if available else ModelState.PENDING, failure.reason, told)
        is_stalled = not (failure.transient or _pods_progress(situation, failures))
        return _Verdict(troubled, failure.reason, told, stalled=is_stalled)
    return _Verdict(ModelState.SUSPENDED, "Suspended", "nothing was rolled out before the model was suspended")


def _serving(history: History, workload: Workload) -> _Verdict:
    count = f"{len(workload.available)} of {workload.replicas} replicas are available"
    if history.is_asleep:
        return _Verdict(ModelState.SLEEPING, "Sleeping", "it is idle, and the next request wakes it", ready=True)
    if history.sleep:
        return _Verdict(ModelState.SLEEPING, "Waking", f"a request has woken it; {count}", ready=True)
    if canary := canary_status(history, workload):
        message = (
            f"the canary has {canary.traffic_percent}% of the requests and {canary.available_replicas} of "
            f"{canary.replicas} pods, beside {len(workload.of(history.fallback).available)} of the last good release"
        )
        return _Verdict(ModelState.CANARY, "Canary", message, ready=True)
    return _Verdict(ModelState.READY, "Serving", count, ready=True)


def _pods_progress(situation: Situation, failures: Sequence[FailureInfo]) -> bool:
    """Flux and Argo CD give up on `Stalled`, so a class that the pods can do without must not raise it."""
    rollout = situation.rollout
    has_nodes = rollout.target is not None and rollout.target is rollout.deployed and bool(rollout.target.ready_nodes)
    only_engines = all(failure.gpu_class for failure in failures) and not rollout.failing_pods
    starting = any(not (pod.ready or pod.complaints) for pod in situation.workload.placed)
    is_remembered = rollout.history.roll and rollout.history.roll.failure
    return (starting and not (is_remembered or situation.snapshot.refusals)) or (has_nodes and only_engines)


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
