"""A Triton model repository as data, so that what is published is, file for file, what was verified."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator

from enginefleet.api.protocols import ProtocolName
from enginefleet.api.schema import Schema


def _check_relative(path: str) -> str:
    if not (parts := PurePosixPath(path).parts) or parts[0].startswith("/") or ".." in parts:
        raise ValueError(f"{path!r} leads out of its directory")
    return path


InnerPath = Annotated[str, AfterValidator(_check_relative)]


class Launch(Schema):
    """The model's own settings for starting its server. `serving/command.py` reads them."""

    protocol: ProtocolName = "triton"
    """With `openai`, the server is `trtllm-serve` instead of Triton."""
    ranks: int = 1
    """The number of MPI processes."""
    sharded_model: str = ""
    """The one model that every rank loads. The first rank loads the others too, and answers clients."""
    arguments: list[str] = []
    environment: dict[str, str] = {}
    tenant_models: bool = False
    """Whether some models come from the tenant, so that Triton may have to auto-complete their configurations."""
    largest_request_bytes: int = 0
    """The size as JSON of a request with the largest shapes that the models declare."""


class Repository(Schema):
    """The files of a repository, by their path in it: literal texts, and files from the engine or the source.

    Triton runs in the repository's parent directory, so a configuration refers to a file as `repository/PATH`.
    """

    texts: dict[InnerPath, str] = {}
    engine_files: dict[InnerPath, InnerPath] = {}
    source_files: dict[InnerPath, InnerPath] = {}
    executables: list[InnerPath] = []
    """The files to make executable, since few sources keep a file's mode."""
    launch: Launch = Launch()

    def write(self, directory: Path, engine: Path, source: Path, link: Callable[[Path, Path], None]) -> None:
        """Creates the repository in `directory`. `link` makes its first argument a link to the second, or a copy."""
        for name in [*self.texts, *self.engine_files, *self.source_files]:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        for name, text in self.texts.items():
            (directory / name).write_text(text, encoding="utf-8")
        for origin, files in ((engine, self.engine_files), (source, self.source_files)):
            for name, original in files.items():
                link(directory / name, origin / original)
