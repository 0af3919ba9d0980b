import math
import random
import time
from itertools import product

import numpy as np
import pytest

from enginefleet.controller.decide.scaling.mix import Supply, cheapest_mix


def supplies_of(chance, groups, pods, *, spread):
    """Prices are within `spread` of proportional to capacity. The closer they are, the harder the search."""
    capacities = [chance.randint(1, 40) for _ in range(groups)]
    return [
        Supply(key, each, each * chance.uniform(1, spread), chance.randint(0, pods // 2), chance.randint(0, pods))
        for key, each in enumerate(capacities)
    ]


def held(supplies, counts):
    return sum(supply.capacity * counts[supply.key] for supply in supplies)


def weight(supplies, counts):
    return sum(supply.weight_of(counts[supply.key]) for supply in supplies)


def least_weight(supplies, load, least, most):
    """Fills a table of the least weight by pods and by capacity, which is exact for whole capacities."""
    table = np.full((most + 1, load + 1), math.inf, np.float32)
    table[0, 0] = 0
    for supply in supplies:
        new_weight = supply.weight_of(supply.running + 1) - supply.weight_of(supply.running)
        for count, each in ((supply.running, supply.weight), (supply.free, new_weight)):
            # Bundles of 1, 2, 4 and so on pods, and the rest, can make up any count.
            for pods in (min(1 << power, count + 1 - (1 << power)) for power in range(count.bit_length())):
                shifted = np.pad(table[:-pods], ((0, 0), (pods * supply.capacity, 0)), mode="edge")[:, : load + 1]
                np.minimum(table[pods:], shifted + pods * each, out=table[pods:])
    return table[least:, load].min()


def test_a_small_mix_is_the_best_of_all_combinations():
    for seed in range(400):
        chance = random.Random(seed)
        supplies = supplies_of(chance, chance.randint(1, 4), 3, spread=chance.choice([1.05, 4]))
        least = chance.randint(1, 4)
        load, most = chance.choice([0, chance.uniform(0, 150)]), least + chance.randint(0, 6)
        every = product(*(range(supply.running + supply.free + 1) for supply in supplies))
        allowed = [counts for counts in every if sum(counts) <= most]
        enough = [counts for counts in allowed if sum(counts) >= least and held(supplies, counts) >= load]

        mix = cheapest_mix(supplies, load, least, most)

        assert tuple(mix[supply.key] for supply in supplies) in (enough or allowed), seed
        if enough:
            assert weight(supplies, mix) == pytest.approx(min(weight(supplies, counts) for counts in enough)), seed
        else:
            assert held(supplies, mix) == max(held(supplies, counts) for counts in allowed), seed


@pytest.mark.long
@pytest.mark.parametrize("bound", ["neither", "least", "most"])
@pytest.mark.parametrize("spread", [1.05, 4])
def test_a_mix_of_hundreds_of_pods_is_found_quickly_and_is_nearly_the_cheapest(bound, spread):
    ratios, seconds = [], []
    for seed in range(3):
        chance = random.Random(seed)
        supplies = supplies_of(chance, chance.choice([16, 24]), 30, spread=spread)
        load = int(held(supplies, cheapest_mix(supplies, math.inf, 1, 256)) * chance.uniform(0.3, 0.7))
        pods = cheapest_mix(supplies, load, 1, 256).total()
        fewest = next(n for n in range(257) if held(supplies, cheapest_mix(supplies, math.inf, 1, n)) >= load)
        least, most = {"neither": (1, 256), "least": (min(pods * 3 // 2, 256), 256), "most": (1, (pods + fewest) // 2)}[
            bound
        ]

        started = time.process_time()
        mix = cheapest_mix(supplies, load, least, most)
        seconds.append(time.process_time() - started)

        assert least <= mix.total() <= most
        assert held(supplies, mix) >= load
        ratios.append(weight(supplies, mix) / least_weight(supplies, load, least, most))
    print(f"at most {max(ratios):.4f} of the least cost, in at most {max(seconds):.3f} s")
    assert 0.9999 <= min(ratios) <= max(ratios) <= 1.02
    assert max(seconds) < 1
