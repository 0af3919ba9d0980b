"""Gathers what `policy` needs to scale one model to its latency target, and records the result."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from enginefleet.api.capacity import ScalingRecord
from enginefleet.api.model_status import History
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling import steps
from enginefleet.controller.decide.scaling.cheaper_nodes import wanted_instance_types
from enginefleet.controller.decide.scaling.correction import Evidence, corrected, weigh, with_rows
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.load import peak_rate, present_rate, with_backlog, with_memory
from enginefleet.controller.decide.scaling.mix import LEAST_SURCHARGE
from enginefleet.controller.decide.scaling.policy import (
    ANY_GPU,
    Choice,
    Demand,
    Limits,
    Supplies,
    capacity_of,
    choose,
    running_in,
    with_surcharge,
)
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.decide.scaling.shortfall import why_target_is_missed
from enginefleet.controller.decide.scaling.state import Scaling, mix_of
from enginefleet.controller.decide.scaling.supply import Gpus, capacities_at
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.views.router import RouterLoad

_WINDOWS_AVOIDED = 2


def autoscale(
    options: Autoscaling, history: History, gpus: Gpus, outgoing: Gpus | None, routers: Routers, own: Workload
) -> Scaling:
    """Plans the mix of the pods in `own`. `outgoing` is for the release that a rollout is replacing, if any."""
    context = own.context
    record = steps.with_avoided(history.scaling or ScalingRecord(), gpus, own, options.window * _WINDOWS_AVOIDED)
    gpus, measured = replace(gpus, avoided=record.avoided), _slowest_curves(gpus, outgoing)
    record = with_rows(record, routers.load)
    measured = {name: curve.with_rows(record.rows_per_request) for name, curve in measured.items()}
    if own.is_asleep or not measured:
        pods = options.min_replicas if own.is_asleep else max(own.wanted_replicas, options.min_replicas)
        waiting = Counter({ANY_GPU: min(pods, options.max_replicas)})
        record = steps.with_mix(record.replace(sized_for=0), waiting, gpus, own, is_replacing=True)
        return _observed(options, record, gpus, measured, own)

    context.run_again_in(options.poll_interval)
    record, evidence = _learn(options, _observed(options, record, gpus, measured, own), measured, routers.load, own)
    scaling = replace(_observed(options, record, gpus, measured, own), load=routers.load)
    supplies, running = scaling.supplies, running_in(scaling.supplies)

    last = Choice(mix_of(record), record.sized_for)
    if not record.sized_for and running:  # pods that served before are all kept, until the load is known
        last = Choice(running, capacity_of(running, supplies))
        record = steps.with_mix(record, running, gpus, own, is_replacing=True).replace(grown_at=context.now)
    elif outgoing:
        supplies = _as_if_running(last, supplies)
    elif steps.is_overtaken(record, running):
        last = replace(last, mix=(last.mix & running) + Counter({ANY_GPU: 1}))

    may_shrink = routers.have_seen_all_requests(options.window) and not outgoing and _is_quiet(record, options, own)
    demand = _demand(scaling, own, may_shrink=may_shrink)
    if outgoing:
        demand = replace(demand, reserve=_reserve(last, scaling, gpus, own))
    supplies = with_surcharge(supplies, _move_surcharge(record, own))
    choice, is_quota_bound = _choose(options, last, supplies, demand, own, is_replacing=bool(outgoing))

    if choice.mix != (before := mix_of(record)) and (running or choice.mix.total() > options.min_replicas):
        step = steps.scaling_step(before, choice.mix, supplies, _cause(options, scaling.load, demand), own)
        record = record.replace(last_step=step)
    if (load := scaling.load) and choice.mix - last.mix and capacity_of(last.mix, supplies) < (demand.now or 0):
        record = record.replace(outgrown=float(f"{present_rate(load.arrivals, load.span_seconds, load.queued):.4g}"))
    ready = max(len(own.available), own.model.status.available_replicas)  # the latter counts a canary's pods too
    are_routed = not routers.silent and routers.counters_of_ready.pods >= ready
    record = steps.with_mix(record, choice.mix, gpus, own, is_replacing=bool(outgoing), are_routed=are_routed)
    # A mix that is sized for no load must still be told from one that was never sized.
    scaling = replace(scaling, record=record.replace(sized_for=max(float(f"{choice.sized_for:.4g}"), 1e-6)))
    is_beyond_help = evidence is not None and evidence.is_beyond_help(record)
    return replace(
        scaling,
        problem=why_target_is_missed(options, scaling, is_quota_bound=is_quota_bound, is_beyond_help=is_beyond_help),
        wanted_instance_types=wanted_instance_types(options, scaling, demand, own),
    )


def _slowest_curves(gpus: Gpus, outgoing: Gpus | None) -> dict[str, Curve]:
    """Returns each class's curve. In a rollout, it is that of the slower release."""
    both: Sequence[tuple[str, Curve]] = [*gpus.curves.items(), *(outgoing.curves.items() if outgoing else ())]
    return dict(sorted(both, key=lambda entry: -entry[1].max_rate))


