"""Decides which setting to try next.

The search is a hill climb, one value at a time. It is replayed over the trials so far until it needs one that is
missing, so the trials are its whole state.
"""

import math
from collections.abc import Sequence

from enginefleet.api.spec.build import EnginePrecision
from enginefleet.api.tuning import MAX_TRIALS, Setting, Trial
from enginefleet.engine.tuning.choice import NOISE, PRECISION_GAIN, best_in, leader, rate, worth
from enginefleet.engine.tuning.space import Space


def next_setting(space: Space, trials: Sequence[Trial]) -> Setting | None:
    """Returns the setting to try next, or None if the search is over."""
    if len(trials) >= MAX_TRIALS or (trials and trials[0].refused):
        return None
    try:
        _Replay(space, trials).run()
    except _NotTriedError as missing:
        return missing.setting
    return None


class _NotTriedError(Exception):
    def __init__(self, setting: Setting) -> None:
        self.setting = setting


class _Replay:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space, self._trials = space, {trial.setting: trial for trial in trials}
        self._seen: list[Trial] = []
        """The trials that the replay has reached. Later ones must not change its earlier decisions."""

    def run(self) -> None:
        space = self._space
        start = ordinary = self._try(space.ordinary)
        if space.precisions:
            # FP16 is usually the largest gain. Where it is one already, no compile is spent on the graph's own types.
            half = self._try(space.ordinary, precision=space.precisions[0])
            start = half if rate(space, half) > PRECISION_GAIN * rate(space, ordinary) else ordinary
        self._climb(start)
        # The others start from the best setting, since a low precision gains little at a small batch.
        for precision in space.precisions:
            if precision != start.setting.precision and not self._has_failed(precision):
                best = leader(space, self._seen) or start
                trial = self._try(best.setting, precision=precision)
                if rate(space, trial) > NOISE * rate(space, best):
                    self._climb(trial)

    def _climb(self, start: Trial) -> None:
        """Improves the batch, the instance count and the queue delay, at this trial's precision."""
        space, precision = self._space, start.setting.precision

        def best() -> Trial:
            return best_in(space, self._seen, precision) or start

        if start.setting.max_queue_delay_microseconds == space.ordinary.max_queue_delay_microseconds:
            self._try(start.setting, max_queue_delay_microseconds=min(space.delays))
        self._climb_batch(best())
        self._climb_instances(best())
        self._climb_delay(best())

    def _climb_batch(self, best: Trial) -> None:
        """Each batch costs a compile, so this takes double steps up, and then looks at the last one that it skipped."""
        batches = self._space.batches
        index = batches.index(best.setting.max_batch_size)
        while index < len(batches) - 1 and (room := self._room(best)) > batches[index]:
            ahead = min(index + (2 if room > batches[index + 1] else 1), len(batches) - 1)
            trial = self._try(best.setting, max_batch_size=batches[ahead])
            if not self._gains(trial, best):
                self._try(best.setting, max_batch_size=batches[index + 1])
                return
            best, index = trial, ahead

    def _climb_instances(self, best: Trial) -> None:
        if not rate(self._space, best):  # no instance count makes a lone request faster
            return
        counts = self._space.instance_counts
        index = counts.index(best.setting.instance_count)
        for side in (counts[index + 1 :], counts[:index][::-1]):
            for count in side:
                trial = self._try(best.setting, instance_count=count)
                if not self._gains(trial, best):
                    break
                best = trial

    def _climb_delay(self, best: Trial) -> None:
        """Tries a delay only where the latency limit keeps the queue too short to fill the batches."""
        space, fastest = self._space, None
        if not (rate(space, best) and self._room(best) < 2 * best.setting.max_batch_size):
            return
        for delay in space.delays[1:]:
            trial = self._try(best.setting, max_queue_delay_microseconds=delay)
            if not fastest or rate(space, trial) > rate(space, fastest):
                fastest = trial
            elif rate(space, trial) * NOISE < rate(space, fastest):
                break
        if fastest and rate(space, fastest) > rate(space, best):
            self._climb_batch(fastest)  # a delay gathers larger batches

    def _room(self, trial: Trial) -> float:
        """Returns about how many requests each instance can have within the latency limit, at this trial's rate."""
        if not (trial.in_flight and trial.p99_ms):
            return 0
        limit = self._space.limits.max_latency_ms or math.inf
        return trial.in_flight / trial.setting.instance_count * limit / trial.p99_ms

    def _gains(self, trial: Trial, over: Trial) -> bool:
        return worth(self._space, trial) > NOISE * worth(self._space, over)

    def _has_failed(self, precision: EnginePrecision) -> bool:
        return any(trial.refused for trial in self._seen if trial.setting.precision == precision)

    def _try(self, base: Setting, **changes: object) -> Trial:
        setting = base.replace(**changes)
        if not (trial := self._trials.get(setting)):
            raise _NotTriedError(setting)
        self._seen.append(trial)
        return trial
