"""Builds each node's assignment for a revision: which nodes compile, which copy, and from whom."""

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from enginefleet.api.gpunode import Assignment, ComparisonOrder, EngineOrder, EngineState, Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.api.revision import Revision
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.api.tokens import Tokens, legacy_token, owner_of, token_hash
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.placement.calibration import calibration_for, is_quantized, stored_calibration
from enginefleet.controller.decide.placement.eligibility import EligibleNode, NodeEngine, is_local
from enginefleet.controller.decide.placement.orders import NodeOrders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.views.interning import compact, parse_shared

FAN_OUT = 3
"""How many nodes copy from one node at a time. Each of them then serves as many again."""
_BUILDERS_TRIED = 3  # so that a build that always fails backs off, rather than try every node
_T = TypeVar("_T")


@dataclass(frozen=True)
class AssignmentInputs:
    """What the rest of the model's plan contributes to its assignments."""

    tokens: Tokens
    source: PinnedSource | None
    source_pod: Sequence[Offer]
    urgent: bool
    recheck: Mapping[str, str]
    """By node, a value whose change makes the agent check its plans again."""
    orders: Mapping[tuple[str, str], NodeOrders]
    """The calibration and the searches, by node and revision."""


def assign(
    model: InferenceModel, placement: Placement, others: Sequence[Placement], inputs: AssignmentInputs
) -> dict[str, Assignment]:
    """Returns the assignments by node. `others` are the model's other releases, whose files this one may reuse."""
    revision = placement.release.revision
    orders = {
        (node, gpu_class): order
        for gpu_class in placement.classes
        for node, order in _order_class(
            model, placement, [placement, *others], gpu_class, inputs.tokens.transfer
        ).items()
    }
    template = Assignment(
        namespace=model.namespace,
        model=model.name,
        token=inputs.tokens.transfer,
        log_token_hash=token_hash(inputs.tokens.log),
        owner=owner_of(legacy_token(model.metadata)),
        revision=parse_shared(
            Revision, revision.without_defaults()
        ),  # so that comparing it with a node's costs nothing
        engines=[],
        source_bytes=_source_bytes(model, revision, inputs.source),
        timeout_seconds=model.spec.build.timeout_seconds,
        share_gpu=model.spec.build.share_gpu,
        share_engine=model.spec.build.scope == "Class",
        verbose_log=model.spec.build.verbose_log,
        steady_speed=bool(model.spec.autoscaling)
        or (model.spec.router_settings.enabled and len(placement.classes) > 1),
        retry=model.retry_token,
    )
    compact(template)
    digests = revision.source_digests(model.namespace)
    suppliers = {
        key: {str(supplier.agent.url): supplier for supplier in nodes_with_source(model, key, [placement, *others])}
        for key in digests
    }

    @cache
    def offer_at(key: str, url: str) -> Offer:
        return _offer(template.token, suppliers[key][url], f"sources/{key}", digests[key])

    def offers_of(key: str, node: str, own: Sequence[EngineOrder]) -> list[Offer]:
        peers = (offer_at(key, url) for url in _source_urls(node, own, suppliers[key]))
        return [*peers, *(offer for offer in inputs.source_pod if offer.digest == digests[key])]

    first_in_line = {engine.node for engines in placement.classes.values() for engine in engines[: FAN_OUT + 1]}
    # An agent serves files only for the models that it is assigned, and these nodes may hold nothing but the previous
    # good revision.
    only_sources = {
        supplier.name
        for found in suppliers.values()
        for supplier in found.values()
        if not any(supplier.name in other.nodes for other in others)
    }
    calibration = calibration_for(revision, model.status.history, model)
    settled: dict[tuple[str, ...], Assignment] = {}
    assignments = {}
    for name, eligible in placement.nodes.items():
        if not (own := [orders[name, engine.gpu_class] for engine in eligible.wanted]):
            continue
        lacking, recheck = [key for key in digests if key not in eligible.agent.sources], inputs.recheck.get(name, "")
        building = [order for order in own if order.compile or order.peers]
        extra = inputs.orders.get((name, revision.name))
        has_work = bool(building or extra)
        if not (has_work or recheck) and all(engine.is_ready for engine in eligible.wanted):
            classes = tuple(order.gpu_class for order in own)
            assignments[name] = settled[classes] = settled.get(classes) or template.replace(engines=own)
        # Telling every node that it must wait would double the writes, so a node is told when its turn comes.
        elif (
            has_work
            or not lacking
            or name in first_in_line
            or name in only_sources
            or _has_reported(eligible, revision.name)
        ):
            assignment = template.replace(
                engines=own,
                sources=[offer for key in lacking for offer in offers_of(key, name, own)] if has_work else [],
                urgent=inputs.urgent and not all(engine.is_ready for engine in eligible.wanted),
                recheck=recheck,
            )
            if extra:
                assignment = assignment.replace(calibrate=extra.calibrate, searches=list(extra.searches))
            if calibration and (extra or any(is_quantized(revision, order.gpu_class) for order in building)):
                assignment = assignment.replace(calibration=calibration)
            assignments[name] = compact(assignment)
    return assignments


