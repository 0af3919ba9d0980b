"""Finds the cheapest pods that together hold a load."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)

_NEW_POD_SURCHARGE = 1.1  # a move pays only if it saves more than this
_RANK_FACTOR = 1e4  # no price outweighs a place in `preferredClasses`
_LOWEST_PRICE = 1e-3  # even a GPU that costs nothing is left to others while it is not needed
_MAX_STEPS = 5000  # enough for an exact search of dozens of pods; beyond it the best mix so far is taken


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

    @property
    def weight(self) -> float:
        return max(self.price, _LOWEST_PRICE) * _RANK_FACTOR ** min(self.rank, 3) * (1 + self.rank)

    def weight_of(self, pods: int) -> float:
        return self.weight * (pods + max(pods - self.running, 0) * (_NEW_POD_SURCHARGE - 1))


def cheapest_mix(supplies: Sequence[Supply[_Key]], load: float, least: int, most: int) -> Counter[_Key]:
    """Returns the cheapest `least` to `most` pods that hold the load. If none do, it returns those that hold most."""
    lots = [
        _Lot(supply.key, supply.capacity, supply.weight * surcharge, min(count, most))
        for supply in supplies
        for count, surcharge in ((supply.running, 1), (supply.free, _NEW_POD_SURCHARGE))
        if count and supply.capacity
    ]
    largest: Counter[_Key] = Counter()
    held = 0.0
    for lot in sorted(lots, key=lambda lot: (-lot.capacity, lot.weight)):
        largest[lot.key] += (count := min(lot.count, most - largest.total()))
        held += count * lot.capacity
    if held < load or largest.total() < least:
        return +largest
    return _Search(lots, least, most).run(load) or +largest


@dataclass(frozen=True)
class _Lot(Generic[_Key]):
    key: _Key
    capacity: float
    weight: float
    count: int


class _Search(Generic[_Key]):
    """A branch and bound over the lots, which tries those with the most capacity for their price first."""

    def __init__(self, lots: Sequence[_Lot[_Key]], least: int, most: int) -> None:
        self._lots = sorted(lots, key=lambda lot: (lot.weight / lot.capacity, lot.weight))
        self._least, self._most, self._steps = least, most, 0
        self._best: tuple[float, list[int]] = (math.inf, [])
        rests = [self._lots[index:] for index in range(len(lots))]
        self._by_capacity = [sorted(rest, key=lambda lot: -lot.capacity) for rest in rests]
        self._lightest = [min(lot.weight for lot in rest) for rest in rests]

    def run(self, load: float) -> Counter[_Key]:
        self._extend([], load, 0)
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
        bound = 0.0
        for lot in self._lots[index:]:
            share = max(min(missing / lot.capacity, lot.count), 0)
            bound, missing = bound + share * lot.weight, missing - share * lot.capacity
        return weight + max(bound, max(self._least - pods, 1) * self._lightest[index]) < self._best[0]
