"""Builds a model's status from a plan's decisions."""

from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote

from enginefleet.api.interface import Interface
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ClassStatus, Condition, FailureInfo, ModelState, ModelStatus, Notice
from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.problem import Stage
from enginefleet.api.protocols import HTTP_PORT, protocol_named
from enginefleet.api.tuning import TUNING_FAILED, ClassTuning, TuningState
from enginefleet.controller.decide.common.pod_problems import recent_crashes
from enginefleet.controller.decide.placement.class_status import SKIPPED, class_statuses, unknown_preferences
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.status.canary import canary_with_traffic
from enginefleet.controller.decide.status.capacity import capacity_status, hpa_conflict, invalid_price, missed_target
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.controller.decide.status.failures import current_failures
from enginefleet.controller.decide.status.releases import release_list
from enginefleet.controller.decide.status.sharing import shared_gpus, too_little_memory, with_sharing_advice
from enginefleet.controller.decide.status.state import NEEDS_A_PERSON, StateSummary, derive_state
from enginefleet.controller.decide.status.wait import current_wait, time_wait
from enginefleet.controller.decide.traffic.access import access_status, way_round_routers
from enginefleet.controller.manifests.common import TLS_LABEL, selector
from enginefleet.controller.views import Role
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS


def summarise(decisions: Decisions) -> tuple[ModelStatus, list[FailureInfo]]:
    """Returns the status, and all current failures, of which the status shows the first."""
    model, workload, rollout = decisions.snapshot.model, decisions.workload, decisions.rollout
    failures = current_failures(decisions)
    wait = current_wait(decisions, failures)
    waiting, overdue = time_wait(wait, model.status, workload.context)
    if wait and overdue:
        failures.insert(0 if wait.reason in NEEDS_A_PERSON else len(failures), FailureInfo(**dict(overdue)))
    failures = with_sharing_advice(failures, rollout.deployed)
    # A missed latency target explains neither a wait nor why the model is not ready.
    capacity = capacity_status(decisions.scaling, workload)
    missed = missed_target(decisions.scaling, capacity, model.status)
    summary = derive_state(decisions, failures + missed * decisions.is_serving, wait, bool(overdue))
    failures += missed

    shown = rollout.target or rollout.deployed
    classes = _classes(shown, rollout.failing_pods if shown is rollout.deployed else []) if shown else []
    counted = [entry for entry in classes if entry.state != SKIPPED]
    history, door = rollout.history, decisions.traffic.door
    is_established = history.failed_rollout or (summary.ready and phase_of(history) is not Phase.CANARY)
    serving = history.deployed if is_established else history.outgoing or history.last_good
    interface = (rollout.deployed and rollout.deployed.interface) or model.status.interface
    warnings = _warnings(decisions) + recent_crashes(workload.live, workload.context)
    of_release = (failure for failure in failures if summary.stalled and failure.stage != Stage.ACCESS)
    releases, specs = release_list(decisions, classes, next(of_release, None))
    status = ModelStatus(
        state=ModelState.SUSPENDED if model.spec.suspend else summary.state,
        url=_url(model, interface, has_tls=TLS_LABEL in door.checks),
        access=access_status(decisions.snapshot, door, decisions.network_policies),
        observed_generation=model.metadata.generation,
        desired_replicas=workload.wanted_replicas,
        replicas=len(workload.live),
        available_replicas=len(workload.available),
        selector=",".join(f"{key}={value}" for key, value in selector(model, Role.SERVER).items()),
        engines=f"{sum(entry.copies.available > 0 for entry in counted)}/{len(counted)}",
        target_release=rollout.target.release.name if rollout.target else None,
        serving_release=serving.name if serving else None,
        target_revision=rollout.target.release.revision.name if rollout.target else None,
        serving_revision=serving.revision.name if serving else None,
        canary=canary_with_traffic(history, decisions.routers, workload),
        conditions=_conditions(model, summary, workload.context.now),
        last_failure_info=_last_failure(failures, model.status.last_failure_info, workload.context.now),
        warnings=warnings or None,
        waiting=waiting,
        fetch_progress=decisions.source.progress,
        placeholders=decisions.placeholders.count,
        operator_namespace=decisions.snapshot.settings.namespace,
        gpu_classes=classes,
        tuning=list(decisions.tuning) or None,
        capacity=capacity,
        shared_gpus=shared_gpus(decisions),
        interface=interface,
        interface_change=rollout.interface_change,
        source=decisions.source.pinned,
        releases=releases,
        history=history.replace(
            release_specs=specs,
            failed_fetch=decisions.source.stalled,
            earlier_sources=decisions.source.earlier,
            closing_since=door.closing_since,
            misplaced=decisions.placeholders.misplaced,
        ),
    )
    return status, failures


