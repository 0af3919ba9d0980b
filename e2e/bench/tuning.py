"""The search for a setting beside an exhaustive one, on modelled GPUs. No TensorRT and no Triton run."""

import itertools
import random
import statistics
from dataclasses import dataclass
from functools import cache

from enginefleet.api.calibration import Calibration
from enginefleet.api.spec.build import EnginePrecision
from enginefleet.api.tuning import SearchLimits, Setting, Trial
from enginefleet.engine.task import LoadPoint
from enginefleet.engine.tuning.choice import winner
from enginefleet.engine.tuning.search import next_setting
from enginefleet.engine.tuning.space import Space, lower_precisions
from enginefleet.engine.tuning.sweep import best_load

_SEEDS = 100
_TRIAL_NOISE, _RATE_NOISE, _P99_NOISE = 0.01, 0.02, 0.05  # standard deviations of the logarithm
_LIMITS_MS = (None, 100, 20)
_BATCHES, _INSTANCES, _DELAYS = (8, 16, 32, 64, 128, 256), (1, 2, 3, 4), (0, 100, 500, 1000, 2000, 5000)
_LOADS = sorted({round(1.02**step) for step in range(400)})
_ORDINARY = Setting(max_batch_size=8, instance_count=1, max_queue_delay_microseconds=0)
# For each precision from the most exact: its share of a pass's fixed part, of the part for each row, and of the memory.
_PRECISIONS: dict[EnginePrecision | None, tuple[float, float, float]] = {
    None: (1, 1, 1),
    "fp16": (0.67, 0.44, 0.5),
    "fp8": (0.64, 0.24, 0.35),
    "int8": (0.63, 0.21, 0.35),
}


@dataclass(frozen=True)
class Gpu:
    """A class, running a model of BERT-base's size. The large one is fitted to PyTorch on an H200."""

    name: str
    sm: int
    memory_mib: int
    fixed_ms: float
    row_ms: float
    full_at: int
    """On the curve with a knee, the rows that fill the GPU."""


GPUS = (
    Gpu("small", 75, 15_000, 2.0, 1.1, 4),
    Gpu("medium", 89, 22_000, 1.2, 0.4, 8),
    Gpu("large", 90, 140_000, 0.7, 0.11, 24),
)


@dataclass(frozen=True)
class Case:
    gpu: Gpu
    has_knee: bool
    limit_ms: int | None
    is_auto: bool

    @property
    def space(self) -> Space:
        limits = SearchLimits(precision=self.is_auto, serving=True, max_latency_ms=self.limit_ms)
        precisions = lower_precisions(limits, self.gpu.sm, Calibration(key="", recipes={}))
        return Space(_ORDINARY, limits, self.gpu.memory_mib, precisions)

    def __str__(self) -> str:
        curve, limit = "knee" if self.has_knee else "linear", f"{self.limit_ms} ms" if self.limit_ms else "no limit"
        return f"{self.gpu.name}, {curve}, {limit}, {'auto' if self.is_auto else 'one precision'}"


CASES = [Case(*values) for values in itertools.product(GPUS, (False, True), _LIMITS_MS, (False, True))]


def measure() -> dict[str, float]:
    means, shares, trial_shares, engines = [], [], [], []
    for case in CASES:
        grid = _grid(case)
        best = _exhaustive_goodput(case, grid)
        searches = [_search(case, random.Random(f"{case} {seed}")) for seed in range(_SEEDS)]
        own = [min(_goodput(case, chosen) / best, 1) for chosen, _ in searches]
        most = max(len(trials) for _, trials in searches)
        print(f"{case!s:42} mean {statistics.fmean(own):.3f}, lowest {min(own):.3f}, {most} of {len(grid)} trials")
        means.append(statistics.fmean(own))
        shares += own
        trial_shares.append(most / len(grid))
        engines += [len({(t.setting.precision, t.setting.max_batch_size) for t in trials}) for _, trials in searches]
    return {
        "tuning_share": min(means),
        "tuning_lowest_share": min(shares),
        "tuning_searches_within": statistics.fmean(share >= 0.95 for share in shares),
        "tuning_trials_share": max(trial_shares),
        "tuning_compiles": statistics.fmean(engines) - 1,
    }


