"""The task that the agent gives to a build or verification subprocess, and the files that it gets back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from enginefleet.api.calibration import Calibration, Recipe
from enginefleet.api.interface import Interface, Measurements, Tensor
from enginefleet.api.revision import Revision
from enginefleet.api.schema import Schema
from enginefleet.api.spec.build import EngineOptions, ShapeRange
from enginefleet.engine.triton.repository import Repository

MODEL_FILE = "model.onnx"
SAMPLES_FILE = "enginefleet-validation-samples.npz"
ENGINE_DIRECTORY = "engine"
BUILT_FILE = "built.json"
PLAN_FILE = "model.plan"
NETWORK_FILE = "network.json"
DECISIONS_FILE = "decisions.json"
TIMING_CACHE_FILE = "timing.cache"
VERIFIED_FILE = "verified.json"
DIFFERENCE_FILE = "difference.json"
CALIBRATION_FILE = "calibration.json"
LOAD_FILE = "load.json"
SUBJECT_FILE = "subject.txt"
PLANS_DIRECTORY = "plans"  # in ENGINE_DIRECTORY, for a model repository
PROGRESS_PREFIX = "progress: "


class LoadTest(Schema):
    """What a load step is to measure."""

    batched: bool
    """Whether Triton combines requests into batches, as the ordinary engine's verification found."""
    max_latency_ms: int | None = None


class Task(Schema):
    """The input of a step, read from standard input. The step writes its results into its working directory.

    A build leaves plain files under ENGINE_DIRECTORY, BUILT_FILE among them, and may update TIMING_CACHE_FILE. A
    verification leaves VERIFIED_FILE, and a comparison DIFFERENCE_FILE. While SUBJECT_FILE exists, it names the model
    that a failure concerns.
    """

    model: str
    revision: Revision
    source: Path
    samples: Path | None = None
    """The directory that holds SAMPLES_FILE, if that is not `source`."""
    graph_file: str = MODEL_FILE
    """The ONNX file, within `source`."""
    fixed_shapes: dict[str, list[int]] = {}
    """The shapes of the inputs whose dynamic axes a config.pbtxt fixes, wholly or in part."""
    plan_keys: dict[str, str] = {}
    """For a model repository, the key of the plan of each `MODEL/VERSION` on this GPU class."""
    earlier_plans: dict[str, Path] = {}
    """The plans of an earlier engine that can be reused, by key."""
    engine: Path | None = None
    """The ENGINE_DIRECTORY to verify or compare. A comparison without one runs the graph on the CPU."""
    baseline: "Task | None" = None
    """For a comparison, the revision that serves."""
    published: EngineOptions | None = None
    """The model's own options, if `revision` has different profiles for this GPU class."""
    calibration: Calibration | None = None
    """The recipes, for a build in INT8 or FP8."""
    load: LoadTest | None = None
    """For a load step, which leaves LOAD_FILE."""
    verbose: bool = False
    steady: bool = False
    """Whether to time the engine for seconds, for a steady figure, instead of briefly."""
    timeout_seconds: int = 3600
    memory_limit_bytes: int | None = None
    """The agent kills the step at this limit or at the timeout, so the step can skip work that would exceed them."""

    @classmethod
    def on_class(cls, gpu_class: str, model: str, revision: Revision, source: Path) -> Self:
        """Returns the task for one GPU class, with that class's overrides applied."""
        own = revision.for_class(gpu_class)
        published = revision.engine if own.engine.profiles != revision.engine.profiles else None
        return cls(
            model=model, revision=own, source=source, published=published, plan_keys=revision.plan_keys(gpu_class)
        )

    @property
    def recipe(self) -> Recipe | None:
        """The recipe for the revision's precision, if that is quantized and has been calibrated."""
        return self.calibration.recipes.get(self.revision.engine.precision or "") if self.calibration else None

    @property
    def graph(self) -> Path:
        return self.source / self.graph_file

    @property
    def samples_file(self) -> Path:
        return (self.samples or self.source) / SAMPLES_FILE


class Network(Schema):
    """A plan's inputs and outputs, as TensorRT parsed them."""

    inputs: list[Tensor]
    outputs: list[Tensor]


class BuildDecisions(Schema):
    """What `prepare` decided about the graph. It is stored with the plan, and every verification uses it."""

    profiles: list[dict[str, ShapeRange]]
    derived_inputs: list[str] = []
    """The inputs whose shapes the manifest left open."""
    between: list[dict[str, list[int]]] = []
    """Valid shapes inside the profiles, with odd sizes where the graph allows them."""
    fp32_nodes: list[str] = []
    """The nodes that an FP16 conversion left in FP32."""
    loud_rows: dict[str, list[int]] = {}
    """For each input that indexes an embedding table, the rows that lead to the largest activations, worst first."""
    why_rows_mix: str | None = None
    """Why one row of a batch may affect another, or None if the graph shows that none does."""
    ranges: list[float] = []
    """In INT8 and FP8, the range of each layer's input, or 0 for a layer that is not quantized."""


class BuildResult(Schema):
    """The content of BUILT_FILE: how long the build took, and the GPU memory that its plan needs."""

    build_seconds: float
    weights_bytes: int = 0
    shares_weights: bool = True
    """Whether instances share the weights. Triton loads a plan with a dynamic axis once for each instance."""
    instance_bytes: int = 0
    """The GPU memory for each instance's activations, inputs and outputs at the largest shapes."""
    plans: dict[str, "BuildResult"] = {}
    """For a model repository, the result for each of its plans, by key."""

    def gpu_bytes(self, instances: int) -> int:
        """Returns the GPU memory of one plan, beyond a CUDA context. It is 0 if the compiler did not say."""
        return self.weights_bytes * (1 if self.shares_weights else instances) + instances * self.instance_bytes

    def needed_bytes(self, revision: Revision, plan_keys: Mapping[str, str]) -> int:
        """Returns the GPU memory of all plans that a pod loads. Each served version has its own instances."""
        if not self.plans:
            return self.gpu_bytes(revision.most_instances)
        instances = {member.name: member.instances or 1 for member in revision.members or []}
        return sum(self.plans[key].gpu_bytes(instances[name.partition("/")[0]]) for name, key in plan_keys.items())


class VerificationResult(Schema):
    """The content of VERIFIED_FILE: the repository to publish, its interface, and what was measured."""

    repository: Repository
    interface: Interface
    measurements: Measurements


class LoadPoint(Schema):
    """How Triton answers while it has a number of one-row requests at once."""

    in_flight: int
    requests_per_second: float
    p99_ms: float


class LoadResult(LoadPoint):
    """The content of LOAD_FILE: the fastest load within the latency limit, or a lone request if none is within it."""

    memory_mib: int | None = None


def stored_build(task: Task) -> BuildResult:
    assert task.engine is not None
    return BuildResult.model_validate_json((task.engine / BUILT_FILE).read_bytes())


def report_progress(fraction: float, phase: str) -> None:
    """Prints a line that the agent reads back with `parse_progress`."""
    print(f"{PROGRESS_PREFIX}{int(fraction * 100)} {phase}", flush=True)


def parse_progress(line: str) -> tuple[int, str] | None:
    percent, _, phase = line.removeprefix(PROGRESS_PREFIX).partition(" ")
    return (int(percent), phase.strip()) if line.startswith(PROGRESS_PREFIX) and percent.isdecimal() else None
