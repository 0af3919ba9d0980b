"""Seeded properties of `choose`, on random fleets, mixes and loads."""

import random
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from enginefleet.api.capacity import GpuGroup
from enginefleet.controller.decide.scaling.load import peak_rate, present_rate, with_memory
from enginefleet.controller.decide.scaling.mix import Supply
from enginefleet.controller.decide.scaling.policy import (
    ANY_GPU,
    Choice,
    Demand,
    Limits,
    capacity_of,
    choose,
    running_in,
)

GROUPS = [GpuGroup(classes=[name]) for name in "abcd"]


def cases(count=900):
    """Yields mixes whose pods all run, some of which are outside limits that have just been edited."""
    for seed in range(count):
        chance = random.Random(seed)
        supplies = {
            group: Supply(group, chance.uniform(2, 40), chance.uniform(0.3, 8), *chance.choices(range(4), k=2))
            for group in GROUPS[: chance.randint(1, 4)]
        }
        running, least = running_in(supplies), chance.randint(1, 3)
        most, now = least + chance.randint(0, 8), chance.choice([None, 0, *(chance.uniform(0, 150) for _ in "123")])
        peak = None if now is None else chance.choice([None, now * chance.uniform(1, 1.5)])
        limits = Limits(least, most, max(most + 1 - running.total(), 0), may_stop_pods=chance.random() < 0.8)
        last = Choice(running, capacity_of(running, supplies) * chance.uniform(0.5, 1))
        yield seed, last, supplies, Demand(now, peak), limits


def on_gpus(mix):
    return mix - Counter({ANY_GPU: mix[ANY_GPU]})


def carried_out(choice, supplies, limits):
    """Returns the supplies and limits once the choice's pods run, and the others have stopped."""
    mix = on_gpus(choice.mix)
    after = {g: replace(s, running=mix[g], free=s.running + s.free - mix[g]) for g, s in supplies.items()}
    return after, replace(limits, new_pods=limits.most + 1 - mix.total())


def at_rest(choice, supplies, demand, limits):
    for _ in range(12):
        choice, last = choose(choice, supplies, demand, limits), choice
        if choice.mix == last.mix and on_gpus(choice.mix) == running_in(supplies):
            return choice, supplies
        supplies, limits = carried_out(choice, supplies, limits)
    return None, supplies


def test_a_choice_is_within_the_limits_and_the_supply():
    for seed, last, supplies, demand, limits in cases():
        mix = choose(last, supplies, demand, limits).mix
        assert limits.least <= mix.total() <= limits.most, seed
        assert (mix - last.mix).total() <= limits.new_pods, seed
        assert all(mix[group] <= supply.running + supply.free for group, supply in supplies.items()), seed


def test_without_a_peak_no_pod_is_dropped_unless_the_mix_must_grow():
    for seed, last, supplies, demand, limits in cases():
        mix, held = choose(last, supplies, replace(demand, peak=None), limits).mix, capacity_of(last.mix, supplies)
        if last.mix.total() <= limits.most:
            may_swap = limits.may_stop_pods and held < (demand.now or 0)
            assert capacity_of(on_gpus(mix), supplies) >= held - 1e-9 if may_swap else mix >= last.mix, seed


def test_repeated_choices_come_to_rest_and_hold_the_load_if_any_mix_can():
    for seed, last, supplies, demand, limits in cases():
        choice, after = at_rest(last, supplies, demand, limits)
        assert choice, seed
        every = product(
            *([supply.capacity * n for n in range(supply.running + supply.free + 1)] for supply in after.values())
        )
        counts = product(*(range(supply.running + supply.free + 1) for supply in after.values()))
        most = max(sum(held) for held, pods in zip(every, counts, strict=True) if sum(pods) <= limits.most)
        if limits.may_stop_pods:
            assert capacity_of(on_gpus(choice.mix), after) >= min(demand.now or 0, most) - 1e-9, seed


def test_a_choice_stands_while_its_pods_have_yet_to_start():
    for seed, last, supplies, demand, limits in cases():
        choice = choose(last, supplies, demand, limits)
        # A new pod begins a window without a peak.
        later = replace(demand, peak=None) if choice.mix - last.mix else demand
        assert choose(choice, supplies, later, limits).mix == choice.mix, seed


@pytest.mark.long
def test_a_steady_random_load_seldom_changes_the_mix():
    """Plays 100 default windows at each of 30 rates, so that some rates are on the edge between two mixes."""
    window, span, changes = 120, 60, {}
    for seed, rate in enumerate(np.geomspace(1, 300, 30)):
        fleet = zip(GROUPS, (4, 9, 19, 38), (0.5, 0.8, 4, 7), strict=True)
        supplies, limits = (
            {group: Supply(group, holds, price, 0, 6) for group, holds, price in fleet},
            Limits(1, 24, 25),
        )
        arrivals = np.random.default_rng(seed).poisson(rate, 106 * window).tolist()
        choice, grown_at, outgrown, changes[rate] = Choice(Counter(), 0), 0, 0, 0
        for now in range(window, len(arrivals), window // 8):
            seen = arrivals[now - window : now][::-1]
            peak = with_memory(peak_rate(seen, span), outgrown, span)
            demand = Demand(present_rate(seen, span), peak if now - grown_at >= window else None)
            choice, last = choose(choice, supplies, demand, limits), choice
            supplies, limits = carried_out(choice, supplies, limits)
            outgrown = demand.now if capacity_of(last.mix, supplies) < demand.now else outgrown
            grown_at = now if choice.mix - last.mix else grown_at
            changes[rate] += choice.mix != last.mix and now > 6 * window
    assert max(changes.values()) <= 6, changes
    assert sum(changes.values()) <= 2 * len(changes), changes


def test_cheap_pods_stay_while_a_falling_load_still_needs_a_dear_one():
    cheap, dear = GROUPS[:2]
    supplies = {cheap: Supply(cheap, 10, 1, running=2), dear: Supply(dear, 40, 8, running=1)}
    last, limits = Choice(Counter({cheap: 2, dear: 1}), 60), Limits(1, 8, 6)
    assert choose(last, supplies, Demand(30, 30, is_steady=False), limits) == last
    assert choose(last, supplies, Demand(15, 15, is_steady=False), limits).mix == {cheap: 2}
    assert choose(last, supplies, Demand(30, 30), limits).mix == {dear: 1}


def test_pods_that_wait_for_a_gpu_stay_while_the_load_is_not_held():
    group, limits = GROUPS[0], Limits(1, 8, 8)
    last = Choice(Counter({group: 1, ANY_GPU: 2}), 22)
    assert choose(last, {group: Supply(group, 11.5, 1, running=1)}, Demand(20), limits).mix == last.mix
    assert choose(last, {group: Supply(group, 23, 1, running=1)}, Demand(20), limits).mix == {group: 1}
