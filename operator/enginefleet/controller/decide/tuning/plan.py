"""Plans one step of a model's tuning. A setting that it adopts is in the next plan's target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History
from enginefleet.api.phases import Phase, phase_of
from enginefleet.api.tuning import ClassTuning, TunedSetting, TuningState
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.calibration import PendingCalibration, calibrate, calibration_for
from enginefleet.controller.decide.placement.orders import NodeOrders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.plan import RolloutPlan
from enginefleet.controller.decide.rollout.tuned_settings import earlier_records, records_for
from enginefleet.controller.decide.tuning.adoption import adopt, proven_settings, withdraw
from enginefleet.controller.decide.tuning.searches import Searcher, choose_searcher, waiting, with_report


@dataclass(frozen=True)
class TuningPlan:
    history: History
    """The history, with the calibrations and the earlier results."""
    records: Sequence[ClassTuning]
    orders: Mapping[tuple[str, str], NodeOrders]
    """The calibration and the searches to run, by node and revision."""


def plan_tuning(rollout: RolloutPlan, placements: Mapping[str, Placement], workload: Workload) -> TuningPlan:
    """Plans the calibration and the searches. `placements` are by release ID."""
    model, history, target = workload.model, rollout.history, rollout.target
    is_steered = target is not None and not model.spec.suspend
    records = _records(model, target) if target and is_steered else list(model.status.tuning or [])
    serving = target if is_steered and target is rollout.deployed and phase_of(history) is Phase.STABLE else None
    is_searched = serving is not None and any(not record.result for record in records)
    history, pending = calibrate(model, history, [*placements.values()], serving if is_searched else None)

    searchers = []
    for index, record in enumerate(records):
        if record.result:
            continue
        found = _searcher(record, serving, model, history, pending)
        records[index] = waiting(record, found) if isinstance(found, str) else with_report(found, workload.context.now)
        searchers += [found] if isinstance(found, Searcher) and not records[index].result else []

    if is_steered:
        records = withdraw(records, rollout, placements, workload)
        records = [_with_state(record, proven_settings(history.last_good, record.subject)) for record in records]
        history = history.replace(earlier_tuning=earlier_records(model, records))
    if serving:
        records = adopt(records, serving, any(searcher.has_idle_gpu for searcher in searchers), workload)
    return TuningPlan(history, records, _orders(pending, searchers))


def _records(model: InferenceModel, target: Placement) -> list[ClassTuning]:
    """Returns a record for each class that is searched. A result outlasts its class's nodes, which may come back."""
    asked = {name: limits for name in target.classes if (limits := model.spec.search_limits(name))}
    if not (asked or model.status.tuning):
        return []
    subject = target.release.tuning_subject
    known = records_for(model, subject)
    records = {name: each for name, each in known.items() if each.setting or each.result}
    for name, limits in asked.items():
        record = known.get(name)
        is_retried = record and record.result and record.result.failed and record.retry != model.retry_token
        if record and record.limits == limits and not is_retried:
            records[name] = record
        elif any(not engine.skipped for engine in target.classes[name]):
            records[name] = ClassTuning(
                name=name,
                state=TuningState.WAITING,
                setting=record and record.setting,
                limits=limits,
                subject=subject,
                retry=model.retry_token,
            )
    return [records[name] for name in sorted(records)]


def _searcher(
    record: ClassTuning,
    serving: Placement | None,
    model: InferenceModel,
    history: History,
    pending: PendingCalibration | None,
) -> Searcher | str:
    """Returns the node that is to search, or what the search waits for."""
    if not serving:
        return "the model is suspended" if model.spec.suspend else "the search runs once the rollout has ended"
    revision = serving.release.revision
    if revision.quantized_precisions and not calibration_for(revision, history, model):
        return pending.message if pending else "no node that holds the model has a running agent"
    return choose_searcher(record, serving) or "no node of this class has the engine and a running agent"


def _with_state(record: ClassTuning, proven: Mapping[str, TunedSetting]) -> ClassTuning:
    """Derives the state of a search that has ended."""
    if not (result := record.result):
        return record
    if result.failed:
        state = TuningState.FAILED
    elif record.is_unused or record.setting != proven.get(record.name):
        state = TuningState.FOUND
    else:
        state = TuningState.TUNED if record.setting else TuningState.UNCHANGED
    return record.replace(state=state, message=record.message if record.postponed_at else result.message)


def _orders(pending: PendingCalibration | None, searchers: Sequence[Searcher]) -> dict[tuple[str, str], NodeOrders]:
    orders = {(pending.node, pending.revision): NodeOrders(calibrate=pending.id)} if pending else {}
    for searcher in searchers:
        before = orders.get(key := (searcher.node.name, searcher.revision), NodeOrders())
        orders[key] = NodeOrders(before.calibrate, (*before.searches, searcher.order))
    return orders
