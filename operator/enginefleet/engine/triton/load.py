"""Measures a served model with a fixed number of requests in flight.

A Python client sends a few thousand requests a second, which is less than a fast GPU answers. So where requests spend
their time in the client, it sends several as one, and leaves out the time for which Triton had to wait for it.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from enginefleet.engine.task import LoadPoint
from enginefleet.engine.triton.timing import ComputeStats

Start = Callable[[Callable[[Exception | None], None]], None]
"""Sends a request without waiting. Its argument is called with the error, or with None once the answer is there."""

_SECONDS, _LEAST_ROUNDS = 1.0, 3
_COUNTING_POLLS, _POLL_SECONDS = 100, 0.01
_KEPT_BUSY = 0.9
_JOINING_STEP = 4


@dataclass(frozen=True)
class _Run:
    latencies: list[float]
    """Without the first round, whose requests all came at once and may have met a cold engine."""
    triton_share: float
    """The share of the time that is Triton's: in which it computed, or in which it held a request if that is more."""


class LoadGenerator:
    """Loads one model. `requests` returns what sends each of the requests, with this many joined into one."""

    def __init__(
        self,
        requests: Callable[[int], Sequence[Start]],
        stats: Callable[[], ComputeStats],
        batch: int,
        instances: int,
        seconds: float = _SECONDS,
    ) -> None:
        self._requests, self._stats, self._seconds = requests, stats, seconds
        self._batch, self._instances = batch, instances

    def warm_up(self, in_flight: int) -> None:
        """Sends each instance a full batch or two, since its first pass loads kernels and would count as a slow one."""
        joined = max(min(self._batch, in_flight // self._instances), 1)
        answers: SimpleQueue[Exception | None] = SimpleQueue()
        starts = list(itertools.islice(itertools.cycle(self._requests(joined)), 2 * self._instances))
        for start in starts:
            start(answers.put)
        for _ in starts:
            if error := answers.get():
                raise error

    def measure(self, in_flight: int) -> LoadPoint:
        # Each instance still gets a request to run and one to queue.
        most, joined = max(min(self._batch, in_flight // (2 * self._instances)), 1), 1
        while (run := self._run(in_flight // joined, joined)).triton_share < _KEPT_BUSY and joined < most:
            joined = min(joined * _JOINING_STEP, most)
        latencies = sorted(seconds * run.triton_share for seconds in run.latencies)
        rate = in_flight // joined * joined / statistics.fmean(latencies)
        p99 = latencies[math.ceil(0.99 * len(latencies)) - 1] * 1000
        note = f", sent {joined} at a time" * (joined > 1)
        print(f"{in_flight} at once{note}: {rate:.1f} a second, p99 {p99:.2f} ms, {run.triton_share:.0%} in Triton")
        return LoadPoint(in_flight=in_flight, requests_per_second=float(f"{rate:.4g}"), p99_ms=float(f"{p99:.3g}"))

    def _run(self, clients: int, joined: int) -> _Run:
        requests = itertools.cycle(self._requests(joined))
        answers: SimpleQueue[tuple[float, Exception | None]] = SimpleQueue()

        def send() -> None:
            next(requests)(partial(lambda sent, error: answers.put((sent, error)), time.perf_counter()))

        def receive() -> float:
            sent, error = answers.get()
            if error:
                raise error
            return time.perf_counter() - sent

        before, started = self._stats(), time.perf_counter()
        for _ in range(clients):
            send()
        latencies: list[float] = []
        while len(latencies) < (1 + _LEAST_ROUNDS) * clients or time.perf_counter() < started + self._seconds:
            latencies.append(receive())
            send()
        last = [receive() for _ in range(clients)]
        elapsed, after = time.perf_counter() - started, self._counted(before.requests + len(latencies) + clients)
        computing = (after.seconds - before.seconds) / elapsed
        holding = (after.request_seconds - before.request_seconds) / (sum(latencies) + sum(last))
        return _Run(latencies[clients:], min(max(computing, holding), 1) or 1)

    def _counted(self, requests: int) -> ComputeStats:
        """Returns the statistics once they include this many requests. Triton counts one only after its answer."""
        for _ in range(_COUNTING_POLLS):
            if (stats := self._stats()).requests >= requests:
                break
            time.sleep(_POLL_SECONDS)
        return stats
