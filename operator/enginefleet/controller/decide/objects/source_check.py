"""Fetches an earlier release's files while `enginefleet rollback` asks whether its source still has them.

The pod is the one that the edited spec would get, so a rollback that goes ahead downloads nothing twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from enginefleet.api.names import CHECK_RELEASE_ANNOTATION
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.releases import SourceCheck
from enginefleet.controller.decide.common.pod_problems import pod_problem
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.objects.fetching import build_source_pod
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.releases.rollback import cached_sources, resumed, rolled_back
from enginefleet.controller.decide.source.state import observe_source
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.snapshot import ModelSnapshot


@dataclass(frozen=True)
class SourceCheckPlan:
    status: SourceCheck | None = None
    pod: Desired | None = None


def plan_source_check(
    placements: Sequence[Placement], snapshot: ModelSnapshot, context: PlanContext
) -> SourceCheckPlan:
    model, last = snapshot.model, snapshot.model.status.source_check
    request = model.metadata.annotations.get(CHECK_RELEASE_ANNOTATION, "")
    name = request.partition(".")[0]
    record = next((record for record in model.status.releases if record.name == name), None)
    if not (record and (kept := model.status.history.release_specs.get(name))):
        return SourceCheckPlan()
    if last and last.request == request and last.problem:
        return SourceCheckPlan(last)

    earlier = resumed(rolled_back(model, record, kept))
    snapshot = replace(snapshot, model=earlier)
    source = observe_source(snapshot)
    parts = kept.parts_not_in(cached_sources(placements, snapshot)) | source.pins.missing(earlier)
    if problem := source.problem or (source.pod and pod_problem(source.pod, context, Stage.FETCH)):
        return SourceCheckPlan(SourceCheck(request=request, problem=Problem.model_validate(problem.to_json())))
    is_found = source.is_current and parts <= (source.supplied or {}).keys()
    pod = build_source_pod(source.download_of(parts), snapshot, context) if parts or source.pod else None
    return SourceCheckPlan(SourceCheck(request=request, found=is_found), pod)
