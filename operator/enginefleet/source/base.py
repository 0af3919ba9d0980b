"""The interface that each URI scheme implements, and the context that it is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from enginefleet.api.source.fetch import FetchRequest
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.files.partial_file import PartialFile
from enginefleet.source.files.saver import FileSaver
from enginefleet.source.network.guard import NetworkGuard
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry


@dataclass(frozen=True)
class FetchContext:
    """The request, credentials, network guard and file saver of one fetch."""

    request: FetchRequest
    settings: FetchSettings
    guard: NetworkGuard
    saver: FileSaver


class Source(Protocol):
    """A place that files can be downloaded from. Its entry is the file that the URI names, such as the ONNX file."""

    version: str | None
    """The commit or object version: the pinned one, or else the one that the entry was downloaded from."""

    def download(self, sibling: str | None, target: PartialFile) -> None:
        """Downloads the entry, or the file at the path `sibling` relative to it.

        Several threads call this at once, after a first call of this or of `listing` has ended.
        """


@runtime_checkable
class Listable(Protocol):
    """A source that can list a directory, as a web server cannot."""

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        """Yields everything in and below the entry's directory. The names are not yet checked."""


def split_uri(uri: str) -> tuple[str, str]:
    """Returns the bucket or PVC, and the path as written: `?`, `#` and `%` are legal in an object's name."""
    container, _, path = uri.partition("://")[2].partition("/")
    return container, path


def sibling_path(path: str, sibling: str | None) -> str:
    """Returns the path of `sibling` in the directory of `path`, or `path` itself if there is no sibling."""
    return path if sibling is None else path[: path.rfind("/") + 1] + sibling