def _url(model: InferenceModel, interface: Interface | None, *, has_tls: bool) -> str:
    host = f"{'https' if has_tls else 'http'}://{model.short_name}.{model.namespace}.svc:{HTTP_PORT}"
    path = protocol_named((interface or model.spec).protocol).base_path
    return host + path.format(model=quote((interface and interface.entry) or model.name, safe=""))


def _classes(placement: Placement, failing_pods: Sequence[FailureInfo]) -> list[ClassStatus]:
    """Returns each GPU class's status, from the runtime that serves the class or else from the first runtime."""
    if len(placement.parts) == 1:
        return class_statuses(placement, failing_pods)
    seen = [
        entry if entry.state == SKIPPED else entry.replace(runtime=revision.runtime_name, revision=revision.name)
        for part, revision in ((part, part.release.revision) for part in reversed(placement.parts))
        for entry in class_statuses(part, failing_pods)
    ]
    by_name = {entry.name: entry for entry in sorted(seen, key=lambda entry: entry.state != SKIPPED)}
    return [by_name[name] for name in sorted(by_name)]


def _warnings(decisions: Decisions) -> list[Notice]:
    snapshot, source = decisions.snapshot, decisions.source.current
    spec = snapshot.model.spec
    model_format = FORMATS[spec.model_format.name]
    classes = [gpu_class for runtime, gpu_class in snapshot.fleet.pools if runtime in spec.runtimes]
    messages = {
        "UnknownPreferredClass": unknown_preferences(spec.accelerator_selector.preferred_classes, classes),
        "AutoscalerConflict": hpa_conflict(decisions.workload),
        "TritonPodsAdmitted": way_round_routers(decisions.workload),
        "InvalidGpuPrice": invalid_price(decisions.scaling, decisions.workload),
        "SharingBelowMeasured": too_little_memory(decisions.rollout.target),
        TUNING_FAILED: _failed_searches(decisions.tuning),
        Reason.UNPINNED_FILES.value: model_format.unpinned_files(spec, source.model_digest or source.digest)
        if source
        else None,
    }
    return [Notice(reason=reason, message=message) for reason, message in messages.items() if message]


def _failed_searches(records: Sequence[ClassTuning]) -> str | None:
    if not (failed := [record for record in records if record.state is TuningState.FAILED]):
        return None
    return (
        f"tuning failed on {', '.join(record.name for record in failed)}, where the earlier setting serves:"
        f" {failed[0].result}. To search again, set the annotation {RETRY_ANNOTATION} to a new value"
    )


def _conditions(model: InferenceModel, summary: StateSummary, now: datetime) -> list[Condition]:
    """Builds conditions as Flux reads them: `Reconciling` and `Stalled` appear only while true, and never together."""
    truths = {"Ready": summary.ready}
    if not summary.ready:
        truths["Stalled" if summary.stalled else "Reconciling"] = True
    conditions = []
    for kind, truth in truths.items():
        before = model.status.condition(kind)
        unchanged = before and (before.status == "True") == truth
        conditions.append(
            Condition(
                type=kind,
                status="True" if truth else "False",
                reason=summary.reason,
                message=summary.message,
                observed_generation=model.metadata.generation,
                last_transition_time=before.last_transition_time if before and unchanged else now,
            )
        )
    return conditions


def _last_failure(failures: Sequence[FailureInfo], before: FailureInfo | None, now: datetime) -> FailureInfo | None:
    """Returns the most severe failure, with the time when it was first seen."""
    if not failures:
        return None
    same = before and (before.reason, before.gpu_class) == (failures[0].reason, failures[0].gpu_class)
    return failures[0].replace(time=before.time if before and same else now)
