"""The steps of a job that run in a sandboxed subprocess. All but the calibration need a GPU."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.jobs.copying import SourceFiles
from enginefleet.agent.jobs.errors import at_stage
from enginefleet.agent.jobs.subprocesses import SubprocessPool
from enginefleet.agent.sandbox.host_memory import calibration_bytes, memory_limit, reference_bytes
from enginefleet.agent.sandbox.results import copy_result, copy_results, read_result
from enginefleet.agent.watchdog import Watchdog
from enginefleet.api.calibration import Calibration
from enginefleet.api.difference import Difference
from enginefleet.api.problem import Scope, Stage
from enginefleet.api.spec.sizes import check_size
from enginefleet.engine.task import (
    BUILT_FILE,
    CALIBRATION_FILE,
    DIFFERENCE_FILE,
    ENGINE_DIRECTORY,
    LOAD_FILE,
    PLANS_DIRECTORY,
    TIMING_CACHE_FILE,
    VERIFIED_FILE,
    BuildResult,
    LoadResult,
    LoadTest,
    Task,
    VerificationResult,
)
from enginefleet.formats import FORMATS
from enginefleet.transfer.cancellation import CancelCheck
from enginefleet.transfer.tree import tree_bytes


@dataclass(frozen=True)
class RevisionFiles:
    """One side of a comparison. Without an engine, its graph runs on the CPU."""

    assigned: AssignedEngine
    source: SourceFiles
    engine: Artifact | None = None

    @property
    def task(self) -> Task:
        assignment = self.assigned.assignment
        task = Task.on_class(self.assigned.gpu_class, assignment.model, assignment.revision, self.source.model.files)
        engine, calibration = self.engine and self.engine.files, self.assigned.calibration
        return task.replace(samples=self.source.samples, engine=engine, calibration=calibration)


class GpuSteps:
    """Gives each subprocess its task, and collects its results."""

    def __init__(
        self,
        assigned: AssignedEngine,
        cache: RuntimeCache,
        subprocesses: SubprocessPool,
        watchdog: Watchdog,
        base_bytes: int,
    ) -> None:
        self._assigned, self._cache, self._subprocesses, self._watchdog = assigned, cache, subprocesses, watchdog
        self._revision, self._base_bytes = assigned.revision, base_bytes
        self._format = FORMATS[self._revision.format]

    def on(self, assigned: AssignedEngine) -> "GpuSteps":
        """Returns the steps of another engine, in the same sandbox."""
        return GpuSteps(assigned, self._cache, self._subprocesses, self._watchdog, self._base_bytes)

    def prepare(self, *, will_compile: bool) -> None:
        """Starts the next step's subprocess early, so that it loads its libraries in the meantime."""
        self._subprocesses.expect(self._format.build_step if will_compile else self._format.verify_step)

    @at_stage(Stage.BUILD)
    def calibrate(self, source: SourceFiles) -> Calibration:
        assert self._format.calibrate_step
        assignment, files = self._assigned.assignment, source.model.files
        size, samples_size = tree_bytes(files), tree_bytes(source.samples) if source.samples else 0
        self._cache.make_room(0, write_bytes=3 * size)
        limit = memory_limit(self._base_bytes, self._revision, size) + calibration_bytes(size, samples_size)
        task = Task(model=assignment.model, revision=assignment.revision, source=files, samples=source.samples)
        with self._subprocesses.take(self._format.calibrate_step) as process:
            process.run(task.replace(verbose=assignment.verbose_log, memory_limit_bytes=limit))
            calibration = Calibration.model_validate_json(read_result(process.directory / CALIBRATION_FILE))
        check_size("the calibration", calibration)
        return calibration.replace(key=assignment.revision.calibration_key)

    @at_stage(Stage.BUILD)
    def compile(self, source: Artifact, workspace_mib: int | None) -> Artifact:
        """Compiles the engine, and adds it to the cache."""
        assignment, revision = self._assigned.assignment, self._revision
        self._cache.make_room(0, write_bytes=3 * assignment.source_bytes)
        if workspace_mib:
            revision = revision.replace(engine=revision.engine.replace(workspace_mib=workspace_mib))
        timing_cache = self._cache.timing_cache(
            assignment.namespace, self._assigned.gpu_class, revision.runtime.tensorrt_version
        )
        with self._subprocesses.take(self._format.build_step) as process, self._cache.scratch.directory() as files:
            if timing_cache.exists():
                copy = partial(copy_result, timing_cache, process.directory / TIMING_CACHE_FILE)
                self._watchdog.run("copying the timing cache", copy)
            self.prepare(will_compile=False)
            task = self._task(source)
            earlier = self._watchdog.run("hashing the earlier plans", partial(self._earlier_plans, task))
            task = task.replace(revision=revision, earlier_plans=earlier, calibration=self._assigned.calibration)
            process.run(task, assignment.timeout_seconds)
            with at_stage(Stage.BUILD, Scope.NODE):
                collect = partial(_collect, process.directory, files, timing_cache)
                built = self._watchdog.run("copying the new engine", collect)
                self._cache.make_room(tree_bytes(files))
                return self._cache.engines.add(self._assigned.engine_key, built, self._assigned.owner)

    @at_stage(Stage.VERIFY)
    def verify(self, source: SourceFiles, engine: Path, *, steady: bool) -> VerificationResult:
        """Tests the engine through Triton. With `steady`, its speed is measured at length."""
        task = self._serving_task(source, engine).replace(steady=steady)
        with self._subprocesses.take(self._format.verify_step) as process:
            # Verbose logging would slow the requests that are timed.
            process.run(task.replace(verbose=task.verbose and not steady), self._assigned.assignment.timeout_seconds)
            verified = VerificationResult.model_validate_json(read_result(process.directory / VERIFIED_FILE))
        check_size("the model's inputs, outputs and profiles", verified.interface)
        return verified

    @at_stage(Stage.VERIFY)
    def load(self, source: SourceFiles, engine: Path, load: LoadTest) -> LoadResult:
        """Measures the engine through Triton under concurrent load."""
        assert self._format.load_step
        task = self._serving_task(source, engine).replace(load=load, verbose=False)
        with self._subprocesses.take(self._format.load_step) as process:
            process.run(task, self._assigned.assignment.timeout_seconds)
            return LoadResult.model_validate_json(read_result(process.directory / LOAD_FILE))

    @at_stage(Stage.VERIFY)
    def compare(self, canary: RevisionFiles, baseline: RevisionFiles) -> Difference:
        assert self._format.compare_step
        sources = sum(tree_bytes(side.source.model.files) for side in (canary, baseline))
        # A graph on the CPU holds the activations that its engine would hold on the GPU.
        limit = memory_limit(self._base_bytes, self._revision, sources) + (self._assigned.gpus[0].memory_mib << 20)
        with self._subprocesses.take(self._format.compare_step) as process:
            process.run(canary.task.replace(baseline=baseline.task, memory_limit_bytes=limit))
            return Difference.model_validate_json(read_result(process.directory / DIFFERENCE_FILE))

    def _earlier_plans(self, task: Task, check: CancelCheck) -> dict[str, Path]:
        """Finds plans in this model's other cached engines for the networks of a repository that have not changed."""
        engines, owner, missing = self._cache.engines, self._assigned.owner, set(task.plan_keys.values())
        found: dict[str, Path] = {}
        for entry in engines.entries() if missing else ():
            held = {key: path for key in missing if (path := entry.files / PLANS_DIRECTORY / key).is_dir()}
            if held and owner in entry.owners and engines.use(entry.key, owner, check):
                found |= held
                missing -= held.keys()
        return found

    def _serving_task(self, source: SourceFiles, engine: Path) -> Task:
        built = BuildResult.model_validate_json((engine / BUILT_FILE).read_bytes())
        reference = reference_bytes(self._revision, built.instance_bytes, self._assigned.gpus[0].memory_mib << 20)
        return self._task(source.model, reference).replace(samples=source.samples, engine=engine)

    def _task(self, source: Artifact, more_bytes: int = 0) -> Task:
        assignment = self._assigned.assignment
        task = Task.on_class(self._assigned.gpu_class, assignment.model, assignment.revision, source.files)
        limit = memory_limit(self._base_bytes, self._revision, tree_bytes(source.files)) + more_bytes
        return task.replace(verbose=assignment.verbose_log, memory_limit_bytes=limit)


def _collect(work: Path, files: Path, timing_cache: Path, check: CancelCheck) -> Artifact:
    """Copies the new engine and the timing cache out of the subprocess's directory."""
    if (work / TIMING_CACHE_FILE).exists():
        copy_result(work / TIMING_CACHE_FILE, files / TIMING_CACHE_FILE, check)
        (files / TIMING_CACHE_FILE).replace(timing_cache)
    return Artifact(files, copy_results(work / ENGINE_DIRECTORY, files, check))
