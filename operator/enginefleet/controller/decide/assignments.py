"""Tell each node what to hold: who compiles, who copies, and from whom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.gpunode import Assignment, EngineOrder, EngineState, Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import PinnedSource
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.controller.decide.placement import Copy, Placement, Site

FAN_OUT = 3
"""How many nodes copy from one node at a time. Each then feeds as many again."""
_BUILDERS_TRIED = 3  # so that a build that always fails backs off, rather than tour the fleet
_AT_WORK = (EngineState.FETCHING, EngineState.BUILDING, EngineState.VERIFYING)


@dataclass(frozen=True)
class Needs:
    """What the rest of the model's plan adds to its assignments."""

    source: PinnedSource | None
    source_pod: Offer | None
    urgent: bool
    recheck: Mapping[str, str]


def assign(
    model: InferenceModel, placement: Placement, others: Sequence[Placement], needs: Needs
) -> dict[str, Assignment]:
    """By node. `others` are the model's other releases, whose files may serve this one."""
    revision = placement.release.revision
    orders = {
        (node, gpu_class): order
        for gpu_class in placement.classes
        for node, order in _order_class(model, placement, [placement, *others], gpu_class).items()
    }
    holders = source_holders(model, placement, others)
    pinned = needs.source
    is_pinned = pinned is not None and pinned.digest == revision.source_digest
    template = Assignment(
        namespace=model.namespace,
        model=model.name,
        token=model.transfer_token,
        revision=revision,
        engines=[],
        source_bytes=pinned.size_bytes if pinned and is_pinned else 0,
        timeout_seconds=model.spec.build.timeout_seconds,
        share_gpu=model.spec.build.share_gpu,
        share_engine=model.spec.build.scope == "Class",
        retry=model.retry_token,
    )
    source_key = revision.source_key(model.namespace)
    assignments = {}
    for name, site in placement.sites.items():
        if not (engines := [orders[name, copy.gpu_class] for copy in site.wanted]):
            continue
        sources = []
        if source_key not in site.agent.sources and any(order.compile or order.peers for order in engines):
            nearest = sorted(holders, key=lambda holder: fingerprint([name, holder.node.name]))[:2]
            sources = [_offer(model, holder, f"sources/{source_key}", revision.source_digest) for holder in nearest]
            sources += [needs.source_pod] if needs.source_pod and is_pinned else []
        assignments[name] = template.replace(
            engines=engines,
            sources=sources,
            urgent=needs.urgent and not all(copy.is_ready for copy in site.wanted),
            recheck=needs.recheck.get(name, ""),
        )
    return assignments


def source_holders(model: InferenceModel, placement: Placement, others: Sequence[Placement]) -> list[Site]:
    """Nodes that have this revision's source, and have used it for this model, whose token then opens it."""
    key = placement.release.revision.source_key(model.namespace)
    found = {
        name: site
        for other in [placement, *others]
        if other.release.revision.source_digest == placement.release.revision.source_digest
        for name, site in other.sites.items()
        if site.agent_is_up and key in site.agent.sources and any(_has_begun(copy) for copy in site.wanted)
    }
    return list(found.values())


def lacks_source(model: InferenceModel, placement: Placement, others: Sequence[Placement]) -> bool:
    """Whether some node needs the source, and cannot have it from a peer."""
    key = placement.release.revision.source_key(model.namespace)
    needy = [
        copy
        for site in placement.sites.values()
        if key not in site.agent.sources
        for copy in site.wanted
        if not copy.is_ready
    ]
    if any(copy.problem and copy.problem.stage == Stage.FETCH for copy in needy):
        return True
    return bool(needy) and not source_holders(model, placement, others)


def _order_class(
    model: InferenceModel, placement: Placement, placements: Sequence[Placement], gpu_class: str
) -> dict[str, EngineOrder]:
    copies = [copy for copy in placement.classes[gpu_class] if not copy.skipped]
    if model.spec.build.scope == "Node":
        return dict.fromkeys((copy.node for copy in copies), EngineOrder(gpu_class=gpu_class, compile=True))
    orders = dict.fromkeys((copy.node for copy in copies), EngineOrder(gpu_class=gpu_class))
    runtime = placement.release.revision.runtime
    needy = [c for c in copies if not c.is_ready and placement.sites[c.node].agent.runtime == runtime]
    if not needy:
        return orders
    if offers := _engine_offers(model, placement, placements, gpu_class):
        takers = [c for c in needy if placement.sites[c.node].agent_is_up and not (c.has_stalled or _is_blocked(c))]
        takers.sort(key=lambda copy: (not _is_at_work(copy), _attempts(copy), copy.node))
        for index, copy in enumerate(takers[: FAN_OUT * len(offers)]):
            peers = [offers[(index + spare) % len(offers)] for spare in range(min(2, len(offers)))]
            orders[copy.node] = EngineOrder(gpu_class=gpu_class, peers=peers)
    else:
        orders[_elect_builder(placement, needy).node] = EngineOrder(gpu_class=gpu_class, compile=True)
    return orders


def _engine_offers(
    model: InferenceModel, placement: Placement, placements: Sequence[Placement], gpu_class: str
) -> list[Offer]:
    key = placement.release.revision.engine_key(model.namespace, gpu_class)
    offers = {
        copy.node: _offer(model, other.sites[copy.node], f"engines/{key}", copy.report.digest)
        for other in placements
        if other.release.revision.engine_key(model.namespace, gpu_class) == key
        for copy in other.classes.get(gpu_class, [])
        if copy.is_ready and copy.report and copy.report.digest and other.sites[copy.node].agent_is_up
    }
    return [offers[node] for node in sorted(offers)]


def _elect_builder(placement: Placement, candidates: Sequence[Copy]) -> Copy:
    revision = placement.release.revision.name

    def fitness(copy: Copy) -> tuple[object, ...]:
        site = placement.sites[copy.node]
        elected = (revision, copy.gpu_class) in site.gpu_node.compiling
        return (
            not site.agent_is_up,
            not copy.has_stalled,  # the model's own fault would only repeat on the next node
            not (elected and _is_at_work(copy)),
            _is_blocked(copy),
            not _attempts(copy),
            not elected,
            fingerprint([revision, copy.node]),
        )

    shortlist = sorted(candidates, key=fitness)[:_BUILDERS_TRIED]
    return min(shortlist, key=lambda copy: (*fitness(copy)[:4], _attempts(copy)))


def _offer(model: InferenceModel, site: Site, path: str, digest: str) -> Offer:
    return Offer(
        url=f"{site.agent.url}/{path}",
        certificate=site.agent.certificate or "",
        token=model.transfer_token,
        digest=digest,
    )


def _is_at_work(copy: Copy) -> bool:
    return copy.report is not None and copy.report.state in _AT_WORK


def _has_begun(copy: Copy) -> bool:
    past_fetching = (EngineState.BUILDING, EngineState.VERIFYING, EngineState.READY, EngineState.FAILED)
    return copy.report is not None and copy.report.state in past_fetching


def _is_blocked(copy: Copy) -> bool:
    """Whether the node could not start now even if it were asked to."""
    waits_for_gpu = copy.report is not None and copy.report.reason == "WaitingForGpu"
    return waits_for_gpu or (copy.problem is not None and copy.problem.stage == Stage.CHECK)


def _attempts(copy: Copy) -> int:
    return copy.report.attempts if copy.report else 0
