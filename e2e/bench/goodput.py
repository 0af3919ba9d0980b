"""The highest rate at which 99% of requests are answered in time, under an open-loop load."""

import random
import time

from e2e.clients import open_loop

_TRIAL_SECONDS, _TRIALS = 10, 6


async def goodput(address: str, limit_seconds: float, low: float, high: float) -> float:
    """By bisection between two rates. Gives the highest that passed, which is 0 if none did."""
    best = 0.0
    for trial in range(_TRIALS):
        rate = (low + high) / 2
        if await _share_in_time(address, rate, limit_seconds, seed=trial) >= 0.99:
            best = low = rate
        else:
            high = rate
    return best


async def _share_in_time(address: str, rate: float, limit_seconds: float, seed: int) -> float:
    """The arrivals are Poisson, with a known count."""
    chance = random.Random(seed)
    moments = sorted(chance.uniform(0, _TRIAL_SECONDS) for _ in range(round(rate * _TRIAL_SECONDS)))
    calls = await open_loop.send(address, time.monotonic() + 0.2, moments)
    return sum(call.seconds <= limit_seconds for call in calls) / len(calls)
