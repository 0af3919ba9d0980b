"""Computes the digest that a fetch would report, from the user's own copy of a model."""

from collections.abc import Callable, Sequence
from pathlib import Path

from enginefleet.formats.base import Format
from enginefleet.source.downloader import LONE_FILE_MARK
from enginefleet.transfer.listing import checked_listing, walk
from enginefleet.transfer.tree import file_digest, joint_digest

_EMPTY = Path("/dev/null")
_WEIGHTS = ".safetensors"  # one of these stands for its checkpoint


class _LocalFiles:
    """Implements the formats' download interface by noting which local files are asked for. It copies nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._directory = path if path.is_dir() else path.parent
        self.asked: dict[str, Path] = {}

    def entry(self, name: str, limit_bytes: int, limit: str) -> Path:
        is_named = self._path.is_file() and self._path.suffix != _WEIGHTS
        return self.asked.setdefault(name, self._path if is_named else self._directory / name)

    def beside(self, name: str) -> Path | None:
        return self.asked.setdefault(name, path) if (path := self._directory / name).is_file() else None

    def several(self, names: Sequence[str]) -> list[Path | None]:
        return list(map(self.beside, names))

    def tree(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        names = list(filter(wanted, checked_listing(walk(self._directory), str(self._directory))))
        self.several(names)
        if len(names) == 1:
            self.asked[LONE_FILE_MARK] = _EMPTY
        return names


def local_digest(model_format: Format, path: Path) -> str:
    """Returns the digest of the model at `path`. Raises a Failure if files are missing."""
    files = _LocalFiles(path)
    model_format.collect(files, None)
    return joint_digest({name: file_digest(file) for name, file in files.asked.items()})
