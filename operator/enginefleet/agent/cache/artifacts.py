"""Sources or engines on disk, each under its key, with the models that use it."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from enginefleet.agent.cache.disk import NOT_FOUND_ERRORS, SEARCH_ONLY, Scratch, copy_file, list_directory
from enginefleet.api.schema import Schema
from enginefleet.transfer.cancellation import CancelCheck, never_cancel
from enginefleet.transfer.tree import file_digests, joint_digest, tree_bytes, tree_files

_LABEL_FILE = "entry.json"


class _Label(Schema):
    format: int = 1
    digest: str
    size_bytes: int
    directory: str
    """Random, so that a build child can read only the entries whose path it is given."""


@dataclass(frozen=True)
class CacheEntry:
    key: str
    path: Path
    files: Path
    digest: str
    size_bytes: int
    owners: frozenset[str]
    last_used: float


@dataclass(frozen=True)
class Artifact:
    """An entry's files, which have just been hashed."""

    files: Path
    digests: Mapping[str, str]


class ArtifactCache:
    def __init__(self, directory: Path, scratch: Scratch) -> None:
        self._directory, self._scratch = directory, scratch

    def entries(self) -> list[CacheEntry]:
        return [entry for path in list_directory(self._directory) if (entry := self.get(path.name))]

    def unreadable(self) -> list[str]:
        """Keys whose label is damaged, so that they count towards no quota."""
        return [path.name for path in list_directory(self._directory) if not self.get(path.name)]

    def get(self, key: str) -> CacheEntry | None:
        path = self._directory / key
        with suppress(*NOT_FOUND_ERRORS, ValidationError):
            label = _Label.model_validate_json((path / _LABEL_FILE).read_bytes())
            marks = [mark for mark in list_directory(path) if mark.name.startswith("owner-")]
            owners = frozenset(mark.name.removeprefix("owner-") for mark in marks)
            last_used = max((mark.stat().st_mtime for mark in marks), default=0)
            return CacheEntry(key, path, path / label.directory, label.digest, label.size_bytes, owners, last_used)
        return None

    def use(
        self, key: str, owner: str, check: CancelCheck = never_cancel, digest: str | None = None
    ) -> Artifact | None:
        """The entry's files, if they are here and whole, and have `digest` where one is given."""
        entry = self.get(key)
        digests = file_digests(entry.files, check) if entry and self._unshare(entry, check) else {}
        if entry is None or joint_digest(digests) != (digest or entry.digest):
            self.remove(key)
            return None
        (entry.path / f"owner-{owner}").touch()
        return Artifact(entry.files, digests)

    def _unshare(self, entry: CacheEntry, check: CancelCheck) -> bool:
        """Earlier releases published hard links, through which a pod can write. False if it changed a size."""
        shared = [path for path in tree_files(entry.files) if path.stat().st_nlink > 1]
        if shared and tree_bytes(entry.files) != entry.size_bytes:
            return False
        for path in shared:
            with self._scratch.directory() as staged:
                copy_file(path, staged / "copy", lambda _: check())
                (staged / "copy").replace(path)
        return True

    def add(self, key: str, new: Artifact, owner: str) -> Artifact:
        """Move the files in. They need not outlive a power cut, since `use` would notice."""
        label = _Label(
            digest=joint_digest(new.digests), size_bytes=tree_bytes(new.files), directory=secrets.token_hex(16)
        )
        self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        with self._scratch.directory() as staged:
            staged.chmod(SEARCH_ONLY)
            new.files.rename(staged / label.directory)
            (staged / _LABEL_FILE).touch(0o600)
            (staged / _LABEL_FILE).write_text(label.model_dump_json(by_alias=True))
            (staged / f"owner-{owner}").touch()
            self.remove(key)
            path = staged.rename(self._directory / key)
        return Artifact(path / label.directory, new.digests)

    def remove(self, key: str) -> None:
        self._scratch.remove(self._directory / key)
