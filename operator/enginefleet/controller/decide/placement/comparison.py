"""Gets the difference between a canary and the release that serves: from what is known, or from one node's agent."""

from dataclasses import dataclass
from textwrap import wrap

from enginefleet.api.difference import Difference
from enginefleet.api.gpunode import ComparisonOrder, ComparisonReport
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import fingerprint
from enginefleet.api.revision import Revision
from enginefleet.api.spec.llm import HASH_DIGITS
from enginefleet.api.spec.repository import ENSEMBLE
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.formats import FORMATS


@dataclass(frozen=True)
class PendingComparison:
    """A comparison that has not ended. `node` is None while no node can run it."""

    message: str
    node: str | None = None
    revision: str = ""
    """The revision whose assignment carries the order."""
    order: ComparisonOrder | None = None


def compare(model: InferenceModel, canary: Placement, baseline: Placement) -> Difference | PendingComparison:
    new, old = canary.release, baseline.release
    steps = {FORMATS[release.revision.format].compare_step for release in (new, old)}
    if new.revision == old.revision:
        found = Difference(relative_error=0, method="nothing, since both releases have the same engines and files")
    elif len(steps) > 1:
        return Difference(not_compared="one release is a language model, and the other is not")
    elif steps == {None}:
        return _by_answer_hashes(canary, baseline)
    elif isinstance(result := _by_agent(model, canary, baseline), PendingComparison):
        return result
    else:
        found = result
    if not found.not_compared and (models := _models_with_new_environment(new, old)):
        gap = f"the env or runtime of {', '.join(models)} changed, and agents run only the ONNX models"
        return found.beside(gap)
    return found


def _models_with_new_environment(new: Release, old: Release) -> list[str]:
    if (new.pod.env, new.revision.runtime) == (old.pod.env, old.revision.runtime):
        return []
    return [model.name for model in new.revision.members or [] if not model.graphs and model.backend != ENSEMBLE]


@dataclass(frozen=True)
class _Candidate:
    """One GPU class of one node that holds the canary's engine."""

    node: EligibleNode
    revision: Revision
    order: ComparisonOrder

    @property
    def report(self) -> ComparisonReport | None:
        return next((report for report in self.node.agent.comparisons if report.id == self.order.id), None)

    @property
    def is_ordered(self) -> bool:
        return any(job.comparison and job.comparison.id == self.order.id for job in self.node.gpu_node.assignments)

    def rank(self) -> tuple[object, ...]:
        """Sorts first the candidate that shows the most, and then the one that will end soonest."""
        baseline, gpu_class, agent, report = self.order.baseline, self.order.gpu_class, self.node.agent, self.report
        is_building = any(engine.state.is_at_work for engine in agent.engines)
        return (
            not (report and (report.difference or report.is_running)),
            self.revision.engine_key("", gpu_class) == baseline.engine_key("", gpu_class),
            self.node.is_faulty,
            baseline.name not in agent.interfaces,
            is_building,
            not self.is_ordered,
            not self.node.free_slots,
            self.node.name,
            gpu_class,
        )


def _by_agent(model: InferenceModel, canary: Placement, baseline: Placement) -> Difference | PendingComparison:
    candidates = []
    for part in canary.parts:
        revision = part.release.revision
        for gpu_class, engines in part.classes.items():
            other = next((p for p in baseline.parts if gpu_class in p.ready_classes), baseline.parts[0]).release
            key = fingerprint([revision.name, other.revision.name, gpu_class, model.retry_token])
            order = ComparisonOrder(id=key, gpu_class=gpu_class, baseline=other.revision)
            nodes = (part.nodes[engine.node] for engine in engines if engine.is_ready)
            candidates += [_Candidate(node, revision, order) for node in nodes if node.agent_is_up]
    if not candidates:
        return PendingComparison("no node that holds the canary's engine has a running agent")
    best = min(candidates, key=_Candidate.rank)
    if (report := best.report) and (found := report.difference):
        return found
    message = f"node {best.node.name} compares them" + (f": {report.message}" if report and report.message else "")
    return PendingComparison(message, best.node.name, best.revision.name, best.order)


def _by_answer_hashes(canary: Placement, baseline: Placement) -> Difference:
    """Compares two language models by their verifications. Like integers, answers count as equal or not."""
    new, old = canary.release.revision, baseline.release.revision
    if why := FORMATS[new.format].why_other_prompts(old, new):
        return Difference(not_compared=why)
    ours, theirs = _answers_by_class(canary), _answers_by_class(baseline)
    if not (ours and theirs):
        return Difference(not_compared="no node reports the answers from the verifications of both releases")
    # Two GPU classes round differently, so the same class is compared where there is one.
    classes = [(name, name) for name in ours if name in theirs] or [(min(ours), min(theirs))]
    pairs = [(ours[one], theirs[other]) for one, other in classes]
    if any(len(one) != len(other) for one, other in pairs):
        return Difference(not_compared="the two releases were verified on different prompts")
    differing, total = max((sum(map(str.__ne__, one, other)), len(one)) for one, other in pairs)
    found = Difference(
        relative_error=float(f"{differing / total:.3g}"),
        example=f"{differing} of {total} answers begin differently" if differing else None,
        real_samples=False,
        method=f"the share of {total} prompts whose greedy answers began differently in the two verifications",
    )
    if new.weights_digest == old.weights_digest and new.source_digest != old.source_digest:
        return found.beside("the chat template changed, and the prompts were sent without it")
    return found


def _answers_by_class(placement: Placement) -> dict[str, list[str]]:
    return {
        name: wrap(engine.report.answer_hashes, HASH_DIGITS)
        for name, engines in placement.classes.items()
        for engine in engines
        if engine.is_ready and engine.report and engine.report.answer_hashes
    }
