"""A modelled GPU that runs a search's steps on a simulated clock."""

from dataclasses import dataclass, field
from pathlib import Path

from enginefleet.api.calibration import Calibration, Loss, Recipe
from enginefleet.api.interface import Interface, Measurements
from enginefleet.api.tuning import SearchLimits, SearchProgress
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import (
    BUILT_FILE,
    DECISIONS_FILE,
    BuildDecisions,
    BuildResult,
    LoadPoint,
    LoadResult,
    VerificationResult,
)
from enginefleet.engine.triton.repository import Repository
from enginefleet.engine.tuning.driver import SearchJob, run_search
from enginefleet.engine.tuning.sweep import best_load
from tests.unit.engine.specs import span, task, tensor

CLASS = "nvidia-l4-sm89"
RECIPES = {"int8": Recipe(loss=Loss(relative_error=0.008)), "fp8": Recipe(loss=Loss(relative_error=0.004))}
SECONDS = {"build": 100, "verify": 20, "load": 10}


class GaveWayError(Exception):
    pass


@dataclass
class Gpu:
    """A pass takes `fixed_ms` and 1 ms a row, over the precision's speed. Instances overlap half the fixed part."""

    directory: Path
    speeds: dict = field(default_factory=lambda: {"fp16": 2, "fp8": 3, "int8": 3.1})
    fixed_ms: float = 20
    row_mib: int = 1
    has_batch_axis: bool = True
    fails: object = lambda step, revision: False
    gives_way_at: tuple = ()
    now: float = 0
    calls: list = field(default_factory=list)
    progress: SearchProgress = field(default_factory=SearchProgress)

    def search(self, revision=None, *, sm=89, recipes=RECIPES, **limits):
        """Runs a search to its end, and resumes it whenever it gives way."""
        limits = SearchLimits(**{"serving": True, "timeout_seconds": 10_000} | limits)
        self.revision = task(Path(), **{"engine": {"precision": "auto"} if limits.precision else {}} | (revision or {}))
        self.revision = self.revision.revision
        while True:
            job = SearchJob(
                self.revision, CLASS, sm, 10_000, limits, Calibration(key="", recipes=recipes), self.progress
            )
            try:
                return run_search(job, self, self._report, lambda: self.now)
            except GaveWayError:
                self.now += 5000

    def verdicts(self, **values):
        trials = self.progress.trials
        return [t.verdict for t in trials if all(getattr(t.setting, name) == value for name, value in values.items())]

    def build(self, revision, seconds):
        engine, profiles = self.directory / revision.engine_key("tenant", CLASS), self._profiles(revision)
        if not engine.exists():
            self._run("build", revision, seconds)
            engine.mkdir()
            (engine / DECISIONS_FILE).write_text(BuildDecisions(profiles=profiles).model_dump_json())
            built = BuildResult(build_seconds=1, instance_bytes=profiles[0]["x"].max[0] * self.row_mib << 20)
            (engine / BUILT_FILE).write_text(built.model_dump_json())
        return engine

    def verify(self, revision, engine, seconds):
        self._run("verify", revision, seconds)
        first = -1 if self.has_batch_axis else 8
        interface = Interface(
            inputs=[tensor("x", first, 4)], outputs=[tensor("y", first)], max_batch_size=8 * self.has_batch_axis
        )
        measurements = Measurements(relative_error=0.001)
        return VerificationResult(repository=Repository(), interface=interface, measurements=measurements)

    def load(self, revision, engine, load, seconds):
        self._run("load", revision, seconds)
        own = revision.for_class(CLASS)
        largest, instances = self._profiles(revision)[0]["x"].max[0], own.triton.instance_count
        batch = largest if load.batched else 1

        def measure(in_flight):
            rows, overlap = min(max(in_flight / (instances + 1), 1), batch), 0.5 if min(in_flight, instances) > 1 else 1
            rate = rows / (self.fixed_ms * overlap + rows) * self.speeds.get(own.engine.precision, 1)
            return LoadPoint(in_flight=in_flight, requests_per_second=1000 * rate, p99_ms=in_flight / rate)

        point = best_load(measure, batch * instances, load.max_latency_ms)
        return LoadResult(**dict(point), memory_mib=518 + instances * largest * self.row_mib)

    def _profiles(self, revision):
        return revision.for_class(CLASS).engine.profiles or [{"x": span([1, 4], [8, 4])}]

    def _run(self, step, revision, seconds):
        assert seconds >= 1
        self.calls.append((step, revision))
        if len(self.calls) in self.gives_way_at:
            self.now += 1
            raise GaveWayError
        if (step, revision) != ("build", self.revision):  # the ordinary engine is in the cache
            self.now += min(SECONDS[step], seconds)
            if seconds < SECONDS[step]:
                raise Failure(Reason.BUILD_TIMEOUT, "killed")
        if self.fails(step, revision.for_class(CLASS)):
            raise Failure(Reason.ACCURACY_LOSS, f"{step} went wrong " + "at length " * 50)

    def _report(self, progress, message):
        self.progress = SearchProgress.model_validate(progress.to_json())
