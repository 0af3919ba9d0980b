"""What a model format must provide, in the order in which a model meets it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from enginefleet.api.gpunode import Gpu
from enginefleet.api.interface import Interface
from enginefleet.api.model import ModelSpec
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.source.fetch import IntendedUse, ModelDescription


class Downloads(Protocol):
    def entry(self, name: str, limit_bytes: int, limit: str) -> Path:
        """Save the file at `entry_uri` under this name."""

    def beside(self, name: str) -> Path | None:
        """Save the file at this path from the entry's directory. None if the source has no such file."""

    def several(self, names: Sequence[str]) -> list[Path | None]:
        """The same for each of these names, at once."""

    def tree(self, wanted: Callable[[str], bool] = ...) -> list[str]:
        """Save every wanted file in and below `entry_uri`, which ends in a slash. Returns their paths, sorted."""


class Format(Protocol):
    """A method that finds the model at fault raises a Failure."""

    build_step: str
    verify_step: str
    """Modules that the agent runs as unprivileged children, on an `engine.task.Task`."""
    late_files: tuple[str, ...]
    """Files that shape no engine. A pin that was made without them stays without."""
    local_checks: tuple[str, ...]
    """Functions, as `module:name`, that `enginefleet validate` calls with a spec and the user's copy of its model.
    They refuse what an agent would before it needs a GPU, and return a sentence for each check that they left out.
    A repository's also returns a `RepositoryReport`."""

    def entry_uri(self, storage_uri: str) -> str:
        """The file that is fetched first, and that names the others."""

    def collect(self, downloads: Downloads, sha256: str | None, intent: IntendedUse | None = None) -> None:
        """In the source pod."""

    def describe_fetched(self, directory: Path) -> ModelDescription:
        """In the source pod, of what `collect` saved."""

    def describe_local(self, path: Path, sha256: str | None) -> ModelDescription:
        """In `enginefleet validate`, of the user's own copy."""

    def looks_like_own(self, path: Path) -> bool:
        """In `enginefleet validate`, where no valid spec names the format. The first format that says so is taken."""

    def check_spec(self, spec: ModelSpec, description: ModelDescription) -> None:
        """Before any GPU is used."""

    def why_not_runtime(self, runtime: Runtime, spec: ModelSpec, description: ModelDescription) -> str | None: ...

    def why_not_gpu(self, revision: Revision, gpu: Gpu) -> Problem | None:
        """What rules out a GPU that is otherwise healthy."""

    def build_bytes(self, revision: Revision, source_bytes: int) -> int:
        """The memory that must be free on each GPU, beyond a CUDA context, to build and verify."""

    def lost_limits(self, before: Revision, after: Revision) -> list[str]:
        """The limits on a request that `after`, of this format, lowers, and that no tensor's shape shows. Pure."""

    def example_values(self, spec: ModelSpec, interface: Interface) -> Mapping[str, Sequence[float | str]]:
        """For `enginefleet infer`: what fills the inputs for which zeros will not do. Pure."""
