"""What the agent and its unprivileged child processes tell each other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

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
SUBJECT_FILE = "subject.txt"
PLANS_DIRECTORY = "plans"  # of a repository, in ENGINE_DIRECTORY
PROGRESS_PREFIX = "progress: "


class Task(Schema):
    """Read from standard input. The child writes its results into its working directory.

    A build leaves plain files under ENGINE_DIRECTORY, BUILT_FILE among them, and may update TIMING_CACHE_FILE.
    A verification leaves VERIFIED_FILE. While SUBJECT_FILE exists, it names the part that a failure concerns.
    """

    model: str
    revision: Revision
    source: Path
    samples: Path | None = None
    """The directory that holds SAMPLES_FILE, where that is not `source`."""
    graph_file: str = MODEL_FILE
    """The ONNX file, within `source`."""
    fixed_shapes: dict[str, list[int]] = {}
    """Inputs whose dynamic axes a config.pbtxt fixes, wholly or in part."""
    plan_keys: dict[str, str] = {}
    """A repository's, on this GPU's class."""
    earlier_plans: dict[str, Path] = {}
    """Those that an earlier engine has, by key."""
    engine: Path | None = None
    """The ENGINE_DIRECTORY to verify."""
    published: EngineOptions | None = None
    """The model's own options, where `revision` has other profiles for this GPU's class."""
    verbose: bool = False
    steady: bool = False
    """Whether timing the engine may take seconds."""
    timeout_seconds: int = 3600
    memory_limit_bytes: int | None = None
    """The limits at which the agent kills the child, so that it can leave out work that would pass them."""

    @classmethod
    def on_class(cls, gpu_class: str, model: str, revision: Revision, source: Path) -> Self:
        own = revision.for_class(gpu_class)
        published = revision.engine if own.engine.profiles != revision.engine.profiles else None
        return cls(
            model=model, revision=own, source=source, published=published, plan_keys=revision.plan_keys(gpu_class)
        )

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


class Decisions(Schema):
    """What was made of the graph before it was compiled. Stored with the plan, which is held to these ever after."""

    profiles: list[dict[str, ShapeRange]]
    derived_inputs: list[str] = []
    """The inputs whose shapes the manifest left open."""
    between: list[dict[str, list[int]]] = []
    """Shapes inside the profiles, odd where the graph allows it, that keep what the graph demands of its axes."""
    fp32_nodes: list[str] = []
    """The nodes that an FP16 conversion left in FP32."""
    loud_rows: dict[str, list[int]] = {}
    """For each input that indexes an embedding table: the rows that lead to the largest values, loudest first."""
    why_rows_mix: str | None = None
    """Absent where the graph shows that no row of a batch affects another."""


class BuildResult(Schema):
    build_seconds: float
    weights_bytes: int = 0
    shares_weights: bool = True
    """Triton loads a plan that has a dynamic axis once for each instance."""
    instance_bytes: int = 0
    """The GPU memory for each instance's activations, inputs and outputs at the largest shapes."""
    plans: dict[str, "Built"] = {}
    """A repository's, by key."""

    def gpu_bytes(self, instances: int) -> int:
        """Of one plan, beyond a CUDA context. 0 where the compiler did not say."""
        return self.weights_bytes * (1 if self.shares_weights else instances) + instances * self.instance_bytes

    def needed_bytes(self, revision: Revision, plan_keys: Mapping[str, str]) -> int:
        """The same for all that a pod loads: each served version of a repository's models has its own instances."""
        if not self.plans:
            return self.gpu_bytes(revision.most_instances)
        instances = {member.name: member.instances or 1 for member in revision.members or []}
        return sum(self.plans[key].gpu_bytes(instances[name.partition("/")[0]]) for name, key in plan_keys.items())


class VerificationResult(Schema):
    repository: Repository
    interface: Interface
    measurements: Measurements


def stored_build(task: Task) -> BuildResult:
    assert task.engine is not None
    return BuildResult.model_validate_json((task.engine / BUILT_FILE).read_bytes())


def report_progress(fraction: float, phase: str) -> None:
    print(f"{PROGRESS_PREFIX}{int(fraction * 100)} {phase}", flush=True)


def parse_progress(line: str) -> tuple[int, str] | None:
    percent, _, phase = line.removeprefix(PROGRESS_PREFIX).partition(" ")
    return (int(percent), phase.strip()) if line.startswith(PROGRESS_PREFIX) and percent.isdecimal() else None
