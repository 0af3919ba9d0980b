"""Sources or engines on disk, each under its key, with the models that use it."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from enginefleet.agent.disk import SEARCH_ONLY, Scratch
from enginefleet.api.names import fingerprint
from enginefleet.api.schema import Schema
from enginefleet.transfer.tree import tree_bytes, tree_digest

_LABEL_FILE = "entry.json"


class _Label(Schema):
    format: int = 1
    digest: str
    size_bytes: int
    directory: str
    """Random, so that a build child can read only the entries whose path it is given."""


@dataclass(frozen=True)
class Entry:
    key: str
    path: Path
    files: Path
    digest: str
    size_bytes: int
    owners: frozenset[str]
    last_used: float


def owner_of(token: str) -> str:
    return fingerprint(["owner", token], 32)


class Shelf:
    def __init__(self, directory: Path, scratch: Scratch) -> None:
        self._directory, self._scratch = directory, scratch

    def entries(self) -> list[Entry]:
        return [entry for path in sorted(self._directory.glob("*")) if (entry := self.get(path.name))]

    def unreadable(self) -> list[str]:
        """Keys whose label is damaged, so that they count towards no quota."""
        return [path.name for path in self._directory.glob("*") if not self.get(path.name)]

    def get(self, key: str) -> Entry | None:
        path = self._directory / key
        with suppress(OSError, ValidationError):
            label = _Label.model_validate_json((path / _LABEL_FILE).read_bytes())
            marks = list(path.glob("owner-*"))
            owners = frozenset(mark.name.removeprefix("owner-") for mark in marks)
            last_used = max((mark.stat().st_mtime for mark in marks), default=0)
            return Entry(key, path, path / label.directory, label.digest, label.size_bytes, owners, last_used)
        return None

    def use(self, key: str, owner: str) -> Entry | None:
        """The entry, if it is here and whole."""
        entry = self.get(key)
        if entry is None or tree_digest(entry.files) != entry.digest:
            self.remove(key)
            return None
        (entry.path / f"owner-{owner}").touch()
        return entry

    def add(self, key: str, files: Path, owner: str, digest: str | None = None) -> Entry:
        """Move a directory of files in."""
        label = _Label(
            digest=digest or tree_digest(files), size_bytes=tree_bytes(files), directory=secrets.token_hex(16)
        )
        self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        with self._scratch.directory() as staged:
            staged.chmod(SEARCH_ONLY)
            files.rename(staged / label.directory)
            (staged / _LABEL_FILE).touch(0o600)
            (staged / _LABEL_FILE).write_text(label.model_dump_json(by_alias=True))
            (staged / f"owner-{owner}").touch()
            self._scratch.install(staged, self._directory / key)
        entry = self.get(key)
        assert entry is not None
        return entry

    def remove(self, key: str) -> None:
        self._scratch.remove(self._directory / key)