def with_comparison(
    assignment: Assignment, node: str, order: ComparisonOrder, model: InferenceModel, placements: Sequence[Placement]
) -> Assignment:
    """Adds the order to a node's assignment, with peers that have the serving revision's files if the node does not."""
    key = order.baseline.source_key(model.namespace)
    own = next(p for p in placements if p.release.revision.name == assignment.revision.name and node in p.nodes)
    peers = [] if key in own.nodes[node].agent.sources else nodes_with_source(model, key, placements)[:2]
    offers = [_offer(assignment.token, peer, f"sources/{key}", order.baseline.source_digest) for peer in peers]
    canary, serving = (stored_calibration(each, model.status.history) for each in (assignment.revision, order.baseline))
    order = order.replace(sources=offers, calibration=serving and serving.calibration)
    return assignment.replace(comparison=order, calibration=canary and canary.calibration)


def _source_bytes(model: InferenceModel, revision: Revision, pinned: PinnedSource | None) -> int:
    pins = filter(None, [pinned, *model.status.history.earlier_sources.values()])
    return next((pin.size_bytes for pin in pins if pin.digest == revision.source_digest), 0)


def _has_reported(eligible: EligibleNode, revision: str) -> bool:
    """Whether the node's agent has already reported on the revision."""
    return revision in eligible.agent.interfaces or any(engine.report for engine in eligible.engines)


def _source_urls(node: str, orders: Sequence[EngineOrder], suppliers: Collection[str]) -> list[str]:
    """Returns the peers that supply the engine, so that FAN_OUT limits sources too, or else any two that have it."""
    engine_peers = dict.fromkeys(peer.url.partition("/engines/")[0] for order in orders for peer in order.peers)
    return [url for url in engine_peers if url in suppliers] or _with_spare(list(suppliers), zlib.crc32(node.encode()))


def _with_spare(offers: Sequence[_T], first: int) -> list[_T]:
    """Returns the offer at index `first`, and the next one as a backup."""
    return [offers[(first + step) % len(offers)] for step in range(min(2, len(offers)))]


def nodes_with_source(model: InferenceModel, key: str, placements: Sequence[Placement]) -> list[EligibleNode]:
    """Returns the nodes that cache this source and have used it for this model, whose token then gives access to it."""
    using = [p for p in placements if key in p.release.revision.source_digests(model.namespace)]
    digest = using[0].release.revision.source_digests(model.namespace)[key]
    # The previous good revision has no placement, but nodes keep it.
    earlier = model.status.history.earlier_sources
    revisions = [name for name, pin in earlier.items() if digest in (pin.digest, pin.samples_digest)]
    found = {
        name: eligible
        for placement in (placements if revisions else using)
        for name, eligible in placement.nodes.items()
        if eligible.agent_is_up and key in eligible.agent.sources
        if (placement in using and any(_is_past_fetching(engine) for engine in eligible.wanted))
        or any(revision in eligible.agent.interfaces for revision in revisions)
    }
    return list(found.values())


