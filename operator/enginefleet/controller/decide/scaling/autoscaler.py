"""Scales one model to its latency target: gives `policy` what was observed, and records its choice."""

import math
from collections import Counter
from dataclasses import replace

from enginefleet.api.capacity import ScalingRecord
from enginefleet.api.model_status import History
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling import steps
from enginefleet.controller.decide.scaling.cheaper_nodes import wanted_instance_types
from enginefleet.controller.decide.scaling.mix import LEAST_SURCHARGE
from enginefleet.controller.decide.scaling.observation import Observation, observe
from enginefleet.controller.decide.scaling.policy import (
    ANY_GPU,
    Choice,
    Demand,
    Limits,
    Supplies,
    capacity_of,
    choose,
    cost_of,
    pod_capacity,
    running_in,
    with_surcharge,
)
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.decide.scaling.shortfall import why_target_is_missed
from enginefleet.controller.decide.scaling.state import Scaling, mix_of
from enginefleet.controller.decide.scaling.supply import Gpus
from enginefleet.controller.decide.traffic.routers import Routers

_LEAST_RECORDED_CHANGE, _WINDOWS_TO_STEADY = 0.1, 3
_EXIT_SECONDS = 4  # from the end of a pod's drain until its GPU is free


def autoscale(
    options: Autoscaling, history: History, gpus: Gpus, outgoing: Gpus | None, routers: Routers, own: Workload
) -> Scaling:
    """Plans the mix of the pods in `own`. `outgoing` is for the release that a rollout is replacing, if any."""
    load, is_replacing = None if own.is_asleep else routers.load, outgoing is not None
    seen = observe(options, history.scaling or ScalingRecord(), gpus, outgoing, load, own)
    scaling = Scaling(None, seen.gpus, seen.supplies, seen.curves, seen.capacities, load)
    if own.is_asleep or not seen.curves:
        return replace(scaling, record=_without_choice(options, seen, own))
    own.context.run_again_in(options.poll_interval)

    seen, last = _last_choice(seen, own, is_replacing=is_replacing)
    may_shrink = routers.have_seen_all_requests(options.window) and _is_quiet(seen.record, options, own)
    demand = seen.demand(own, may_shrink=may_shrink and not (is_replacing or (load and load.queued)))
    lasted = _seconds_unchanged(seen.record, own)
    demand = replace(demand, is_steady=lasted >= _WINDOWS_TO_STEADY * options.scale_down_after_seconds)
    supplies = with_surcharge(seen.supplies, _move_surcharge(lasted, own))
    if is_replacing:
        supplies, demand = _as_if_running(last, supplies), replace(demand, reserve=_reserve(last, seen, own))
    choice, is_quota_bound = _choose(options, last, supplies, demand, own, is_replacing=is_replacing)

    record = _with_step(options, seen, choice, demand, own)
    are_routed = _reach_all_pods(routers, own)
    record = steps.with_mix(record, choice.mix, seen.gpus, own, is_replacing=is_replacing, are_routed=are_routed)
    scaling = replace(scaling, record=record)
    return replace(
        scaling,
        problem=why_target_is_missed(options, scaling.mix, seen, own, is_quota_bound=is_quota_bound),
        wanted_instance_types=wanted_instance_types(options, replace(scaling, supplies=supplies), demand, own),
    )


def _without_choice(options: Autoscaling, seen: Observation, own: Workload) -> ScalingRecord:
    """Leaves the GPUs to the scheduler, for a model that sleeps or has no measured speed yet."""
    pods = options.min_replicas if own.is_asleep else max(own.wanted_replicas - own.is_moving, options.min_replicas)
    mix = Counter({ANY_GPU: min(pods, options.max_replicas)})
    return steps.with_mix(seen.record.replace(sized_for=None), mix, seen.gpus, own, is_replacing=True)


