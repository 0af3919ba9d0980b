"""A file being written, in parts that outlive a broken attempt, so that the next can resume."""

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
    """A limit on bytes, which several files may share."""

    def __init__(self, size: int, limit: str) -> None:
        self.left, self.limit = size, limit
        self._lock = threading.Lock()

    def take(self, size: int, of_bytes: int) -> None:
        with self._lock:
            if size > self.left:
                raise Failure(Reason.MODEL_TOO_LARGE, f"a file of {of_bytes} bytes or more exceeds {self.limit}")
            self.left -= size


class AlreadyOnDisk(Exception):
    """Ends a download whose content is a local file already."""

    def __init__(self, path: Path) -> None:
        self.path = path


class PartialFile:
    def __init__(self, path: Path, name: str, rooms: list[SizeLimit], shelf: Path) -> None:
        self.path, self.name, self.pace = path, name, RateMonitor(name)
        self._file, self._lock = path.open("wb"), threading.Lock()
        self._rooms, self._taken, self._shelf = rooms, 0, shelf
        self._may_divide = True
        self.announced: int | None = None
        self.etag: str | None = None
        self.sha256: str | None = None
        """What the source says that the content must have."""
        self.parts = [FilePart(self, 0, None)]

    @property
    def written(self) -> int:
        return sum(part.written for part in self.parts)

    @property
    def resumable(self) -> bool:
        return bool(self.etag) and 0 < self.written < (self.announced or 0)

    @property
    def shelved(self) -> Path | None:
        """Where the finished file waits for the container's next run."""
        return self._shelf / fingerprint([self.name, self.etag, self.announced], 32) if self.etag else None

    def start(self, announced: int | None, etag: str | None = None, *, in_parts: bool = False) -> None:
        """With the ETag and size of the last attempt, what has arrived stays."""
        if self.resumable and (announced, etag) == (self.announced, self.etag):
            return
        self.announced, self.etag = announced, etag
        self.parts = [FilePart(self, 0, announced)]
        self._file.truncate(0)
        self._reserve(announced or 0)
        if self.shelved and self.shelved.exists():
            raise AlreadyOnDisk(self.shelved)
        if announced and announced > (free := shutil.disk_usage(self.path).free):
            raise Failure(Reason.DISK_FULL, f"a file has {announced} bytes, and {free} are free")
        if in_parts and self._may_divide and etag and announced and announced > PART_BYTES:
            starts = range(0, announced, PART_BYTES)
            self.parts = [FilePart(self, start, min(PART_BYTES, announced - start)) for start in starts]

    def fill(self, fetch: Callable[["Part"], object]) -> None:
        parallel_map(fetch, [part for part in self.parts if part.written != part.size], PARTS_AT_ONCE)

    def spoilt(self, fault: str) -> RetryableFailure:
        """The next attempt starts over, and asks for no ranges."""
        self.etag, self._may_divide = None, False
        return RetryableFailure(Reason.SOURCE_UNAVAILABLE, f"{self.name} {fault}")

    def write_at(self, offset: int, chunk: bytes) -> None:
        with self._lock:
            self._reserve(offset + len(chunk))
            self.pace.count(len(chunk))
            self._file.seek(offset)
            self._file.write(chunk)
            self._file.flush()

    def adopt(self, path: Path) -> None:
        size = path.stat().st_size
        self._reserve(size)
        self.path.unlink()
        os.link(path, self.path)
        self.announced, self.parts = size, [FilePart(self, 0, size, written=size)]

    def close(self) -> None:
        """A download that was given up ends at its next write."""
        self._file.close()

    def remove(self) -> None:
        for path in filter(None, (self.path, self.shelved)):
            path.unlink(missing_ok=True)
        for room in self._rooms:
            room.take(-self._taken, 0)

    def _reserve(self, size: int) -> None:
        if size > self._taken:
            for room in self._rooms:
                room.take(size - self._taken, size)
            self._taken = size


class FilePart:
    """A stretch of the file, with the methods of a file that the libraries call."""

    def __init__(self, sink: PartialFile, start: int, size: int | None, written: int = 0) -> None:
        self._sink, self.start, self.size, self.written = sink, start, size, written

    @property
    def last(self) -> int | None:
        """The offset of its last byte, unless that is the file's."""
        end = self.start + (self.size or 0)
        return end - 1 if end < (self._sink.announced or 0) else None

    def range_from(self, offset: int) -> str:
        return f"bytes={self.start + offset}-{'' if self.last is None else self.last}"

    def write(self, chunk: bytes) -> int:
        if self.size is not None and self.written + len(chunk) > self.size:
            raise self._sink.spoilt("arrived with more bytes than were asked for")
        self._sink.write_at(self.start + self.written, chunk)
        self.written += len(chunk)
        return len(chunk)

    def tell(self) -> int:
        return self.written

    def seek(self, offset: int) -> None:
        self.written = offset

    def truncate(self) -> None:
        """Nothing to do: the same bytes are about to be written again."""


class RetryCounter:
    """Counts failures in a row. An attempt that got further than any before starts the count anew."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._progress, self._furthest, self.failures = progress, 0, 0

    def fail(self) -> bool:
        """Whether that was the last."""
        if (reached := self._progress()) > self._furthest:
            self._furthest, self.failures = reached, 0
        self.failures += 1
        return self.failures >= ATTEMPTS
