"""Runs a search: builds, verifies and load-tests each setting that it proposes, within its time limit."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from enginefleet.api.calibration import Calibration, Loss
from enginefleet.api.interface import Interface
from enginefleet.api.revision import Revision
from enginefleet.api.spec.build import QUANTIZED, TritonOptions
from enginefleet.api.spec.sizes import check_size
from enginefleet.api.tuning import SearchLimits, SearchProgress, SearchResult, Setting, Trial, TunedSetting
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.profiles.from_spec import ResolvedProfile
from enginefleet.engine.task import (
    BUILT_FILE,
    DECISIONS_FILE,
    BuildDecisions,
    BuildResult,
    LoadResult,
    LoadTest,
    VerificationResult,
)
from enginefleet.engine.triton.batching import dynamic_batching_status, largest_batch
from enginefleet.engine.tuning.choice import fitted, summary, winner, with_verdicts
from enginefleet.engine.tuning.profiles import widened
from enginefleet.engine.tuning.search import next_setting
from enginefleet.engine.tuning.space import Space, lower_precisions

_RESERVED_SHARE, _RESERVED_VERIFICATIONS = 0.1, 1.5
_OUT_OF_TIME = "the search's time ran out"


@dataclass(frozen=True)
class SearchJob:
    """A search for one GPU class's setting. It starts from the ordinary setting, even if `revision` has a tuned one."""

    revision: Revision
    gpu_class: str
    sm: int
    gpu_memory_mib: int
    """The memory that a pod can use if it has the GPU to itself."""
    limits: SearchLimits
    calibration: Calibration | None = None
    earlier: SearchProgress = field(default_factory=SearchProgress)


class Steps(Protocol):
    """Runs the steps that need the GPU, each for at most `seconds`, on a revision without `for_class` applied.

    A step that fails raises a Failure, which loses only its trial. Any other exception passes through the search.
    """

    def build(self, revision: Revision, seconds: int) -> Path:
        """Returns the ENGINE_DIRECTORY, from a cache if possible. It must stay until the search returns."""

    def verify(self, revision: Revision, engine: Path, seconds: int) -> VerificationResult: ...

    def load(self, revision: Revision, engine: Path, load: LoadTest, seconds: int) -> LoadResult: ...


def run_search(
    job: SearchJob,
    steps: Steps,
    report: Callable[[SearchProgress, str], None],
    clock: Callable[[], float] = time.monotonic,
) -> SearchResult:
    """Runs the search to its end. `report` gets the progress, from which another run can go on, and what it does."""
    search = _Search(job, steps, report, clock)
    try:
        return search.run()
    except BaseException:
        search.report("stopped")
        raise


class _OutOfTimeError(Exception):
    pass


