"""What each scheme is given, and what it must provide."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from enginefleet.api.source.fetch import FetchRequest
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.files.partial_file import PartialFile
from enginefleet.source.files.saver import FileSaver
from enginefleet.source.network.guard import NetworkGuard
from enginefleet.transfer.cancellation import MIN_WINDOW_BYTES, WINDOW_SECONDS, RateMonitor
from enginefleet.transfer.listing import ListingEntry

CHUNK_BYTES = MIN_WINDOW_BYTES  # the libraries hand over nothing before a chunk is full
CONNECT_SECONDS = 10
READ_SECONDS = WINDOW_SECONDS + 30  # so that silence is always named by the least rate


@dataclass(frozen=True)
class FetchContext:
    request: FetchRequest
    settings: FetchSettings
    guard: NetworkGuard
    saver: FileSaver


class Source(Protocol):
    version: str | None
    """The commit or object version: the pinned one, or else the one that the entry came from."""

    def download(self, sibling: str | None, sink: PartialFile) -> None:
        """Write the entry, such as the ONNX file, or the file at the path `sibling` relative to it.

        Several threads call this at once, after a first call of this or of `listing` has ended.
        """


@runtime_checkable
class Listable(Protocol):
    def listing(self, pace: RateMonitor) -> Iterator[ListingEntry]:
        """All that lies in and below the entry's directory. The names are not yet checked."""


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket or claim, and the path as written: `?`, `#` and `%` are legal in an object's name."""
    container, _, path = uri.partition("://")[2].partition("/")
    return container, path


def sibling_path(path: str, sibling: str | None) -> str:
    return path if sibling is None else path[: path.rfind("/") + 1] + sibling
