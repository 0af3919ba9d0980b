"""A Triton model repository as data: what verification tried is, file for file, what is published."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from enginefleet.api.protocols import ProtocolName
from enginefleet.api.schema import Schema


def _staying_inside(path: str) -> str:
    if not (parts := PurePosixPath(path).parts) or parts[0].startswith("/") or ".." in parts:
        raise ValueError(f"{path!r} leads out of its directory")
    return path


InnerPath = Annotated[str, AfterValidator(_staying_inside)]


class Launch(Schema):
    """How Triton must be started, beyond what every model needs. `serving/command.py` reads this."""

    protocol: ProtocolName = "triton"
    """With `openai`, the program is `trtllm-serve`."""
    ranks: int = 1
    """MPI processes."""
    sharded_model: str = ""
    """The one model that every rank loads. The first rank loads the others too, and answers clients."""
    arguments: list[str] = []
    environment: dict[str, str] = {}
    tenant_models: bool = False
    """Whether some models are the tenant's own, whose configurations Triton may have to complete."""
    largest_request_bytes: int = 0
    """What the largest shapes that the models declare can take as JSON."""


class Repository(Schema):
    """Keys are paths in the repository. Triton runs in its parent, so a configuration says `repository/PATH`."""

    texts: dict[InnerPath, str] = {}
    engine_files: dict[InnerPath, InnerPath] = {}
    source_files: dict[InnerPath, InnerPath] = {}
    executables: list[InnerPath] = []
    """Few sources keep a file's mode."""
    launch: Launch = Launch()

    def write(self, directory: Path, engine: Path, source: Path, link: Callable[[Path, Path], None]) -> None:
        """`link` makes its first argument a link to the second, or a copy of it."""
        for name in [*self.texts, *self.engine_files, *self.source_files]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in self.texts.items():
            (directory / name).write_text(text, encoding="utf-8")
        for origin, files in ((engine, self.engine_files), (source, self.source_files)):
            for name, original in files.items():
                link(directory / name, origin / original)
