"""Has one node calibrate a model that is to be quantized, and keeps the result for every later build."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginefleet.api.calibration import Calibration, CalibrationReport
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History, StoredCalibration
from enginefleet.api.names import fingerprint
from enginefleet.api.revision import Revision
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.state import Placement

_EARLIER_KEPT = 2  # beside those in use, for a rollback


@dataclass(frozen=True)
class PendingCalibration:
    id: str
    node: str
    revision: str
    """The revision whose assignment carries the order."""
    message: str


def stored_calibration(revision: Revision, history: History) -> StoredCalibration | None:
    if not (precisions := set(revision.quantized_precisions)):
        return None
    same = (each for each in history.calibrations if each.calibration.key == revision.calibration_key)
    return next((each for each in same if each.calibration.recipes.keys() >= precisions), None)


def calibration_for(revision: Revision, history: History, model: InferenceModel) -> Calibration | None:
    """Returns the recipes to build with. The retry annotation makes those that were refused be worked out again."""
    if not (stored := stored_calibration(revision, history)):
        return None
    is_refused = any(stored.calibration.recipes[name].problem for name in revision.quantized_precisions)
    return None if is_refused and stored.retry != model.retry_token else stored.calibration


def calibrate(
    model: InferenceModel, history: History, placements: Sequence[Placement], searched: Placement | None
) -> tuple[History, PendingCalibration | None]:
    """Stores a calibration that has ended, and returns the next one that a build or the search needs."""
    for placement in placements:
        for part in placement.parts:
            revision = part.release.revision
            if not revision.quantized_precisions or revision.is_outdated or calibration_for(revision, history, model):
                continue
            order = _order_id(revision, model)
            is_needed = placement is searched or _lacks_quantized_engine(part)
            if not (is_needed and (node := _calibrator(part, order, model.namespace))):
                continue
            report = _report(node, order)
            if not (report and report.calibration):
                detail = f": {report.message}" if report and report.message else ""
                message = f"node {node.name} calibrates the model{detail}"
                return history, PendingCalibration(order, node.name, revision.name, message)
            ended = StoredCalibration(calibration=report.calibration, retry=model.retry_token)
            history = _with_stored(history, ended, placements)
    return history, None


def is_quantized(revision: Revision, gpu_class: str) -> bool:
    return bool(revision.quantized_precisions) and revision.for_class(gpu_class).engine.precision in QUANTIZED


def _order_id(revision: Revision, model: InferenceModel) -> str:
    return fingerprint([model.metadata.uid, revision.calibration_key, revision.quantized_precisions, model.retry_token])


def _lacks_quantized_engine(placement: Placement) -> bool:
    unready = (e.gpu_class for node in placement.nodes.values() for e in node.wanted if not e.is_ready)
    return any(is_quantized(placement.release.revision, name) for name in set(unready))


def _calibrator(placement: Placement, order: str, namespace: str) -> EligibleNode | None:
    revision = placement.release.revision
    sources = revision.source_digests(namespace)

    def rank(node: EligibleNode) -> tuple[object, ...]:
        report = _report(node, order)
        return (
            not (report and report.calibration),
            not (report and report.is_running),
            node.is_faulty,
            any(engine.state.is_at_work for engine in node.agent.engines),
            all(job.calibrate != order for job in node.gpu_node.assignments),
            any(key not in node.agent.sources for key in sources),
            not any(node.gpu_node.order(revision.name, engine.gpu_class).compile for engine in node.wanted),
            node.name,
        )

    able = (node for node in placement.nodes.values() if node.agent_is_up and node.agent.runtime == revision.runtime)
    return min((node for node in able if node.wanted), key=rank, default=None)


def _report(node: EligibleNode, order: str) -> CalibrationReport | None:
    return next((report for report in node.agent.calibrations if report.id == order), None)


def _with_stored(history: History, new: StoredCalibration, placements: Sequence[Placement]) -> History:
    in_use = {placement.release.revision.calibration_key for placement in placements}
    same = [old.calibration for old in history.calibrations if old.calibration.key == new.calibration.key]
    recipes = {name: recipe for each in (*same, new.calibration) for name, recipe in each.recipes.items()}
    others = [old for old in history.calibrations if old.calibration not in same]
    earlier = [old for old in others if old.calibration.key not in in_use][:_EARLIER_KEPT]
    kept = [old for old in others if old.calibration.key in in_use or old in earlier]
    return history.replace(calibrations=[new.replace(calibration=new.calibration.replace(recipes=recipes)), *kept])
