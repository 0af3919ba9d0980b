"""Tell each node what to hold: who compiles, who copies, and from whom."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from enginefleet.api.gpunode import Assignment, EngineOrder, EngineState, Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import PinnedSource
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.api.revision import Revision
from enginefleet.controller.decide.placement import Copy, Placement, Site
from enginefleet.controller.sharing import lean, shared

FAN_OUT = 3
"""How many nodes copy from one node at a time. Each then feeds as many again."""
_BUILDERS_TRIED = 3  # so that a build that always fails backs off, rather than tour the fleet
_AT_WORK = (EngineState.FETCHING, EngineState.BUILDING, EngineState.VERIFYING)
_T = TypeVar("_T")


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
    pinned = needs.source
    is_pinned = pinned is not None and pinned.digest == revision.source_digest
    template = Assignment(
        namespace=model.namespace,
        model=model.name,
        token=model.transfer_token,
        revision=shared(Revision, revision.without_defaults()),  # so that comparing it with a node's costs nothing
        engines=[],
        source_bytes=pinned.size_bytes if pinned and is_pinned else 0,
        timeout_seconds=model.spec.build.timeout_seconds,
        share_gpu=model.spec.build.share_gpu,
        share_engine=model.spec.build.scope == "Class",
        retry=model.retry_token,
    )
    lean(template)
    source_key = revision.source_key(model.namespace)
    holders = {str(holder.agent.url): holder for holder in source_holders(model, placement, others)}

    @cache
    def offer_at(url: str) -> Offer:
        return _offer(model, holders[url], f"sources/{source_key}", revision.source_digest)

    source_pod = [needs.source_pod] if needs.source_pod and is_pinned else []
    first_in_line = {copy.node for copies in placement.classes.values() for copy in copies[: FAN_OUT + 1]}
    settled: dict[tuple[str, ...], Assignment] = {}
    assignments = {}
    for name, site in placement.sites.items():
        if not (engines := [orders[name, copy.gpu_class] for copy in site.wanted]):
            continue
        has_source, recheck = source_key in site.agent.sources, needs.recheck.get(name, "")
        has_work = any(order.compile or order.peers for order in engines)
        if not (has_work or recheck) and all(copy.is_ready for copy in site.wanted):
            classes = tuple(order.gpu_class for order in engines)
            assignments[name] = settled[classes] = settled.get(classes) or template.replace(engines=engines)
        # Telling a thousand nodes that they must wait would double the writes, so they hear when it is their turn.
        elif has_work or has_source or name in first_in_line or _knows(site, revision.name):
            fetches = has_work and not has_source
            assignments[name] = template.replace(
                engines=engines,
                sources=[*map(offer_at, _source_urls(name, engines, holders)), *source_pod] if fetches else [],
                urgent=needs.urgent and not all(copy.is_ready for copy in site.wanted),
                recheck=recheck,
            )
    return assignments


def _knows(site: Site, revision: str) -> bool:
    return revision in site.agent.interfaces or any(copy.report for copy in site.copies)


def _source_urls(node: str, engines: Sequence[EngineOrder], holders: Collection[str]) -> list[str]:
    """From the peers that feed the engine, so that FAN_OUT holds for sources too. Else from any two holders."""
    feeders = dict.fromkeys(peer.url.partition("/engines/")[0] for order in engines for peer in order.peers)
    return [url for url in feeders if url in holders] or _with_spare(list(holders), zlib.crc32(node.encode()))


def _with_spare(offers: Sequence[_T], first: int) -> list[_T]:
    return [offers[(first + step) % len(offers)] for step in range(min(2, len(offers)))]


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
        for node, peers in _match_peers(placement, takers, offers).items():
            orders[node] = EngineOrder(gpu_class=gpu_class, peers=peers)
    else:
        key = placement.release.revision.engine_key(model.namespace, gpu_class)
        orders[_elect_builder(placement, needy, key).node] = EngineOrder(gpu_class=gpu_class, compile=True)
    return orders


def _match_peers(placement: Placement, takers: Sequence[Copy], offers: Sequence[Offer]) -> dict[str, list[Offer]]:
    """A node keeps its peers until it fails, since its download may be running. The rest share the free places."""
    valid = {offer.url: offer for offer in offers}
    load: Counter[str] = Counter()
    matched = {}
    for copy in takers:
        peers = placement.sites[copy.node].gpu_node.order(placement.release.revision.name, copy.gpu_class).peers
        is_backing_off = copy.report is not None and copy.report.state == EngineState.FAILED
        if peers and not is_backing_off and valid.get(peers[0].url) == peers[0] and load[peers[0].url] < FAN_OUT:
            matched[copy.node] = [valid[peer.url] for peer in peers if peer.url in valid]
            load[peers[0].url] += 1
    waiting = [copy for copy in takers if copy.node not in matched]
    waiting.sort(key=lambda copy: (not _is_at_work(copy), _attempts(copy), copy.node))
    places = (index for turn in range(FAN_OUT) for index, offer in enumerate(offers) if load[offer.url] <= turn)
    return matched | {copy.node: _with_spare(offers, index) for copy, index in zip(waiting, places, strict=False)}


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


def _elect_builder(placement: Placement, candidates: Sequence[Copy], engine_key: str) -> Copy:
    revision = placement.release.revision.name

    def fitness(copy: Copy) -> tuple[object, ...]:
        site = placement.sites[copy.node]
        elected = site.gpu_node.order(revision, copy.gpu_class).compile
        return (
            not site.agent_is_up,
            not copy.has_stalled,  # the model's own fault would only repeat on the next node
            not (elected and _is_at_work(copy)),
            _is_blocked(copy),
            not _attempts(copy),
            not elected,
            fingerprint([engine_key, copy.node]),  # two revisions that share an engine then share its builder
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
