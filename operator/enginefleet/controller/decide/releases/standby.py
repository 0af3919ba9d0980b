"""Keeps the previous release on nodes while they come and go, so that a rollback neither downloads nor builds.

The model's nodes retain it with no assignment. It is assigned, with no label and no pods, only while a GPU class has
too few copies among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.gpunode import EngineState
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.releases import ReleaseRecord, ReleaseSpec
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode, eligible_node
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.releases.rollback import previous_release, resumed, rolled_back
from enginefleet.controller.decide.rollout.target import choose_target
from enginefleet.controller.decide.source.pins import recall_pins
from enginefleet.controller.snapshot import ModelSnapshot

COPIES = 2
"""How many nodes of each GPU class hold the previous release."""


@dataclass(frozen=True)
class Standby:
    revisions: Sequence[str] = ()
    """The revisions that the model's nodes retain."""
    placements: Sequence[Placement] = ()
    """Those of them that are assigned, each with the nodes that have it and those that are to get it."""


def plan_standby(
    model: InferenceModel, placements: Sequence[Placement], workload: Workload, snapshot: ModelSnapshot
) -> Standby:
    """Plans the standby. `model` has this plan's status."""
    history, in_use = model.status.history, {placement.release.revision.name for placement in placements}
    record = previous_release(model, model.status.releases, history.release_specs)
    kept = history.release_specs.get(record.name) if record else None
    if not (record and kept) or in_use.issuperset(kept.revisions):
        return Standby([history.previous_revision] if history.previous_revision else [])

    own = {name: node for placement in placements for name, node in placement.nodes.items() if node.wanted}
    known = sorted({*own, *(name for nodes in snapshot.held.values() for name in nodes)})
    if len(known) == len(own) and all(_has_copy(node, kept.revisions) for node in own.values()):
        return Standby(kept.revisions)
    parts = []
    for part in _parts_of(model, record, kept, snapshot):
        nodes = {name: node for name in known if (node := eligible_node(snapshot.fleet, name, part)) and node.wanted}
        parts.append(_place(Placement(part, nodes), own, workload))
    return Standby(kept.revisions, [placement for placement in parts if placement.nodes])


def _parts_of(
    model: InferenceModel, record: ReleaseRecord, kept: ReleaseSpec, snapshot: ModelSnapshot
) -> list[Release]:
    """Returns what a rollback would deploy. After an upgrade that is another revision, which is not prepared."""
    earlier = resumed(rolled_back(model, record, kept))
    pins = recall_pins(earlier)
    source = None if pins.missing(earlier) else pins.for_status(earlier)
    release = choose_target(earlier, model.status.history, source, snapshot.settings).release
    return [part for part in release.parts if part.revision.name in kept.revisions] if release else []


def _place(candidates: Placement, own: Mapping[str, EligibleNode], workload: Workload) -> Placement:
    revision = candidates.release.revision.name
    holders = [node for node in candidates.nodes.values() if revision in node.agent.interfaces]
    # Verification takes a GPU, so the engines and pods that serve come first.
    is_calm = len(workload.available) >= workload.replicas
    chosen = []
    for engines in candidates.classes.values() if holders else ():
        nodes = [candidates.nodes[engine.node] for engine in engines if not engine.skipped]
        staying = [node for node in nodes if node.name in own and node.is_promising]
        lacking = [node for node in staying if not _has_copy(node, [revision])]
        wanted = lacking[: max(COPIES - len(staying) + len(lacking), 0)]
        givers = [node for node in nodes if node in holders][:COPIES]
        if wanted:
            chosen += givers or holders[:1]  # a new class needs the model's files from another
            chosen += [node for node in wanted if is_calm and all(e.is_ready for e in own[node.name].wanted)]
        elif not staying:
            chosen += givers
    return Placement(candidates.release, {node.name: node for node in chosen})


def _has_copy(node: EligibleNode, revisions: Sequence[str]) -> bool:
    """Whether the node has one of the revisions, and is not still working on it for another of its GPU classes."""
    reports = (node.gpu_node.engines.get((name, engine.gpu_class)) for name in revisions for engine in node.wanted)
    is_done = all(report is None or report.state == EngineState.READY for report in reports)
    return is_done and any(name in node.agent.interfaces for name in revisions)
