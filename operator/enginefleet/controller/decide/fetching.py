"""Run a source pod while something is not pinned, or while a node lacks what no other node can give it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from enginefleet.controller.decide.agenda import Agenda
from enginefleet.controller.decide.assignments import lacks_source
from enginefleet.controller.decide.placement import Placement
from enginefleet.controller.decide.policies import fitted
from enginefleet.controller.decide.source import SourceState
from enginefleet.controller.decide.target import Target
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.source_pod import source_pod, source_pod_name
from enginefleet.controller.questions import LimitsOf, QuotasOf
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.kube.kinds import POD


def plan_fetch(
    source: SourceState, target: Target, placements: Sequence[Placement], snapshot: ModelSnapshot, agenda: Agenda
) -> SourceState:
    return replace(source, pods=tuple(for_source(source, target, placements, snapshot, agenda)))


def for_source(
    source: SourceState, target: Target, placements: Sequence[Placement], snapshot: ModelSnapshot, agenda: Agenda
) -> Iterator[Desired]:
    model, pinned = snapshot.model, source.current
    if model.spec.suspend or source.stalled or source.pod_is_outdated or target.problem:
        return
    of_this_source = (p for p in placements if pinned and p.release.revision.source_digest == pinned.digest)
    if pinned and not any(
        lacks_source(model, placement, placements, is_offered=bool(source.offer)) for placement in of_this_source
    ):
        return
    resources = model.spec.source_resources or snapshot.settings.source.resources
    if not (model.spec.source_resources or (POD, model.namespace, source_pod_name(model)) in snapshot.objects):
        limits, quotas = agenda.ask(LimitsOf(model.namespace)), agenda.ask(QuotasOf(model.namespace))
        resources = fitted(resources, limits or [], quotas or [])
    yield source_pod(model, pinned, resources, snapshot.settings)
