"""What each scheme is given, and what it must provide."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from enginefleet.api.source.fetch import FetchRequest
from enginefleet.source.credentials.settings import Settings
from enginefleet.source.files.partial_file import Sink
from enginefleet.source.files.saver import Saver
from enginefleet.source.network.guard import Guard
from enginefleet.transfer.cancellation import LEAST_BYTES, WINDOW_SECONDS, Pace
from enginefleet.transfer.listing import Listed

CHUNK_BYTES = LEAST_BYTES  # the libraries hand over nothing before a chunk is full
CONNECT_SECONDS = 10
READ_SECONDS = WINDOW_SECONDS + 30  # so that silence is always named by the least rate


@dataclass(frozen=True)
class Context:
    request: FetchRequest
    settings: Settings
    guard: Guard
    saver: Saver


class Source(Protocol):
    version: str | None
    """The commit or object version: the pinned one, or else the one that the entry came from."""

    def download(self, sibling: str | None, sink: Sink) -> None:
        """Write the entry, such as the ONNX file, or the file at the path `sibling` relative to it.

        Several threads call this at once, after a first call of this or of `listing` has ended.
        """


@runtime_checkable
class Listable(Protocol):
    def listing(self, pace: Pace) -> Iterator[Listed]:
        """All that lies in and below the entry's directory. The names are not yet checked."""


def split_uri(uri: str) -> tuple[str, str]:
    """The bucket or claim, and the path as written: `?`, `#` and `%` are legal in an object's name."""
    container, _, path = uri.partition("://")[2].partition("/")
    return container, path


def beside(path: str, sibling: str | None) -> str:
    return path if sibling is None else path[: path.rfind("/") + 1] + sibling
