"""Chooses the winner among a search's trials, and says why each won or lost."""

from collections.abc import Sequence
from textwrap import shorten

from enginefleet.api.spec.build import EnginePrecision
from enginefleet.api.tuning import LONGEST_VERDICT, Trial
from enginefleet.engine.tuning.space import Space

NOISE = 1.02
"""Rates within this factor count as equal."""
PRECISION_GAIN = 1.10
_DELAY_GAIN = 1.03  # on top of the noise, since a lone request waits out the whole delay
_ROLLOUT_GAIN = 1.05


def rate(space: Space, trial: Trial) -> float:
    """Returns the trial's goodput, or 0 if it cannot serve. The ordinary setting serves whatever memory it needs."""
    too_large = (trial.memory_mib or 0) > space.memory_mib and trial.setting != space.ordinary
    return 0 if trial.refused or too_large else trial.requests_per_second or 0


def worth(space: Space, trial: Trial) -> float:
    """Returns the trial's goodput, less what its queue delay has to earn."""
    is_taxed = trial.setting.max_queue_delay_microseconds > min(space.delays)
    return rate(space, trial) / (_DELAY_GAIN if is_taxed else 1)


def best_in(space: Space, trials: Sequence[Trial], precision: EnginePrecision | None) -> Trial | None:
    """Returns the cheapest of this precision's fastest trials, or None if none can serve."""
    usable = [trial for trial in trials if trial.setting.precision == precision and rate(space, trial)]
    top = max((worth(space, trial) for trial in usable), default=0)
    return min((trial for trial in usable if worth(space, trial) * NOISE >= top), key=_cost, default=None)


def leader(space: Space, trials: Sequence[Trial]) -> Trial | None:
    """Returns the best trial of the fastest precision that gains enough over all more exact ones."""
    taken = None
    for precision in (space.ordinary.precision, *space.precisions):
        rival = _more_exact_rival(space, trials, precision)
        least = PRECISION_GAIN * rate(space, rival) if rival else 0
        taken = best_in(space, [trial for trial in trials if rate(space, trial) >= least], precision) or taken
    return taken


def winner(space: Space, trials: Sequence[Trial]) -> Trial | None:
    """Returns the trial that is worth a rollout, or None if the ordinary setting stays."""
    best = leader(space, trials)
    return best if best and rate(space, best) > _ROLLOUT_GAIN * rate(space, trials[0]) else None


def with_verdicts(space: Space, trials: Sequence[Trial], *, is_final: bool) -> list[Trial]:
    """Returns the trials, each with why it wins or loses. A refused one keeps its reason."""
    return [
        trial if trial.refused else trial.replace(verdict=fitted(_verdict(space, trials, trial, is_final)))
        for trial in trials
    ]


def summary(space: Space, trials: Sequence[Trial]) -> str:
    """Says what the search gained, or why it gained nothing."""
    before, limit = rate(space, trials[0]), f"the latency limit of {space.limits.max_latency_ms} ms"
    if best := winner(space, trials):
        gain = f"{rate(space, best) / before:.2f} times the ordinary setting" if before else ""
        rest = gain or f"within {limit}, which the ordinary setting misses"
        return f"{best.setting} answers {_rounded(rate(space, best))} requests a second, {rest}"
    if not before:
        quickest = min(trial.p99_ms for trial in trials if trial.p99_ms is not None)
        return f"no usable setting meets {limit}, so nothing changes: the lowest p99 was {_rounded(quickest)} ms"
    return f"no setting gains enough over the ordinary one, which answers {_rounded(before)} requests a second"


def fitted(verdict: str) -> str:
    return shorten(verdict, LONGEST_VERDICT, placeholder=" ...")


def _verdict(space: Space, trials: Sequence[Trial], trial: Trial, is_final: bool) -> str:
    own, before, kept = rate(space, trial), rate(space, trials[0]), winner(space, trials) or trials[0]
    if trial.requests_per_second == 0:
        return f"misses the latency limit of {space.limits.max_latency_ms} ms, even with one request at a time"
    if not own:
        return f"needs more than the {space.memory_mib} MiB of GPU memory that it may use"
    if trial is kept:
        if trial is trials[0]:
            return "stays: no setting gains enough" if is_final else "the best so far"
        gain = f"{own / before:.2f} times the ordinary setting" if before else "the fastest within the latency limit"
        return f"{'won' if is_final else 'the best so far'}: {gain}"
    best, the_best = rate(space, kept), "the winner" if is_final else "the best so far"
    if own * NOISE < best:
        return f"{1 - own / best:.0%} slower than {'the ordinary setting' if kept is trials[0] else the_best}"
    rival = _more_exact_rival(space, trials, trial.setting.precision)
    if rival and own < PRECISION_GAIN * rate(space, rival):
        percent = min(max(round(100 * own / rate(space, rival)) - 100, 0), 9)
        over = rival.setting.precision or "the default precision"
        return f"gains {percent}% over {over}, and a lower precision must gain 10%"
    if kept is trials[0]:
        return f"gains {max(own / best - 1, 0):.0%} over the ordinary setting, too little for a rollout"
    if trial.setting.max_queue_delay_microseconds > kept.setting.max_queue_delay_microseconds:
        return "gains too little for its queue delay, which every lone request would wait out"
    return f"about as fast as {the_best}, which is cheaper to run"


def _more_exact_rival(space: Space, trials: Sequence[Trial], precision: EnginePrecision | None) -> Trial | None:
    """Returns the fastest usable trial of the precisions that are more exact than this one."""
    precisions = (space.ordinary.precision, *space.precisions)
    more_exact = precisions[: precisions.index(precision)]
    rivals = [trial for trial in trials if trial.setting.precision in more_exact and rate(space, trial)]
    return max(rivals, key=lambda trial: rate(space, trial), default=None)


def _cost(trial: Trial) -> tuple[int, ...]:
    setting = trial.setting
    return setting.max_queue_delay_microseconds, trial.memory_mib or 0, setting.instance_count, setting.max_batch_size


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
