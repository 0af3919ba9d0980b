"""What each scheme is given, and what it must provide."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from enginefleet.api.fetch import FetchRequest
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.guard import Guard
from enginefleet.source.settings import Settings
from enginefleet.transfer.watch import LEAST_BYTES, WINDOW_SECONDS, Pace

CHUNK_BYTES = LEAST_BYTES  # the libraries hand over nothing before a chunk is full
CONNECT_SECONDS = 10
READ_SECONDS = WINDOW_SECONDS + 30  # so that silence is always named by the least rate


@dataclass(frozen=True)
class Context:
    request: FetchRequest
    settings: Settings
    guard: Guard


class Sink:
    """One file being written. It outlives a broken attempt, so that the next can resume."""

    def __init__(self, file: BinaryIO, limit_bytes: int, limit: str) -> None:
        self._file = file
        self._limit_bytes = limit_bytes
        self._limit = limit
        self.written = 0
        self.announced: int | None = None
        self.etag: str | None = None
        self.pace = Pace(Path(file.name).name)

    @property
    def resumable(self) -> bool:
        return bool(self.etag) and 0 < self.written < (self.announced or 0)

    def start(self, announced: int | None, etag: str | None = None) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.written, self.announced, self.etag = 0, announced, etag
        if announced is not None:
            self._check_limit(announced)
            if announced > (free := shutil.disk_usage(self._file.name).free):
                raise Failure(Reason.DISK_FULL, f"a file has {announced} bytes, and {free} are free")

    def write(self, chunk: bytes) -> int:
        self._check_limit(self.written + len(chunk))
        self.written += len(chunk)
        self.pace.count(len(chunk))
        return self._file.write(chunk)

    def _check_limit(self, size: int) -> None:
        if size > self._limit_bytes:
            raise Failure(Reason.MODEL_TOO_LARGE, f"a file of {size} bytes or more exceeds {self._limit}")


class Source(Protocol):
    version: str | None
    """The commit or object version: the pinned one, or else the one that the entry came from."""

    def download(self, sibling: str | None, sink: Sink) -> None:
        """Write the entry, such as the ONNX file, or the file at the path `sibling` relative to it."""


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket or claim, and the path as written: `?`, `#` and `%` are legal in an object's name."""
    container, _, path = uri.partition("://")[2].partition("/")
    return container, path


def beside(path: str, sibling: str | None) -> str:
    return path if sibling is None else path[: path.rfind("/") + 1] + sibling
