"""One runtime's directory on the node, with its quota and eviction. docs/architecture.md has the layout."""

import os
import shutil
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from enginefleet.agent.cache.artifacts import ArtifactCache, CacheEntry
from enginefleet.agent.cache.disk import SEARCH_ONLY, Scratch
from enginefleet.agent.cache.published import REVISIONS_DIRECTORY, PublishedRevisions
from enginefleet.agent.cache.tokens import AssignedTokens
from enginefleet.api.gpunode import Assignment
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Problem, Scope
from enginefleet.diagnosis import Failure, Reason

CALIBRATION_LOG = "calibration"  # in place of a GPU class, whose name ends in its SM
_SPARE_BYTES = 256 << 20


def search_log(gpu_class: str) -> str:
    return f"{gpu_class}-search"


def choose_evictions(entries: Sequence[CacheEntry], needed: Collection[str], shortfall: int) -> list[CacheEntry] | None:
    """Returns the least recently used entries that free `shortfall` bytes, or None if even all of them would not."""
    chosen = []
    for entry in sorted((e for e in entries if e.key not in needed), key=lambda e: e.last_used):
        if shortfall > 0:
            chosen.append(entry)
            shortfall -= entry.size_bytes
    return chosen if shortfall <= 0 else None


class RuntimeCache:
    """The sources, engines, published revisions, timing caches and logs of one runtime."""

    def __init__(self, directory: Path, quota_bytes: int, tokens: AssignedTokens | None = None) -> None:
        self._directory, self._quota_bytes = directory, quota_bytes
        self.tokens = tokens or AssignedTokens()
        self.scratch = Scratch(directory / "scratch")
        self.sources = ArtifactCache(directory / "sources", self.scratch)
        self.engines = ArtifactCache(directory / "engines", self.scratch)
        self.published = PublishedRevisions(directory / REVISIONS_DIRECTORY, self.scratch)
        self._needed: set[str] = set()
        self._removing = threading.Lock()

    def problem(self) -> Problem | None:
        """Returns a problem if the directory is not writable or its disk is full."""
        try:
            self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        except OSError as error:
            return Problem.of(Reason.CACHE_NOT_WRITABLE, str(error), scope=Scope.NODE)
        if not os.access(self._directory, os.W_OK):
            return Problem.of(Reason.CACHE_NOT_WRITABLE, f"{self._directory} is read-only", scope=Scope.NODE)
        if shutil.disk_usage(self._directory).free < _SPARE_BYTES:
            message = f"{self._directory} has under {_SPARE_BYTES >> 20} MiB free"
            return Problem.of(Reason.DISK_FULL, message, scope=Scope.NODE)
        return None

    def cached_keys(self) -> set[str]:
        return {entry.key for artifacts in (self.sources, self.engines) for entry in artifacts.entries()}

    def log(self, owner: str, revision: str, gpu_class: str) -> Path:
        return self._private("logs") / owner / revision / f"{gpu_class}.log"

    def timing_cache(self, namespace: str, gpu_class: str, tensorrt: str | None) -> Path:
        # Namespaces share none, since it is written by a process that has parsed a tenant's file.
        return self._private("timing") / f"{gpu_class}-{tensorrt}-{fingerprint(namespace)}"

    def make_room(self, keep_bytes: int, write_bytes: int = 0) -> None:
        """Evicts unused entries until new files fit, or raises DiskFull.

        `keep_bytes` will count towards the quota. `write_bytes` are yet to be written to disk, whether kept or not.
        """
        with self._removing:
            entries = [*self.sources.entries(), *self.engines.entries()]
            used, free = sum(e.size_bytes for e in entries), shutil.disk_usage(self._directory).free
            over_quota = used + keep_bytes - self._quota_bytes
            over_disk = write_bytes + _SPARE_BYTES - free
            evictions = choose_evictions(entries, self._needed, max(over_quota, over_disk))
            if evictions is None:
                limit = f"the disk has {free >> 20} MiB free"
                if over_quota > over_disk:
                    limit = f"{used >> 20} MiB of the quota of {self._quota_bytes >> 20} MiB are in use"
                needed_mib = -(-max(keep_bytes, write_bytes) >> 20)
                raise Failure(Reason.DISK_FULL, f"{needed_mib} MiB more must be cached, but {limit}")
            for entry in evictions:
                self.scratch.remove(entry.path)

    def sweep(self, assignments: Sequence[Assignment], retain: Collection[str], searches: Collection[str] = ()) -> None:
        """Removes what belongs to no model on this node, nor to one of the owners in `searches`.

        Other unused entries stay until their space is needed.
        """
        wanted = {assignment.revision.name for assignment in assignments} | set(retain)
        with self._removing:
            for revision in self.published.revisions() - wanted:
                self.published.remove(revision)
            manifests = self.published.manifests()
            self._needed = {key for m in manifests for key in (m.source_key, m.engine_key)}
            for assignment in assignments:
                self._needed.update(assignment.revision.source_digests(assignment.namespace))
                self._needed.update(
                    assignment.revision.engine_key(assignment.namespace, e.gpu_class) for e in assignment.engines
                )
            owners = {m.owner for m in manifests} | {assignment.cache_owner for assignment in assignments}
            for entry in [*self.sources.entries(), *self.engines.entries()]:
                if entry.key not in self._needed and not entry.owners & {*owners, *searches}:
                    self.scratch.remove(entry.path)
            for artifacts in (self.sources, self.engines):
                for key in set(artifacts.unreadable()) - self._needed:
                    artifacts.remove(key)
            logs = self._directory / "logs"
            stale = [path for path in logs.glob("*/*") if path.name not in wanted]
            for path in stale + [path for path in logs.glob("*") if path.name not in owners]:
                self.scratch.remove(path)
        # If other programs fill the disk, no job starts to make room. `problem` reports a disk that stays full.
        with suppress(Failure, OSError):
            self.make_room(0)

    def shared_with(self, path: str, token: str) -> Path | None:
        """Returns what a peer, or `enginefleet logs`, may read at this URL path with this token."""
        match [part for part in path.split("/") if part.replace("-", "").isalnum()]:
            case ["sources" | "engines" as kind, key]:
                owner = self.tokens.file_owner(token)
                entry = (self.sources if kind == "sources" else self.engines).get(key)
                return entry.files if entry and owner in entry.owners else None
            case ["logs", revision, gpu_class]:
                return self._whole_log(self.tokens.log_owner(token), revision, gpu_class)
        return None

    def _whole_log(self, owner: str, revision: str, gpu_class: str) -> Path:
        """Returns the build's log, joined in order of time with the calibration's and the search's."""
        logs = [self.log(owner, revision, name) for name in (gpu_class, CALIBRATION_LOG, search_log(gpu_class))]
        found = [log for log in logs if log.exists()] or logs[:1]
        if len(found) > 1:
            with suppress(OSError):  # on a full disk, one log is better than none
                parts = (log.read_bytes() for log in sorted(found, key=lambda log: log.stat().st_mtime))
                self.scratch.write(whole := logs[0].with_suffix(".whole"), b"".join(parts))
                return whole
        return found[0]

    def _private(self, name: str) -> Path:
        (self._directory / name).mkdir(0o700, exist_ok=True)
        return self._directory / name
