"""Decides whether a model's mix of pods grows, shrinks, moves or stays. It knows only numbers.

The mix grows as soon as the load exceeds its capacity. It gets cheaper only when the highest load of a whole window
would have fitted with room to spare.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median

from enginefleet.api.capacity import GpuGroup
from enginefleet.controller.decide.scaling.mix import Supply, cheapest_mix

ANY_GPU = GpuGroup()
"""The group of the pods for which no GPU is free. They wait for one, as any pending pod does."""

HEADROOM = 1.05
"""A new mix holds this many times the load."""

Mix = Counter[GpuGroup]
Supplies = Mapping[GpuGroup, Supply[GpuGroup]]


@dataclass(frozen=True)
class Demand:
    """What a mix must hold, in requests a second."""

    now: float | None = None
    """The present load. It is None while it cannot be read."""
    peak: float | None = None
    """The highest load of the window. It is None while the mix must not get cheaper."""
    reserve: float = 0
    """Further capacity to start on free GPUs, since a rollout is about to stop as much."""
    is_steady: bool = True
    """Whether the load has stopped falling. Until then cheap pods stay, since they will let the dear ones go."""


@dataclass(frozen=True)
class Limits:
    least: int
    most: int
    new_pods: int
    """How many pods may start beside those that run."""
    may_stop_pods: bool = True


@dataclass(frozen=True)
class Choice:
    mix: Mix
    sized_for: float
    """The load that the mix was chosen for, headroom included."""


def choose(last: Choice, supplies: Supplies, demand: Demand, limits: Limits) -> Choice:
    """Returns the next choice. The part of the last mix that cannot be had any more is chosen again."""
    kept, now = _attainable(last.mix, supplies, limits), demand.now or 0
    must_grow = capacity_of(last.mix, supplies) < now
    load = last.sized_for if demand.peak is None else min(last.sized_for, max(demand.peak, now) * HEADROOM)
    load = max(load, now * HEADROOM if must_grow else now)
    is_whole = kept == last.mix and limits.least <= kept.total() <= limits.most

    if is_whole and not (must_grow or demand.reserve):
        if demand.peak is None:
            return last
        cheaper = _cheaper(last, supplies, max(demand.peak, now) * HEADROOM, limits)
        return cheaper if demand.is_steady or _is_as_good_value(cheaper.mix, last.mix, supplies) else last
    # Growth only adds pods, as long as that can hold the load. A GPU that is given up is not free again for a while.
    fits = kept.total() <= limits.most
    mix = _extended(kept, supplies, max(load, now + demand.reserve), limits) if fits else kept
    must_replace = capacity_of(mix, supplies) < load if must_grow else demand.peak is not None
    if not fits or (limits.may_stop_pods and must_replace):
        mix = _cheapest(supplies, load, limits)
    still_waiting = last.mix[ANY_GPU] - (mix - last.mix).total() if demand.peak is None else 0
    return Choice(mix + _waiting(mix, supplies, load, limits, still_waiting), load)


def choose_preferred(supplies: Supplies, replicas: int, moves: int) -> Mix:
    """Returns `replicas` pods on the best ranked GPUs, of which at most `moves` take the place of running ones."""
    ranked = sorted(supplies.values(), key=lambda supply: supply.rank)
    running = [supply for supply in ranked for _ in range(supply.running)][:replicas]
    free = [supply for supply in ranked for _ in range(min(supply.free, moves))][:moves]
    best = sorted([*running, *free], key=lambda supply: supply.rank)[: len(running)]
    return Counter(supply.key for supply in best) + Counter({ANY_GPU: replicas - len(best)})


def capacity_of(mix: Mapping[GpuGroup, int], supplies: Supplies) -> float:
    """Returns what the pods hold. One that waits for any GPU counts as a typical one."""
    return sum(pods * pod_capacity(group, supplies) for group, pods in mix.items())


def pod_capacity(group: GpuGroup, supplies: Supplies) -> float:
    if group == ANY_GPU:
        return median([supply.capacity for supply in supplies.values() if supply.capacity] or [0])
    return supplies[group].capacity if group in supplies else 0


def cost_of(mix: Mapping[GpuGroup, int], supplies: Supplies) -> float:
    return sum(pods * supplies[group].price for group, pods in mix.items() if group in supplies)


def with_surcharge(supplies: Supplies, surcharge: float) -> Supplies:
    return {group: replace(supply, surcharge=surcharge) for group, supply in supplies.items()}


def on_gpus(mix: Mix) -> Mix:
    """Returns the mix without the pods that wait for any GPU."""
    return mix - Counter({ANY_GPU: mix[ANY_GPU]})


def running_in(supplies: Supplies) -> Mix:
    return +Counter({group: supply.running for group, supply in supplies.items()})


def _attainable(mix: Mix, supplies: Supplies, limits: Limits) -> Mix:
    usable = Counter({group: s.running + s.free for group, s in supplies.items() if s.capacity})
    kept = mix & usable
    return kept if (kept - running_in(supplies)).total() <= limits.new_pods else kept & running_in(supplies)


def _cheaper(last: Choice, supplies: Supplies, load: float, limits: Limits) -> Choice:
    mix = _cheapest(supplies, load, limits)
    was, would_be = (sum(supplies[group].weight_of(pods) for group, pods in m.items()) for m in (last.mix, mix))
    is_enough = capacity_of(mix, supplies) >= load and mix.total() >= limits.least
    return Choice(mix, load) if is_enough and would_be < was * (1 - 1e-9) else last


def _is_as_good_value(mix: Mix, other: Mix, supplies: Supplies) -> bool:
    own, others = (
        sum(supplies[group].weight for group in m.elements()) / capacity_of(m, supplies) for m in (mix, other)
    )
    return own <= others * 1.001


def _cheapest(supplies: Supplies, load: float, limits: Limits) -> Mix:
    """Returns the cheapest mix. If too many of its pods are new, it returns a step toward it, with the largest."""
    mix = cheapest_mix([*supplies.values()], load, limits.least, limits.most)
    new = sorted((mix - running_in(supplies)).elements(), key=lambda group: -supplies[group].capacity)
    if len(new) <= limits.new_pods:
        return mix
    allowed = Counter(new[: limits.new_pods])
    narrowed = [replace(supply, free=allowed[group]) for group, supply in supplies.items()]
    return cheapest_mix(narrowed, load, limits.least, limits.most)


def _extended(kept: Mix, supplies: Supplies, load: float, limits: Limits) -> Mix:
    """Returns the kept pods, and the cheapest further ones with which they hold the load."""
    starting = kept - running_in(supplies)
    rest = {
        group: replace(s, running=max(s.running - kept[group], 0), free=s.free - starting[group])
        for group, s in supplies.items()
    }
    left = Limits(max(limits.least - kept.total(), 0), limits.most - kept.total(), limits.new_pods - starting.total())
    return kept + _cheapest(rest, load - capacity_of(kept, supplies), left)


def _waiting(mix: Mix, supplies: Supplies, load: float, limits: Limits, still_waiting: int) -> Mix:
    """Returns the pods that the load or `minReplicas` needs, and no free GPU is left for.

    Those that are `still_waiting` stay while any is needed, so that a node autoscaler is not asked back and forth.
    """
    typical, missing = pod_capacity(ANY_GPU, supplies), load - capacity_of(mix, supplies)
    room = min(limits.most - mix.total(), limits.new_pods - (mix - running_in(supplies)).total())
    for_load = min(max(math.ceil(missing / typical), still_waiting), room) if typical and missing > 0 else 0
    return +Counter({ANY_GPU: max(for_load, limits.least - mix.total())})
