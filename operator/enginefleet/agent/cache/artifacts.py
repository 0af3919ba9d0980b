"""Stores sources or engines on disk, each under its key, with a record of the models that use it."""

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

_METADATA_FILE = "entry.json"


class _Metadata(Schema):
    """The content of an entry's entry.json."""

    format: int = 1
    digest: str
    size_bytes: int
    directory: str
    """The name of the files' directory. It is random, so that a build can read only the paths that it is given."""


@dataclass(frozen=True)
class CacheEntry:
    """A cached source or engine, as its metadata describes it. Its files have not been checked."""

    key: str
    path: Path
    files: Path
    digest: str
    size_bytes: int
    owners: frozenset[str]
    last_used: float

    def mark_used(self, owner: str) -> None:
        (self.path / f"owner-{owner}").touch()


@dataclass(frozen=True)
class Artifact:
    """A directory of files, with the digests that were just computed for them."""

    files: Path
    digests: Mapping[str, str]


class ArtifactCache:
    """A directory with one entry for each key."""

    def __init__(self, directory: Path, scratch: Scratch) -> None:
        self._directory, self._scratch = directory, scratch

    def entries(self) -> list[CacheEntry]:
        return [entry for path in list_directory(self._directory) if (entry := self.get(path.name))]

    def unreadable(self) -> list[str]:
        """Returns the keys whose metadata is damaged. Their files count towards no quota."""
        return [path.name for path in list_directory(self._directory) if not self.get(path.name)]

    def get(self, key: str) -> CacheEntry | None:
        path = self._directory / key
        with suppress(*NOT_FOUND_ERRORS, ValidationError):
            metadata = _Metadata.model_validate_json((path / _METADATA_FILE).read_bytes())
            marks = [mark for mark in list_directory(path) if mark.name.startswith("owner-")]
            owners = frozenset(mark.name.removeprefix("owner-") for mark in marks)
            last_used = max((mark.stat().st_mtime for mark in marks), default=0)
            return CacheEntry(
                key, path, path / metadata.directory, metadata.digest, metadata.size_bytes, owners, last_used
            )
        return None

    def use(
        self, key: str, owner: str, check: CancelCheck = never_cancel, digest: str | None = None
    ) -> Artifact | None:
        """Hashes an entry's files, marks them as used by `owner`, and returns them.

        If they are damaged, or do not have the given `digest`, it removes the entry and returns None.
        """
        entry = self.get(key)
        digests = file_digests(entry.files, check) if entry and self._break_hard_links(entry, check) else {}
        if entry is None or joint_digest(digests) != (digest or entry.digest):
            self.remove(key)
            return None
        entry.mark_used(owner)
        return Artifact(entry.files, digests)

    def _break_hard_links(self, entry: CacheEntry, check: CancelCheck) -> bool:
        """Replaces hard-linked files by copies. Returns False if their size has changed.

        Earlier releases published hard links, through which a pod can write to the cache.
        """
        shared = [path for path in tree_files(entry.files) if path.stat().st_nlink > 1]
        if shared and tree_bytes(entry.files) != entry.size_bytes:
            return False
        for path in shared:
            with self._scratch.directory() as staged:
                copy_file(path, staged / "copy", lambda _: check())
                (staged / "copy").replace(path)
        return True

    def add(self, key: str, new: Artifact, owner: str) -> Artifact:
        """Moves the files into the cache. They are not flushed, since `use` would notice damage from a power cut."""
        metadata = _Metadata(
            digest=joint_digest(new.digests), size_bytes=tree_bytes(new.files), directory=secrets.token_hex(16)
        )
        self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        with self._scratch.directory() as staged:
            staged.chmod(SEARCH_ONLY)
            new.files.rename(staged / metadata.directory)
            (staged / _METADATA_FILE).touch(0o600)
            (staged / _METADATA_FILE).write_text(metadata.model_dump_json(by_alias=True))
            (staged / f"owner-{owner}").touch()
            self.remove(key)
            path = staged.rename(self._directory / key)
        return Artifact(path / metadata.directory, new.digests)

    def remove(self, key: str) -> None:
        self._scratch.remove(self._directory / key)
