"""A file that is being downloaded, in parts that survive a failed attempt so that the next one can resume."""

import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from enginefleet.api.names import fingerprint
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.errors import RetryableFailure
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.parallel import parallel_map

PART_BYTES, PARTS_AT_ONCE = 32 << 20, 4
ATTEMPTS = 4


class SizeLimit:
    """A budget of bytes, which several files may share."""

    def __init__(self, size: int, description: str) -> None:
        self.left, self.description = size, description
        self._lock = threading.Lock()

    def take(self, size: int, file_bytes: int) -> None:
        with self._lock:
            if size > self.left:
                raise Failure(
                    Reason.MODEL_TOO_LARGE, f"a file of {file_bytes} bytes or more exceeds {self.description}"
                )
            self.left -= size


class AlreadyOnDisk(Exception):
    """Raised to end a download whose content is already in a local file."""

    def __init__(self, path: Path) -> None:
        self.path = path


class PartialFile:
    """The target of one download. Each write counts towards its size limits and its minimum rate."""

    def __init__(self, path: Path, name: str, limits: list[SizeLimit], kept_directory: Path) -> None:
        self.path, self.name, self.rate = path, name, RateMonitor(name)
        self._file, self._lock = path.open("wb"), threading.Lock()
        self._limits, self._taken, self._kept_directory = limits, 0, kept_directory
        self._may_split = True
        self.expected_size: int | None = None
        self.etag: str | None = None
        self.sha256: str | None = None
        """The checksum that the source states for the content."""
        self.parts = [FilePart(self, 0, None)]

    @property
    def written(self) -> int:
        return sum(part.written for part in self.parts)

    @property
    def resumable(self) -> bool:
        return bool(self.etag) and 0 < self.written < (self.expected_size or 0)

    @property
    def kept_path(self) -> Path | None:
        """The path at which the finished file is kept for a restart of the container, if it has an ETag."""
        return self._kept_directory / fingerprint([self.name, self.etag, self.expected_size], 32) if self.etag else None

    def start(self, expected_size: int | None, etag: str | None = None, *, in_parts: bool = False) -> None:
        """Begins an attempt. If the ETag and the size are those of the last attempt, what has arrived is kept."""
        if self.resumable and (expected_size, etag) == (self.expected_size, self.etag):
            return
        self.expected_size, self.etag = expected_size, etag
        self.parts = [FilePart(self, 0, expected_size)]
        self._file.truncate(0)
        self._reserve(expected_size or 0)
        if self.kept_path and self.kept_path.exists():
            raise AlreadyOnDisk(self.kept_path)
        if expected_size and expected_size > (free := shutil.disk_usage(self.path).free):
            raise Failure(Reason.DISK_FULL, f"a file has {expected_size} bytes, and {free} are free")
        if in_parts and self._may_split and etag and expected_size and expected_size > PART_BYTES:
            starts = range(0, expected_size, PART_BYTES)
            self.parts = [FilePart(self, start, min(PART_BYTES, expected_size - start)) for start in starts]

    def fill(self, fetch: Callable[["FilePart"], object]) -> None:
        """Calls `fetch` for each unfinished part, several at once."""
        parallel_map(fetch, [part for part in self.parts if part.written != part.size], PARTS_AT_ONCE)

    def corrupted(self, fault: str) -> RetryableFailure:
        """Returns the failure to raise for wrong content. The next attempt starts over, and asks for no ranges."""
        self.etag, self._may_split = None, False
        return RetryableFailure(Reason.SOURCE_UNAVAILABLE, f"{self.name} {fault}")

    def write_at(self, offset: int, chunk: bytes) -> None:
        with self._lock:
            self._reserve(offset + len(chunk))
            self.rate.count(len(chunk))
            self._file.seek(offset)
            self._file.write(chunk)
            self._file.flush()

    def adopt(self, path: Path) -> None:
        """Takes a local file as the content, by a hard link."""
        size = path.stat().st_size
        self._reserve(size)
        self.path.unlink()
        os.link(path, self.path)
        self.expected_size, self.parts = size, [FilePart(self, 0, size, written=size)]

    def close(self) -> None:
        """Closes the file, so that an abandoned download fails at its next write."""
        self._file.close()

    def remove(self) -> None:
        for path in filter(None, (self.path, self.kept_path)):
            path.unlink(missing_ok=True)
        for limit in self._limits:
            limit.take(-self._taken, 0)

    def _reserve(self, size: int) -> None:
        if size > self._taken:
            for limit in self._limits:
                limit.take(size - self._taken, size)
            self._taken = size


class FilePart:
    """A byte range of a PartialFile, with the file methods that the download libraries call."""

    def __init__(self, target: PartialFile, start: int, size: int | None, written: int = 0) -> None:
        self._owner, self.start, self.size, self.written = target, start, size, written

    @property
    def last(self) -> int | None:
        """The offset of the part's last byte, or None if the part runs to the end of the file."""
        end = self.start + (self.size or 0)
        return end - 1 if end < (self._owner.expected_size or 0) else None

    def range_from(self, offset: int) -> str:
        """Returns the Range header for the rest of this part, from `offset` within it."""
        return f"bytes={self.start + offset}-{'' if self.last is None else self.last}"

    def check_reply(self, status: int, content_range: str) -> None:
        """Checks that a successful reply continues this part. Rewinds if the server sent the whole file instead."""
        if status == 200:
            if len(self._owner.parts) > 1:
                raise self._owner.corrupted("changed during the download, or its server ignores ranges")
            self.seek(0)
        elif not content_range.startswith(f"bytes {self.start + self.written}-"):
            raise self._owner.corrupted("arrived with another range than was asked for")

    def write(self, chunk: bytes) -> int:
        if self.size is not None and self.written + len(chunk) > self.size:
            raise self._owner.corrupted("arrived with more bytes than were asked for")
        self._owner.write_at(self.start + self.written, chunk)
        self.written += len(chunk)
        return len(chunk)

    def tell(self) -> int:
        return self.written

    def seek(self, offset: int) -> None:
        self.written = offset

    def truncate(self) -> None:
        """Does nothing, since the same bytes are about to be written again."""


class RetryCounter:
    """Counts consecutive failures. An attempt that got further than any before resets the count."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress, self._furthest, self.failures = progress, 0, 0

    def fail(self) -> bool:
        """Counts a failure, and returns whether the attempts are used up."""
        if (reached := self._progress()) > self._furthest:
            self._furthest, self.failures = reached, 0
        self.failures += 1
        return self.failures >= ATTEMPTS