def lacks_source(
    model: InferenceModel, key: str, placement: Placement, placements: Sequence[Placement], *, is_offered: bool
) -> bool:
    """Whether some node needs this source and cannot get it from a peer, or may be copying it from the source pod."""
    unready = [
        engine
        for eligible in placement.nodes.values()
        if key not in eligible.agent.sources
        for engine in eligible.wanted
        if not engine.is_ready
    ]
    if any(engine.problem and engine.problem.stage == Stage.FETCH for engine in unready):
        return True
    if is_offered and any(_may_be_copying(placement, engine) for engine in unready):
        return True
    return bool(unready) and not nodes_with_source(model, key, placements)


def _order_class(
    model: InferenceModel, placement: Placement, placements: Sequence[Placement], gpu_class: str, token: str
) -> dict[str, EngineOrder]:
    """Returns the order for each node of one GPU class."""
    engines = [engine for engine in placement.classes[gpu_class] if not engine.skipped]
    if model.spec.build.scope == "Node":
        return dict.fromkeys((engine.node for engine in engines), EngineOrder(gpu_class=gpu_class, compile=True))
    orders = dict.fromkeys((engine.node for engine in engines), EngineOrder(gpu_class=gpu_class))
    runtime = placement.release.revision.runtime
    unready = [c for c in engines if not c.is_ready and placement.nodes[c.node].agent.runtime == runtime]
    if not unready:
        return orders
    if offers := _engine_offers(model, placement, placements, gpu_class, token):
        copiers = [
            c
            for c in unready
            if placement.nodes[c.node].agent_is_up and not (c.has_stalled or _is_blocked(placement, c))
        ]
        for node, peers in _match_peers(placement, copiers, offers).items():
            orders[node] = compact(EngineOrder(gpu_class=gpu_class, peers=peers))
    else:
        searchers = {record.node for record in model.status.tuning or [] if record.name == gpu_class and record.setting}
        with_plans = _with_plans(placement, placements, gpu_class).union(filter(None, searchers))
        builder = _elect_builder(placement, unready, model.namespace, with_plans)
        orders[builder.node] = EngineOrder(gpu_class=gpu_class, compile=True)
    return orders


def _match_peers(
    placement: Placement, copiers: Sequence[NodeEngine], offers: Sequence[Offer]
) -> dict[str, list[Offer]]:
    """Returns the peers that each node copies from.

    A node keeps its peers until it fails, since its download may be running. The others share the free places.
    """
    valid = {offer.url: offer for offer in offers}
    load: Counter[str] = Counter()
    matched = {}
    for engine in copiers:
        peers = placement.nodes[engine.node].gpu_node.order(placement.release.revision.name, engine.gpu_class).peers
        is_backing_off = engine.report is not None and engine.report.state == EngineState.FAILED
        is_valid = peers and (first := valid.get(peers[0].url)) and first == peers[0].replace(token=first.token)
        if is_valid and not is_backing_off and load[peers[0].url] < FAN_OUT:
            matched[engine.node] = [valid[peer.url] for peer in peers if peer.url in valid]
            load[peers[0].url] += 1
    waiting = [engine for engine in copiers if engine.node not in matched]
    waiting.sort(key=lambda engine: (not _is_at_work(engine), _attempts(engine), engine.node))
    places = (index for turn in range(FAN_OUT) for index, offer in enumerate(offers) if load[offer.url] <= turn)
    return matched | {engine.node: _with_spare(offers, index) for engine, index in zip(waiting, places, strict=False)}


