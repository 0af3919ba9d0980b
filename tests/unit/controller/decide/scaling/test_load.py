import numpy as np
import pytest

from enginefleet.controller.decide.scaling.load import peak_rate, present_rate

SPAN = 60


def poisson(seed, *spells):
    """Returns the arrivals of each second, for spells of a rate and a length. The newest is first."""
    chance = np.random.default_rng(seed)
    return [int(count) for rate, seconds in spells for count in chance.poisson(rate, seconds)]


@pytest.mark.parametrize("rate", [0.5, 5, 50, 5000])
def test_chance_is_seldom_taken_for_a_burst(rate):
    samples = [poisson(seed, (rate, SPAN)) for seed in range(1000)]
    assert sum(present_rate(arrivals, SPAN) > sum(arrivals) / SPAN for arrivals in samples) <= 10


@pytest.mark.parametrize(("rate", "seconds"), [(2, 8), (10, 2), (100, 1)])
def test_a_fourfold_step_shows_within_seconds(rate, seconds):
    found = [present_rate(poisson(seed, (4 * rate, seconds), (rate, SPAN)), SPAN) for seed in range(200)]
    assert sum(3 * rate < each < 7 * rate for each in found) >= 180


def test_the_peak_remembers_a_burst_anywhere_in_the_window():
    for age in range(115):
        assert peak_rate(poisson(age, (20, age), (100, 5), (20, 115 - age)), SPAN) > 80


def test_any_arrivals_give_rates_between_their_mean_and_their_busiest_second():
    for seed in range(500):
        chance = np.random.default_rng(seed)
        spells = [(chance.choice([0, 1, 30, 900]), chance.integers(20)) for _ in range(chance.integers(5))]
        arrivals, span = poisson(seed, *spells), int(chance.integers(2, 61))
        recent = arrivals[:span]
        mean = sum(recent) / max(len(recent), 1)
        assert mean <= present_rate(arrivals, span) <= max(recent, default=0), seed
        assert mean <= peak_rate(arrivals, span) <= max(arrivals, default=0), seed
