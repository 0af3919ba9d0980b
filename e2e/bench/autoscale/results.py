"""What one run of one contender showed, and the search for the HPA's best setting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from e2e.bench.autoscale.gpu_usage import GpuUsage
from e2e.bench.autoscale.hardware import CLASSES, ON_TIME_SHARE, TARGET_SECONDS, cheapest_mix, price_of
from e2e.bench.autoscale.traces import MINUTE, by_minute
from e2e.clients.open_loop import Call

HPA_TARGETS = tuple(0.25 * math.sqrt(2) ** step for step in range(15))
_MOST_ROWS = 60


@dataclass(frozen=True)
class Run:
    rates: Sequence[float]
    """The rate of each second, from `start` on the monotonic clock."""
    start: float
    planned: int
    """The number of requests in the trace. A run that was given up has fewer calls."""
    calls: Sequence[Call]
    usage: GpuUsage

    @property
    def on_time(self) -> float:
        return sum(call.seconds <= TARGET_SECONDS for call in self.calls) / self.planned

    @property
    def last_late_moment(self) -> float:
        return max((call.moment for call in self.calls if call.seconds > TARGET_SECONDS), default=0)

    @property
    def cost(self) -> float:
        """The mean hourly price of the GPUs that were held."""
        return price_of(self._held(0, len(self.rates)))

    @property
    def least_cost(self) -> float:
        """The mean hourly price of the cheapest mix for each minute."""
        prices = [price_of(cheapest_mix(rate)) for rate in by_minute(self.rates)]
        return sum(prices[second // MINUTE] for second in range(len(self.rates))) / len(self.rates)

    def summary(self) -> str:
        late = sum(call.seconds > TARGET_SECONDS for call in self.calls)
        failed = sum(call.seconds == math.inf for call in self.calls)
        misses = f"{late} of {len(self.calls)} missed, {failed} of them failed"
        if len(self.calls) < self.planned:
            return f"given up after {self.calls[-1].moment:.0f} s ({misses})"
        ratio = self.cost / self.least_cost
        return f"on time {self.on_time:.4f} ({misses}), cost {self.cost:.2f}, {ratio:.3f} times the cheapest mix's"

    def timeline(self, seconds_a_row: int = MINUTE) -> str:
        """Returns a table with the GPUs held and the cheapest mix, from the slowest class to the fastest."""
        last = len(self.rates) if len(self.calls) == self.planned else math.ceil(self.calls[-1].moment)
        span = seconds_a_row * math.ceil(len(self.rates) / seconds_a_row / _MOST_ROWS)
        rows = ["second   rate  GPUs held         cost  cheapest  cost  late  slowest"]
        for start in range(0, last, span):
            end = min(start + span, last)
            rate, held = sum(self.rates[start:end]) / (end - start), self._held(start, end)
            best = cheapest_mix(rate)
            times = [call.seconds for call in self.calls if start <= call.moment < end] or [0]
            late = sum(seconds > TARGET_SECONDS for seconds in times) / len(times)
            rows.append(
                f"{start:6}{rate:7.1f}  {' '.join(f'{gpus:.1f}' for gpus in held)}{price_of(held):7.1f}"
                f"  {' '.join(map(str, best))}{price_of(best):7.1f}{late:6.0%}{max(times):7.2f} s"
            )
        return "\n".join(rows)

    def _held(self, start: float, end: float) -> tuple[float, ...]:
        return tuple(self.usage.mean_held(gpu, self.start + start, self.start + end) for gpu in CLASSES)


def best_hpa(run_at: Callable[[float, float], Run], our_on_time: float) -> tuple[float, Run]:
    """Returns the cheapest target that bisection finds to be as often on time, or else the lowest, and its run.

    `run_at` takes a target, and the share on time below which the run may be given up.
    """
    needed = min(our_on_time, ON_TIME_SHARE)
    runs: dict[float, Run] = {}
    left = HPA_TARGETS
    while left:
        middle = len(left) // 2
        target = left[middle]
        runs[target] = run_at(target, 0 if target == HPA_TARGETS[0] else needed)
        left = left[middle + 1 :] if runs[target].on_time >= needed else left[:middle]
    passed = [target for target, run in runs.items() if run.on_time >= needed]
    best = min(passed, key=lambda target: runs[target].cost, default=HPA_TARGETS[0])
    return best, runs[best]