class _Search:
    def __init__(
        self, job: SearchJob, steps: Steps, report: Callable[[SearchProgress, str], None], clock: Callable[[], float]
    ) -> None:
        self._job, self._steps, self._report, self._clock = job, steps, report, clock
        self._ordinary = job.revision.with_setting(job.gpu_class, None)
        self._trials, self._started = list(job.earlier.trials), clock() - job.earlier.seconds
        self._engines: dict[tuple[str | None, int], Path] = {}
        self._profiles: list[ResolvedProfile] = []
        self._longest_verification, self._reserved = 0.0, 0.0

    def run(self) -> SearchResult:
        try:
            space = self._start()
        except (Failure, _OutOfTimeError) as error:
            message = f"the ordinary setting was not measured: {fitted(_why(error))}"
            return self._end(SearchResult(failed=True, message=message))
        is_complete = self._explore(space)
        self._reserved = 0
        while (best := winner(space, self._trials)) and not best.verified:
            self._trials[self._trials.index(best)] = self._confirmed(best)
        self._trials = with_verdicts(space, self._trials, is_final=True)
        message = summary(space, self._trials) + ("" if is_complete else f" ({_OUT_OF_TIME})")
        return self._end(SearchResult(winner=best and self._tuned(best.setting), message=message))

    def report(self, message: str) -> None:
        self._report(SearchProgress(trials=self._trials, seconds=round(self._clock() - self._started, 1)), message)

    def _end(self, result: SearchResult) -> SearchResult:
        self.report(result.message)
        return result

    def _start(self) -> Space:
        """Measures the ordinary setting, unless an earlier run did."""
        job, own = self._job, self._ordinary.for_class(self._job.gpu_class)
        self.report("getting the ordinary engine")
        # A search that resumes with no time left still needs the profiles, for a winner that is already verified.
        engine = self._steps.build(self._ordinary, max(self._seconds_left(), 1))
        self._profiles = BuildDecisions.model_validate_json((engine / DECISIONS_FILE).read_bytes()).profiles
        if not self._trials:
            verified = self._verify(self._ordinary, engine, "the ordinary setting")
            setting = Setting(
                precision=own.engine.precision,
                max_batch_size=_formed_batch(verified.interface, self._profiles, own.triton),
                instance_count=own.triton.instance_count,
                max_queue_delay_microseconds=own.triton.dynamic_batching.max_queue_delay_microseconds,
            )
            self._trials.append(self._loaded(_passed(Trial(setting=setting), verified), self._ordinary, engine))
        ordinary = self._trials[0].setting
        self._engines[ordinary.precision, ordinary.max_batch_size] = engine
        return Space(
            ordinary,
            job.limits,
            job.gpu_memory_mib,
            lower_precisions(job.limits, job.sm, job.calibration),
            has_preferred_batches=bool(own.triton.dynamic_batching.preferred_batch_sizes),
        )

    def _explore(self, space: Space) -> bool:
        """Runs trials while time is left, and returns whether it ran all that the search wanted."""
        while setting := next_setting(space, self._trials):
            self._trials = with_verdicts(space, self._trials, is_final=False)
            if self._job.limits.serving:  # otherwise each trial has its own engine, which is verified as it is built
                share = _RESERVED_SHARE * self._job.limits.timeout_seconds
                self._reserved = max(share, _RESERVED_VERIFICATIONS * self._longest_verification)
            if self._seconds_left() < 1:
                return False
            self._trials.append(trial := self._tried(space, setting))
            if trial.verdict == _OUT_OF_TIME:
                return False
        return True

    def _tried(self, space: Space, setting: Setting) -> Trial:
        trial = Trial(setting=setting, loss=self._verified_loss(setting))
        if self._job.limits.precision and setting.precision in QUANTIZED:
            recipe = self._job.calibration.recipes.get(setting.precision) if self._job.calibration else None
            if not recipe or recipe.problem:
                why = recipe.problem.message if recipe and recipe.problem else "the model was not calibrated for it"
                return _refused(trial.replace(loss=recipe and recipe.loss), why)
        try:
            revision = self._candidate(setting)
            engine = self._engine(setting, revision)
            built = BuildResult.model_validate_json((engine / BUILT_FILE).read_bytes())
            if (needed := built.gpu_bytes(setting.instance_count) >> 20) > space.memory_mib:
                why = f"needs more than the {space.memory_mib} MiB of GPU memory that it may use"
                return _refused(trial.replace(memory_mib=needed), why)
            if not any(other.verified for other in self._trials_of_engine(setting)):
                trial = _passed(trial, self._verify(revision, engine, str(setting)))
            return self._loaded(trial, revision, engine)
        except (Failure, _OutOfTimeError) as error:
            return _refused(trial, _OUT_OF_TIME if self._seconds_left() < 1 else _why(error))

    def _confirmed(self, trial: Trial) -> Trial:
        """Verifies a trial exactly as it would serve. Until now only its engine was, with other Triton options."""
        try:
            revision = self._candidate(trial.setting)
            return _passed(trial, self._verify(revision, self._engine(trial.setting, revision), str(trial.setting)))
        except (Failure, _OutOfTimeError) as error:
            return _refused(
                trial, f"{_OUT_OF_TIME} before it was verified" if self._seconds_left() < 1 else _why(error)
            )

    def _engine(self, setting: Setting, revision: Revision) -> Path:
        if (key := (setting.precision, setting.max_batch_size)) not in self._engines:
            self._engines[key] = self._steps.build(revision, self._begin(f"compiling {setting}"))
        return self._engines[key]

    def _verify(self, revision: Revision, engine: Path, name: str) -> VerificationResult:
        started = self._clock()
        verified = self._steps.verify(revision, engine, self._begin(f"verifying {name}"))
        self._longest_verification = max(self._longest_verification, self._clock() - started)
        return verified

    def _loaded(self, trial: Trial, revision: Revision, engine: Path) -> Trial:
        limit = self._job.limits.max_latency_ms
        test = LoadTest(batched=bool(trial.setting.max_batch_size), max_latency_ms=limit)
        found = self._steps.load(revision, engine, test, self._begin(f"measuring {trial.setting}"))
        return trial.replace(
            requests_per_second=0 if limit and found.p99_ms > limit else found.requests_per_second,
            p99_ms=found.p99_ms,
            in_flight=found.in_flight,
            memory_mib=_larger(trial.memory_mib, found.memory_mib),
        )

    def _begin(self, step: str) -> int:
        """Announces a step, and returns the seconds that it may take."""
        if (seconds := self._seconds_left()) < 1:
            raise _OutOfTimeError
        self.report(step)
        return seconds

    def _seconds_left(self) -> int:
        return int(self._started + self._job.limits.timeout_seconds - self._reserved - self._clock())

    def _candidate(self, setting: Setting) -> Revision:
        check_size("the profiles of the larger batch", tuned := self._tuned(setting))
        return self._ordinary.with_setting(self._job.gpu_class, tuned)

    def _tuned(self, setting: Setting) -> TunedSetting:
        is_larger = setting.max_batch_size > self._trials[0].setting.max_batch_size
        profiles = widened(self._profiles, setting.max_batch_size) if is_larger else []
        try:
            return TunedSetting(**dict(setting), profiles=profiles)
        except ValidationError:
            raise Failure(Reason.INVALID_PROFILE, "the model has more inputs than a written profile can hold") from None

    def _trials_of_engine(self, setting: Setting) -> list[Trial]:
        engine = setting.precision, setting.max_batch_size
        return [trial for trial in self._trials if (trial.setting.precision, trial.setting.max_batch_size) == engine]

    def _verified_loss(self, setting: Setting) -> Loss | None:
        return next((trial.loss for trial in self._trials_of_engine(setting) if trial.verified), None)


def _formed_batch(published: Interface, profiles: list[ResolvedProfile], options: TritonOptions) -> int:
    """Returns the largest batch that Triton forms with these profiles, which an override may have widened."""
    batch = published.max_batch_size and largest_batch([*published.inputs, *published.outputs], profiles)
    own = published.replace(max_batch_size=batch, accepted_shapes=profiles)
    return batch if dynamic_batching_status(own, options).enabled else 0


def _passed(trial: Trial, verified: VerificationResult) -> Trial:
    found = verified.measurements
    return trial.replace(verified=True, loss=found.loss, memory_mib=_larger(trial.memory_mib, found.memory_mib))


def _refused(trial: Trial, why: str) -> Trial:
    return trial.replace(refused=True, verdict=fitted(why))


def _larger(first: int | None, second: int | None) -> int | None:
    return max(first or 0, second or 0) or None


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Failure) else _OUT_OF_TIME