def _observed(
    options: Autoscaling, record: ScalingRecord, gpus: Gpus, measured: dict[str, Curve], own: Workload
) -> Scaling:
    curves = {name: curve.slowed(record.slowdown) for name, curve in measured.items()}
    obtainable = {name for group in gpus.free + gpus.groups_of(own.placed) for name in group.classes}
    capacities = capacities_at(options.target_seconds, curves, obtainable)
    return Scaling(record, gpus, gpus.supplies(capacities, own.placed), curves, capacities)


def _learn(
    options: Autoscaling, scaling: Scaling, measured: dict[str, Curve], load: RouterLoad | None, own: Workload
) -> tuple[ScalingRecord, Evidence | None]:
    assert scaling.record
    assert scaling.gpus
    now = own.context.now
    changes = [*(pod.ready_at for pod in own.available), step.time if (step := scaling.record.last_step) else None]
    is_settled = all(now - change >= options.window for change in changes if change)
    capacity = capacity_of(scaling.gpus.groups_of(own.available), scaling.supplies)
    if not (load and (evidence := weigh(load, measured, options.target_seconds, capacity, is_settled=is_settled))):
        return scaling.record, None
    return corrected(scaling.record, evidence, options.window, own.context, is_settled=is_settled), evidence


def _as_if_running(last: Choice, supplies: Supplies) -> Supplies:
    """Counts the mix's pods as running and no others, since a rollout has pods come and go on GPUs outside it."""
    return {group: replace(supply, running=last.mix[group]) for group, supply in supplies.items()}


def _is_quiet(record: ScalingRecord, options: Autoscaling, own: Workload) -> bool:
    """Whether a window has passed since the mix last gained a pod."""
    return not own.paused and (not record.grown_at or own.context.has_passed(options.window, record.grown_at))


def _move_surcharge(record: ScalingRecord, own: Workload) -> float:
    """A move must make up for the time in which both pods cost, within as long as the present mix has lasted."""
    overlap = steps.start_seconds(own) + own.model.spec.rollout.drain_seconds
    since = record.last_step.time if record.last_step else record.grown_at
    lasted = (own.context.now - since).total_seconds() if since else math.inf
    return max(1 + overlap / max(lasted, 1), LEAST_SURCHARGE)


def _demand(scaling: Scaling, own: Workload, *, may_shrink: bool) -> Demand:
    assert scaling.gpus
    assert scaling.record
    if not (load := scaling.load):
        return Demand()
    ready, lost = own.available, steps.lost_pods(own)
    # Where most pods fail, more would only fail too.
    unusable = capacity_of(scaling.gpus.groups_of(lost if len(lost) <= len(ready) else []), scaling.supplies)
    capacity = capacity_of(scaling.gpus.groups_of(ready), scaling.supplies)
    now = with_backlog(
        present_rate(load.arrivals, load.span_seconds, load.queued), load.queued, capacity, steps.start_seconds(own)
    )
    peak = with_memory(peak_rate(load.arrivals, load.span_seconds), scaling.record.outgrown, load.span_seconds)
    return Demand(now + unusable * bool(now), peak + unusable * bool(peak) if may_shrink else None)


def _reserve(last: Choice, scaling: Scaling, gpus: Gpus, own: Workload) -> float:
    """Returns the capacity of the largest pod still to be replaced, if no free GPU could take its place alone."""
    new = [gpus.group_of(pod) for pod in own.of(gpus.placement.release).placed]
    left = steps.unmatched(last.mix, new, scaling.supplies)
    largest, largest_free = (
        max((capacity_of({group: 1}, scaling.supplies) for group in groups if group != ANY_GPU), default=0)
        for groups in (left, gpus.free)
    )
    return largest if 0 < largest_free < largest else 0


def _choose(
    options: Autoscaling, last: Choice, supplies: Supplies, demand: Demand, own: Workload, *, is_replacing: bool
) -> tuple[Choice, bool]:
    """Returns the choice, and whether a quota limits it. Quotas are looked up only for a choice with new pods."""
    running = running_in(supplies)
    room = max(options.max_replicas + 1 - running.total(), 0)
    limits = Limits(options.min_replicas, options.max_replicas, room, may_stop_pods=not is_replacing)
    choice = choose(last, supplies, demand, limits)
    wanted = (choice.mix - running).total()
    # A pod that is being created may be in the quota's count before it is in the cache.
    if not (choice.mix - last.mix or own.is_over_quota) or (allowed := pods_within_quota(own, room)) >= wanted:
        return choice, False
    most = max(min(options.max_replicas, running.total() + allowed), options.min_replicas)
    return choose(last, supplies, demand, replace(limits, most=most, new_pods=allowed)), True


def _cause(options: Autoscaling, load: RouterLoad | None, demand: Demand) -> str:
    if not load:
        return "the load is not known"
    now, peak = present_rate(load.arrivals, load.span_seconds, load.queued), peak_rate(load.arrivals, load.span_seconds)
    queued = f", and {load.queued} queued" if load.queued else ""
    window = f", and at most {peak:.4g} in {options.scale_down_after_seconds} s" if demand.peak is not None else ""
    return f"{now:.4g} requests a second{queued}{window}, for a target of {options.target_latency_ms} ms"
