"""Derives from a model's placements what it requires of each node, and which pods must leave theirs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from enginefleet.api.gpunode import PROTOCOL_VERSION, Assignment
from enginefleet.api.tokens import Tokens
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.assignments import AssignmentInputs, assign, with_comparison
from enginefleet.controller.decide.placement.comparison import PendingComparison
from enginefleet.controller.decide.placement.orders import NodeOrders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.source.state import SourceState
from enginefleet.controller.decide.source.tokens import for_earlier_agent
from enginefleet.controller.fleet import Share
from enginefleet.controller.snapshot import NodeRequirements
from enginefleet.controller.views import Pod


def node_requirements(
    placements: Sequence[Placement],
    standby: Sequence[Placement],
    source: SourceState,
    shares: Mapping[str, Sequence[Share]],
    comparison: PendingComparison | None,
    orders: Mapping[tuple[str, str], NodeOrders],
    workload: Workload,
    tokens: Tokens,
) -> dict[str, NodeRequirements]:
    """Returns the requirements by node. The first placement is the newest release's, and `standby` gets no labels."""
    model = workload.model
    inputs = AssignmentInputs(
        tokens=tokens,
        source=source.pinned,
        source_pod=source.offers,
        urgent=len(workload.available) < workload.replicas,
        recheck={pod.node: pod.metadata.uid for pod in workload.placed if pod.complaints},
        orders=orders,
    )
    everything = [*placements, *standby]
    assignments: dict[str, dict[str, Assignment]] = {name: {} for placement in everything for name in placement.nodes}
    ready: dict[str, set[str]] = {name: set() for name in assignments}
    for placement in everything:
        others, revision = [other for other in everything if other is not placement], placement.release.revision
        is_first = placement is placements[0] or "" != placement.release.part_of == placements[0].release.part_of
        for node in placement.ready_nodes if placement in placements else ():
            ready[node.name].add(revision.name)
        for name, assignment in assign(model, placement, others, inputs).items():
            agent = placement.nodes[name].agent
            is_current = agent.protocol_version == PROTOCOL_VERSION
            # An upgraded agent can keep an older runtime's engines, but can build no more of them.
            can_make = is_current and (is_first or agent.runtime == revision.runtime)
            if can_make or revision.name in agent.interfaces:
                adapted = assignment if is_current else for_earlier_agent(assignment, model)
                assignments[name].setdefault(revision.name, adapted)
    if comparison and comparison.order and comparison.node:
        own = assignments[comparison.node]
        own[comparison.revision] = with_comparison(
            own[comparison.revision], comparison.node, comparison.order, model, placements
        )
    awaited = {name for p in placements if p.replacement for name in p.replacement.awaited(p.nodes)}
    required = {
        name: NodeRequirements(tuple(by_revision.values()), tuple(sorted(ready[name])), name in awaited)
        for name, by_revision in assignments.items()
    }
    for name in {node.name for placement in placements for node in placement.nodes.values() if node.shared}:
        seen = {placement.release.id: placement.nodes[name] for placement in placements if name in placement.nodes}
        needs = {release: node.need for release, node in seen.items() if node.shared}
        owner = model.namespace, model.short_name
        required[name] = replace(required[name], needs=needs, shares=tuple(shares.get(name, ())), model=owner)
    return required


def stranded_pods(placements: Sequence[Placement], workload: Workload) -> list[Pod]:
    """Returns the pods that cannot start on their node or answer wrongly there. Removing a ready label evicts none."""
    known = {placement.release.revision.name for placement in placements}
    held = {(p.release.revision.name, node.name) for p in placements for node in p.ready_nodes}
    wrong = {(p.release.revision.name, name) for p in placements for name in p.outvoted}
    return [
        pod
        for pod in workload.placed
        if (not pod.ready or (pod.revision, pod.node) in wrong)
        and pod.revision in known
        and (pod.revision, pod.node) not in held
    ]