def _engine_offers(
    model: InferenceModel, placement: Placement, placements: Sequence[Placement], gpu_class: str, token: str
) -> list[Offer]:
    key = placement.release.revision.engine_key(model.namespace, gpu_class)
    offers = {
        engine.node: _offer(token, other.nodes[engine.node], f"engines/{key}", engine.report.digest)
        for other in placements
        if other.release.revision.engine_key(model.namespace, gpu_class) == key
        for engine in other.classes.get(gpu_class, [])
        if engine.is_ready and engine.report and engine.report.digest and other.nodes[engine.node].agent_is_up
    }
    return [offers[node] for node in sorted(offers)]


def _with_plans(placement: Placement, placements: Sequence[Placement], gpu_class: str) -> set[str]:
    """Returns the nodes that hold some of a repository's plans, and so would compile only the others."""
    wanted = {*placement.release.revision.plan_keys(gpu_class).values()}
    sharing = (p for p in placements if wanted.intersection(p.release.revision.plan_keys(gpu_class).values()))
    return {engine.node for other in sharing for engine in other.classes.get(gpu_class, []) if engine.is_ready}


def _elect_builder(
    placement: Placement, candidates: Sequence[NodeEngine], namespace: str, with_plans: Collection[str]
) -> NodeEngine:
    """Chooses the one node that compiles the engine for its GPU class. After a rollback, one may still have it."""
    revision = placement.release.revision
    engine_key, sources = revision.engine_key(namespace, candidates[0].gpu_class), revision.source_digests(namespace)

    def rank(engine: NodeEngine) -> tuple[object, ...]:
        eligible = placement.nodes[engine.node]
        elected = eligible.gpu_node.order(revision.name, engine.gpu_class).compile
        return (
            not eligible.agent_is_up,
            not engine.is_doomed,  # the model's own fault would only repeat on the next node
            not (elected and _is_at_work(engine)),
            _is_blocked(placement, engine),
            not _attempts(engine),
            not elected,
            revision.name not in eligible.agent.interfaces,
            engine.node not in with_plans,
            any(key not in eligible.agent.sources for key in sources),
            fingerprint([engine_key, engine.node]),  # two revisions that share an engine then share its builder
        )

    shortlist = sorted(candidates, key=rank)[:_BUILDERS_TRIED]
    return min(shortlist, key=lambda engine: (*rank(engine)[:4], _attempts(engine)))


def _offer(token: str, eligible: EligibleNode, path: str, digest: str) -> Offer:
    return Offer(
        url=f"{eligible.agent.url}/{path}", certificate=eligible.agent.certificate or "", token=token, digest=digest
    )


def _is_at_work(engine: NodeEngine) -> bool:
    return engine.report is not None and engine.report.state.is_at_work


def _may_be_copying(placement: Placement, engine: NodeEngine) -> bool:
    """Whether the node may be downloading. One that has its order starts before it reports."""
    node = placement.nodes[engine.node]
    order = node.gpu_node.order(placement.release.revision.name, engine.gpu_class)
    return node.agent_is_up and (_is_at_work(engine) if engine.report else bool(order.compile or order.peers))


def _is_past_fetching(engine: NodeEngine) -> bool:
    past_fetching = (EngineState.BUILDING, EngineState.VERIFYING, EngineState.READY, EngineState.FAILED)
    return engine.report is not None and engine.report.state in past_fetching


def _is_blocked(placement: Placement, engine: NodeEngine) -> bool:
    """Whether the node could not start now even if it were asked to."""
    waits_for_gpu = engine.report is not None and engine.report.reason in (WaitReason.GPU, WaitReason.GPU_MEMORY)
    fails_its_checks = engine.problem is not None and engine.problem.stage == Stage.CHECK and is_local(engine.problem)
    return waits_for_gpu or fails_its_checks or placement.nodes[engine.node].is_faulty


def _attempts(engine: NodeEngine) -> int:
    return engine.report.attempts if engine.report else 0
