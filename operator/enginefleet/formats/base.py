"""The interface that a model format implements, in the order in which a model goes through it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import IntendedUse, ModelDescription


class Downloads(Protocol):
    """Saves a source's files on behalf of `Format.collect`."""

    def entry(self, name: str, limit_bytes: int, limit: str) -> Path:
        """Saves the file at `entry_uri` under this name. `limit` describes `limit_bytes` in an error."""

    def beside(self, name: str) -> Path | None:
        """Saves the file at this path from the entry's directory. Returns None if the source has no such file."""

    def several(self, names: Sequence[str]) -> list[Path | None]:
        """Does as `beside` for each of these names, in parallel."""

    def tree(self, wanted: Callable[[str], bool] = ...) -> list[str]:
        """Saves every wanted file in and below `entry_uri`, which ends in a slash. Returns their paths, sorted."""


class HostResources(NamedTuple):
    millicores: int
    memory_bytes: int


class Format(Protocol):
    """A model format. A method that finds the model at fault raises a Failure."""

    build_step: str
    """The module that compiles. The agent runs it as an unprivileged subprocess, on an `engine.task.Task`."""
    verify_step: str
    """The module that verifies, run like `build_step`."""
    calibrate_step: str | None
    """The module that works out how to quantize a model, run like `build_step` but without a GPU."""
    compare_step: str | None
    """The module that compares a canary with the serving revision, run like `build_step`. Without one, the operator
    compares the `answerHashes` from their verifications."""
    load_step: str | None
    """The module that measures a setting under load for a search, run like `verify_step`."""
    graph_file: str | None
    """The name under which the file is saved, where the model is one ONNX graph with its weights beside it."""
    late_files: tuple[str, ...]
    """Files that affect no engine. A pin that was made without them stays valid without them."""
    local_checks: tuple[str, ...]
    """Functions, as `module:name`, that `enginefleet validate` calls with a spec and the user's copy of its model.
    They refuse what an agent would before it needs a GPU, and return a sentence for each check that they left out.
    A repository's also returns a `RepositoryReport`."""
    needs_empty_dirs: bool
    """Whether pods need volumes at `/tmp` and `/dev/shm`, whatever the chart's `serving.emptyDirs` says."""
    has_several_models: bool
    """Whether a pod serves models under names of their own, rather than one under the InferenceModel's name."""
    has_many_streams: bool
    """Whether clients keep many small gRPC streams open on one connection."""

    def intended_use(self, spec: ModelSpec, runtimes: Sequence[Runtime]) -> IntendedUse | None:
        """Returns what `collect` needs in order to refuse a model before its weights are downloaded."""

    def entry_uri(self, storage_uri: str) -> str:
        """Returns the URI of the file that is fetched first, and that names the others."""

    def collect(self, downloads: Downloads, sha256: str | None, intent: IntendedUse | None = None) -> None:
        """Downloads the model's files. Runs in the source pod."""

    def describe_fetched(self, directory: Path) -> ModelDescription:
        """Checks and describes what `collect` saved. Runs in the source pod."""

    def describe_local(self, path: Path, sha256: str | None) -> ModelDescription:
        """Checks and describes the user's own copy, for `enginefleet validate`."""

    def looks_like_own(self, path: Path) -> bool:
        """Whether the path seems to hold this format. Without a valid spec, `validate` takes the first that does."""

    def check_spec(self, spec: ModelSpec, description: ModelDescription) -> None:
        """Checks the spec against the model's files, before any GPU is used."""

    def unpinned_files(self, spec: ModelSpec, model_digest: str) -> str | None:
        """Returns a warning if the spec's `sha256` leaves some of the model's files unpinned."""

    def why_not_runtime(self, runtime: Runtime, spec: ModelSpec, description: ModelDescription) -> str | None:
        """Returns why the runtime cannot serve the model, or None if it can."""

    def why_not_gpu(self, revision: Revision, gpu: Gpu) -> Problem | None:
        """Returns why an otherwise healthy GPU cannot serve the revision, or None if it can."""

    def build_bytes(self, revision: Revision, source_bytes: int) -> int:
        """Returns the memory that must be free on each GPU, beyond a CUDA context, to build and verify."""

    def pod_requests(self, revision: Revision, source_bytes: int) -> HostResources:
        """Estimates the CPU and memory that a Triton pod needs."""

    def request_limit(self, revision: Revision, interface: Interface | None, speed: float | None) -> int:
        """Returns how many concurrent requests keep a pod busy. `speed` is in requests a second."""

    def lost_limits(self, before: Revision, after: Revision) -> list[str]:
        """Describes each limit on a request that `after`, of this format, lowers, and that no tensor's shape shows."""

    def why_other_prompts(self, before: Revision, after: Revision) -> str | None:
        """Returns why the `answerHashes` of two revisions of this format are not of the same prompts, if so."""

    def example_values(self, spec: ModelSpec, interface: Interface) -> Mapping[str, Sequence[float | str]]:
        """Returns the values that `enginefleet infer` sends for the inputs for which zeros will not do."""