def _last_choice(seen: Observation, own: Workload, *, is_replacing: bool) -> tuple[Observation, Choice]:
    """Returns the choice to go on from, by what the pods really got."""
    record, running = seen.record, running_in(seen.supplies)
    if record.sized_for is None and running:  # pods that served before are all kept, until the load is known
        record = steps.with_mix(record, running, seen.gpus, own, is_replacing=True).replace(grown_at=own.context.now)
        return replace(seen, record=record), Choice(running, capacity_of(running, seen.supplies))
    if is_replacing or not steps.is_overtaken(record, running):
        return seen, Choice(mix_of(record), record.sized_for or 0)
    record = steps.with_price_labels(record, running)
    mix = mix_of(record)
    if steps.is_overtaken(record, running):
        mix = (mix & running) + Counter({ANY_GPU: 1})  # which `choose` always tries to replace
    return replace(seen, record=record), Choice(mix, record.sized_for or 0)


def _is_quiet(record: ScalingRecord, options: Autoscaling, own: Workload) -> bool:
    """Whether a window has passed since the mix last gained a pod."""
    return not own.paused and (not record.grown_at or own.context.has_passed(options.window, record.grown_at))


def _seconds_unchanged(record: ScalingRecord, own: Workload) -> float:
    since = record.last_step.time if record.last_step else record.grown_at
    return (own.context.now - since).total_seconds() if since else math.inf


def _move_surcharge(lasted: float, own: Workload) -> float:
    """A move must make up for the time in which both pods cost, within as long as the present mix has lasted."""
    overlap = steps.start_seconds(own) + own.model.spec.rollout.drain_seconds + _EXIT_SECONDS
    return max(1 + overlap / max(lasted, 1), LEAST_SURCHARGE)


def _as_if_running(last: Choice, supplies: Supplies) -> Supplies:
    """Counts the mix's pods as running and no others, since a rollout has pods come and go on GPUs outside it."""
    return {group: replace(supply, running=last.mix[group]) for group, supply in supplies.items()}


def _reserve(last: Choice, seen: Observation, own: Workload) -> float:
    """Returns the capacity of the largest pod still to be replaced, if no free GPU could take its place alone."""
    new = [seen.gpus.group_of(pod) for pod in own.of(seen.gpus.placement.release).placed]
    largest, largest_free = (
        max((pod_capacity(group, seen.supplies) for group in groups if group != ANY_GPU), default=0)
        for groups in (steps.unmatched(last.mix, new, seen.supplies), seen.gpus.free)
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


def _with_step(options: Autoscaling, seen: Observation, choice: Choice, demand: Demand, own: Workload) -> ScalingRecord:
    """Records why the mix changes. While it stays, the load's noise must not cause writes."""
    record, before, load = seen.record, mix_of(seen.record), round(choice.sized_for, 3)
    if choice.mix == before:
        is_same = record.sized_for is not None and math.isclose(load, record.sized_for, rel_tol=_LEAST_RECORDED_CHANGE)
        return record if is_same else record.replace(sized_for=load)
    if choice.mix - before and capacity_of(before, seen.supplies) < (demand.now or 0):
        record = record.replace(outgrown=round(seen.rate, 3))
    elif cost_of(choice.mix, seen.supplies) < cost_of(before, seen.supplies):
        record = record.replace(shrunk_at=own.context.now)
    if own.placed or choice.mix.total() > options.min_replicas:  # a model's first pods are no step
        step = steps.scaling_step(before, choice.mix, seen.supplies, _cause(options, seen, demand), own)
        record = record.replace(last_step=step)
    return record.replace(sized_for=load)


def _cause(options: Autoscaling, seen: Observation, demand: Demand) -> str:
    if not seen.load:
        return "the load is not known"
    queued = f", and {seen.load.queued} queued" if seen.load.queued else ""
    window = f", and at most {seen.peak:.4g} in {options.scale_down_after_seconds} s" if demand.peak is not None else ""
    return f"{seen.rate:.4g} requests a second{queued}{window}, for a target of {options.target_latency_ms} ms"


def _reach_all_pods(routers: Routers, own: Workload) -> bool:
    ready = max(len(own.available), own.model.status.available_replicas)  # the latter counts a canary's pods too
    return not routers.silent and routers.counters_of_ready.pods >= ready