def _search(case: Case, noise: random.Random) -> tuple[Setting, list[Trial]]:
    space, trials = case.space, list[Trial]()
    while setting := next_setting(space, trials):
        trials.append(_noisy_trial(case, setting, noise))
    return (winner(space, trials) or trials[0]).setting, trials


def _noisy_trial(case: Case, setting: Setting, noise: random.Random) -> Trial:
    if (memory := _memory_mib(setting)) > case.gpu.memory_mib:
        return Trial(setting=setting, refused=True)
    speed = noise.lognormvariate(0, _TRIAL_NOISE)

    def noisy(load: int) -> LoadPoint:
        rate, p99 = _under_load(case, setting, load)
        rate, p99 = rate * speed * noise.lognormvariate(0, _RATE_NOISE), p99 / speed
        return LoadPoint(in_flight=load, requests_per_second=rate, p99_ms=p99 * noise.lognormvariate(0, _P99_NOISE))

    point = best_load(noisy, setting.max_batch_size * setting.instance_count, case.limit_ms)
    point = point.replace(requests_per_second=0) if case.limit_ms and point.p99_ms > case.limit_ms else point
    return Trial(setting=setting, memory_mib=memory, **dict(point))


def _grid(case: Case) -> list[Setting]:
    precisions = [name for name in _PRECISIONS if name is None or name in case.space.precisions]
    return [
        Setting(precision=precision, max_batch_size=batch, instance_count=count, max_queue_delay_microseconds=delay)
        for precision, batch, count, delay in itertools.product(precisions, _BATCHES, _INSTANCES, _DELAYS)
    ]


def _exhaustive_goodput(case: Case, grid: list[Setting]) -> float:
    """Returns the best goodput of any setting, without noise. A lower precision must gain 10% here too."""
    taken = fastest = 0.0
    for _, settings in itertools.groupby(grid, lambda setting: setting.precision):
        best = max(_goodput(case, setting) for setting in settings)
        taken, fastest = best if best >= 1.1 * fastest else taken, max(fastest, best)
    return taken


@cache
def _goodput(case: Case, setting: Setting) -> float:
    if _memory_mib(setting) > case.space.memory_mib:
        return 0
    points = (_under_load(case, setting, load) for load in _LOADS)
    within = itertools.takewhile(lambda point: point[1] <= (case.limit_ms or float("inf")), points)
    return max((rate for rate, _ in within), default=0)


def _under_load(case: Case, setting: Setting, load: int) -> tuple[float, float]:
    """Returns the rate and the p99 in milliseconds, for this many clients that each wait for their answer."""
    busy, delay = min(setting.instance_count, load), setting.max_queue_delay_microseconds / 1000
    # Without a delay, the answered clients come back too late for the next batch, so one more group of them waits.
    return_ms = 0.2 + 0.01 * min(load / busy, setting.max_batch_size)
    groups = busy + 1 - min(delay / return_ms, 1)
    rows = min(max(load / groups, 1), setting.max_batch_size)
    on_gpu, on_host = _pass_ms(case, setting, rows)
    idle = delay if rows < setting.max_batch_size else 0
    # Instances overlap their work on the host, and take turns on the GPU at a small cost.
    cycle = max(on_gpu + on_host + idle, busy * on_gpu * (1 + 0.02 * (busy - 1)))
    rate = busy * rows / cycle
    return 1000 * rate, 1.15 * load / rate


def _pass_ms(case: Case, setting: Setting, rows: float) -> tuple[float, float]:
    """Returns a pass's time on the GPU, and that on the host for launches and copies."""
    gpu, (fixed_share, row_share, _) = case.gpu, _PRECISIONS[setting.precision]
    # With a knee, rows are free until they fill the GPU, and cost half as much again once they overflow its cache.
    counted = max(rows, gpu.full_at) + 0.5 * max(rows - 4 * gpu.full_at, 0) if case.has_knee else rows
    fixed = gpu.fixed_ms * fixed_share
    return 0.6 * fixed + gpu.row_ms * row_share * counted, 0.4 * fixed + 0.005 * rows


def _memory_mib(setting: Setting) -> int:
    return 520 + int(setting.instance_count * _PRECISIONS[setting.precision][2] * (440 + 60 * setting.max_batch_size))
