"""Finds the cheapest pods that together hold a load."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from enginefleet.controller.decide.scaling.curve import highest

_Key = TypeVar("_Key", bound=Hashable)

LEAST_SURCHARGE = 1.1  # no move pays that saves less than this
_RANK_FACTOR = 1e4  # no price outweighs a place in `preferredClasses`
_LOWEST_PRICE = 1e-3  # even a GPU that costs nothing is left to others while it is not needed
_MAX_STEPS = 2000  # enough for an exact search of dozens of pods; beyond it the best mix so far is taken


@dataclass(frozen=True)
class Supply(Generic[_Key]):
    """The pods that a model has, and could have, on one kind of GPU."""

    key: _Key
    capacity: float
    """The requests a second that one pod holds."""
    price: float
    running: int = 0
    free: int = 0
    rank: int = 0
    """The place in `preferredClasses`, where 0 is the first."""
    surcharge: float = LEAST_SURCHARGE
    """How many times its price a new pod counts for, since the pod that it replaces costs too until that has gone."""

    @property
    def weight(self) -> float:
        return max(self.price, _LOWEST_PRICE) * _RANK_FACTOR ** min(self.rank, 3) * (1 + self.rank)

    def weight_of(self, pods: int) -> float:
        return self.weight * (pods + max(pods - self.running, 0) * (self.surcharge - 1))


def cheapest_mix(supplies: Sequence[Supply[_Key]], load: float, least: int, most: int) -> Counter[_Key]:
    """Returns the cheapest `least` to `most` pods that hold the load. If none do, it returns those that hold most."""
    lots = [
        _Lot(supply.key, supply.capacity, supply.weight * surcharge, min(count, most))
        for supply in supplies
        for count, surcharge in ((supply.running, 1), (supply.free, supply.surcharge))
        if count and supply.capacity
    ]
    largest: Counter[_Key] = Counter()
    held = 0.0
    for lot in sorted(lots, key=lambda lot: (-lot.capacity, lot.weight)):
        largest[lot.key] += (count := min(lot.count, most - largest.total()))
        held += count * lot.capacity
    if held < load or largest.total() < least:
        return +largest
    return _Search(lots, load, least, most).run() or +largest


@dataclass(frozen=True)
class _Lot(Generic[_Key]):
    key: _Key
    capacity: float
    weight: float
    count: int

    def loss(self, worth: float) -> float:
        return self.weight - worth * self.capacity


def _bargains(lots: Sequence[_Lot[_Key]], worth: float, least: int, most: int) -> tuple[float, float]:
    """Returns the capacity and weight of the `least` to `most` pods that gain most, if capacity has this worth."""
    pods, capacity, weight = 0, 0.0, 0.0
    for lot in sorted(lots, key=lambda lot: lot.loss(worth)):
        count = max(min(lot.count, (most if lot.loss(worth) < 0 else least) - pods), 0)
        pods, capacity, weight = pods + count, capacity + count * lot.capacity, weight + count * lot.weight
    return capacity, weight


class _Search(Generic[_Key]):
    """A branch and bound over the lots, which tries the best bargains first.

    Capacity is given the worth at which the bargains just hold the load. Unlike capacity for its price, that order also
    suits a mix that `least` or `most` binds.
    """

    def __init__(self, lots: Sequence[_Lot[_Key]], load: float, least: int, most: int) -> None:
        ratios = [lot.weight / lot.capacity for lot in lots] or [1]
        self._worth = highest(lambda w: _bargains(lots, w, least, most)[0] < load, min(ratios) / 1e3, max(ratios) * 1e3)
        self._lots = sorted(lots, key=lambda lot: lot.loss(self._worth))
        self._load, self._least, self._most, self._steps = load, least, most, 0
        self._best: tuple[float, list[int]] = (math.inf, [])
        rests = [self._lots[index:] for index in range(len(lots))]
        self._by_capacity = [sorted(rest, key=lambda lot: -lot.capacity) for rest in rests]
        self._by_ratio = [sorted(rest, key=lambda lot: lot.weight / lot.capacity) for rest in rests]

    def run(self) -> Counter[_Key]:
        self._extend([], self._load, 0)
        mix: Counter[_Key] = Counter()
        for lot, count in zip(self._lots, self._best[1], strict=False):
            mix[lot.key] += count
        return +mix

    def _extend(self, counts: list[int], missing: float, weight: float) -> None:
        index, pods = len(counts), sum(counts)
        if missing <= 0 and pods >= self._least:
            self._best = (weight, counts) if weight < self._best[0] else self._best
            return
        if index == len(self._lots) or not self._may_improve(index, pods, missing, weight):
            return
        lot, self._steps = self._lots[index], self._steps + 1
        useful = max(math.ceil(missing / lot.capacity), self._least - pods)
        for count in reversed(range(min(lot.count, useful, self._most - pods) + 1)):
            if self._steps <= _MAX_STEPS:
                self._extend([*counts, count], missing - count * lot.capacity, weight + count * lot.weight)

    def _may_improve(self, index: int, pods: int, missing: float, weight: float) -> bool:
        """Whether the lots from `index` on could complete the mix, and beat the best one if pods were divisible."""
        room, reach = self._most - pods, 0.0
        for lot in self._by_capacity[index]:
            reach, room = reach + min(lot.count, room) * lot.capacity, room - min(lot.count, room)
        if reach < missing:
            return False
        held, spent = _bargains(self._lots[index:], self._worth, self._least - pods, self._most - pods)
        if weight + spent + self._worth * (missing - held) >= self._best[0]:
            return False
        bound = 0.0
        for lot in self._by_ratio[index]:
            share = max(min(missing / lot.capacity, lot.count), 0)
            bound, missing = bound + share * lot.weight, missing - share * lot.capacity
        return weight + bound < self._best[0]
