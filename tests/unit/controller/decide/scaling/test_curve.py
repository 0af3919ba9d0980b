"""Checks a pod's stated capacity against a simulation of the pod, to which requests come at random."""

import random
from collections import deque
from dataclasses import dataclass
from itertools import accumulate

import pytest

from enginefleet.api.interface import CurvePoint, Speed
from enginefleet.controller.decide.scaling.curve import Curve


@dataclass(frozen=True)
class Server:
    """Runs passes over up to `slots` requests. Each request needs `passes` of them, and is timed until its first."""

    slots: int = 1
    fixed_share: float = 0
    """The part of a lone request's pass, which takes a second, that further requests share."""
    passes: int = 1

    def pass_seconds(self, rows):
        return self.fixed_share + (1 - self.fixed_share) * rows

    def curve(self):
        """Returns what verification measures, with 1, 2, 4 and so on requests at once."""
        points = [
            CurvePoint(
                in_flight=rows,
                latency_ms=self.pass_seconds(rows) * 1000,
                requests_per_second=rows / self.pass_seconds(rows) / self.passes,
            )
            for rows in (1 << power for power in range(self.slots.bit_length()))
        ]
        speed = Speed(requests_per_second=points[-1].requests_per_second, basis="Steady", curve=points)
        return Curve.of(speed, streams=self.passes > 1)

    def on_time(self, rate, target, requests):
        chance = random.Random(0)
        coming = deque(accumulate(chance.expovariate(rate) for _ in range(requests)))
        now, number, last_passes, late = 0, 0, deque(), 0
        while coming:
            now, admitted = now if last_passes else max(now, coming[0]), []
            while coming and coming[0] <= now and len(last_passes) < self.slots:
                admitted.append(coming.popleft())
                last_passes.append(number + self.passes)
            now, number = now + self.pass_seconds(len(last_passes)), number + 1
            late += sum(now - arrived > target for arrived in admitted)
            while last_passes and last_passes[0] <= number:
                last_passes.popleft()
        return 1 - late / requests


SERVERS = {
    "unbatched": Server(),
    "batches that save little": Server(8, 0.3),
    "small batches": Server(4, 0.8),
    "large batches": Server(64, 0.95),
    "batches that grow with the load": Server(64, 0.8),
    "few streams": Server(4, 0.9, 20),
    "many streams": Server(32, 0.97, 50),
}
TARGETS = [5, *(pytest.param(target, marks=pytest.mark.long) for target in (3, 10, 30))]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_the_capacity_holds_the_target_and_a_quarter_of_the_pod_more_would_not(server, target):
    curve = server.curve()
    capacity = curve.capacity(target)
    # This is 0.99, less the run's error. A queue's swings last as the square of its length, and so must the run.
    assert server.on_time(capacity, target, 2000 * target**2) >= 0.985
    assert server.on_time(capacity + curve.max_rate / 4, target, 5_000) < 0.99


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_capacity_rises_with_the_target_and_falls_with_the_slowdown(server):
    curve = server.curve()
    capacities = [curve.capacity(0.99 * 1.3**power) for power in range(25)]
    assert capacities == sorted(capacities)
    assert capacities[0] == 0 < capacities[1]
    assert capacities[-1] < curve.max_rate
    assert curve.slowed(2).capacity(10) <= curve.capacity(10) / 2 * 1.002


def on_time_behind_routers(passes, routers, rate, target, requests=100_000):
    """Each router sends a request to the pod with the fewest of its own for the pod's speed, as HAProxy does."""
    chance, now, late = random.Random(0), 0, 0
    free_at, sent = [0] * len(passes), [[deque() for _ in passes] for _ in range(routers)]
    for _ in range(requests):
        now, own = now + chance.expovariate(rate), chance.choice(sent)
        for ends in own:
            while ends and ends[0] <= now:
                ends.popleft()
        loads = [(len(ends) + 1) * seconds if ends else 0 for ends, seconds in zip(own, passes, strict=True)]
        pod = chance.choice([pod for pod, load in enumerate(loads) if load == min(loads)])
        free_at[pod] = max(free_at[pod], now) + passes[pod]
        own[pod].append(free_at[pod])
        late += free_at[pod] - now > target
    return 1 - late / requests


@pytest.mark.long
@pytest.mark.parametrize(
    ("routers", "target"), [(1, 1.5), (1, 3), (1, 10), (2, 2), (2, 3), (2, 5), (2, 10), (4, 4), (4, 10)]
)
@pytest.mark.parametrize("passes", [[1] * 4, [1] * 20, [1, 1, 0.5, 0.5, 0.25, 0.125]], ids=["4", "20", "mixed"])
def test_pods_that_share_a_load_hold_more_and_still_meet_the_target(passes, routers, target):
    curves = [Curve.of(Speed.of(1 / seconds, "Steady"), streams=False) for seconds in passes]
    rate = alone = sum(curve.capacity(target) for curve in curves)
    for _ in range(10):
        rate = sum(curve.pooled(rate, routers).capacity(target) for curve in curves)
    assert on_time_behind_routers(passes, routers, rate, target) >= 0.985
    if len(passes) == 20 and target >= routers + 3:
        assert rate > alone * 1.1
