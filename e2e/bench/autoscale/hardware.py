"""The benchmark's GPUs, their capacities and the cheapest mix for a rate, all found without the operator's code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from e2e.simulation import gpus

GPUS_PER_CLASS = 2
ON_TIME_SHARE = 0.99
_PEAK_SHARE = 0.7
_SIMULATED_REQUESTS, _BISECTIONS = 1_000_000, 10


@dataclass(frozen=True)
class GpuClass:
    name: str
    card: Callable[[], gpus.Gpu]
    pass_seconds: float
    price: float

    def cards(self) -> list[gpus.Gpu]:
        return [self.card().but(pass_milliseconds=1000 * self.pass_seconds) for _ in range(GPUS_PER_CLASS)]


# Each node has one class, since on a mixed node the device plugin would choose a pod's GPU.
CLASS_OF_NODE = {
    "one": GpuClass("l4-sm89", gpus.l4, 0.2, 0.5),
    "two": GpuClass("rtx-3090-sm86", gpus.rtx_3090, 0.1, 0.8),
    "three": GpuClass("rtx-4090-sm89", gpus.rtx_4090, 0.05, 4),
    "four": GpuClass("a100-sxm4-40gb-sm80", gpus.a100, 0.025, 7),
}
CLASSES = tuple(CLASS_OF_NODE.values())
GPU_COUNT = GPUS_PER_CLASS * len(CLASSES)
TARGET_SECONDS = 10 * max(gpu.pass_seconds for gpu in CLASSES)

Mix = tuple[float, ...]
"""The number of pods on each of `CLASSES`."""


@cache
def capacity(pass_seconds: float) -> float:
    """Returns the highest Poisson rate at which a simulated queue for one GPU answers 99% within the target."""
    gaps = np.random.default_rng(0).exponential(size=_SIMULATED_REQUESTS)
    low, high = 0.0, 1 / pass_seconds
    for _ in range(_BISECTIONS):
        rate = (low + high) / 2
        # Lindley's recursion: a request waits for the work that has piled up since the GPU was last idle.
        surplus = np.cumsum(pass_seconds - gaps / rate)
        seconds = surplus - np.minimum.accumulate(surplus) + pass_seconds
        low, high = (rate, high) if np.mean(seconds <= TARGET_SECONDS) >= ON_TIME_SHARE else (low, rate)
    return low


def capacity_of(mix: Mix) -> float:
    return sum(pods * capacity(gpu.pass_seconds) for pods, gpu in zip(mix, CLASSES, strict=True))


def price_of(mix: Mix) -> float:
    return sum(pods * gpu.price for pods, gpu in zip(mix, CLASSES, strict=True))


def peak_rate() -> float:
    return _PEAK_SHARE * capacity_of((GPUS_PER_CLASS,) * len(CLASSES))


def cheapest_mix(rate: float) -> Mix:
    """Tries every mix of at least one pod. If none holds the rate, it returns the whole fleet."""
    mixes = [mix for mix in product(range(GPUS_PER_CLASS + 1), repeat=len(CLASSES)) if any(mix)]
    return min((mix for mix in mixes if capacity_of(mix) >= rate), key=price_of, default=max(mixes))
