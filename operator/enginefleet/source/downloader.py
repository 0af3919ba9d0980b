"""Downloads the files that a model format asks for, from any source, into a directory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, Listable, sibling_path
from enginefleet.source.files.partial_file import SizeLimit
from enginefleet.source.files.saver import call_with_retries
from enginefleet.source.schemes.dispatch import open_source
from enginefleet.transfer.cancellation import MIN_WINDOW_BYTES, RateMonitor
from enginefleet.transfer.listing import ListingEntry, checked_listing

_Result = TypeVar("_Result")

LONE_FILE_MARK = ".enginefleet-tree"
"""An empty file that is added to a directory of one file, whose digest would otherwise leave out its name."""


class Downloader:
    """Implements the formats' download interface (`formats.base`) over one source."""

    def __init__(self, context: FetchContext, directory: Path) -> None:
        self._source = open_source(context)
        self._uri, self._saver, self._directory = context.request.uri, context.saver, directory
        self._is_refetch = bool(context.request.version and context.request.digest)
        self._entry = ""

    @property
    def version(self) -> str | None:
        """The version to pin."""
        return self._source.version

    def entry(self, name: str, limit_bytes: int, limit: str) -> Path:
        if self._uri.endswith("/") and isinstance(self._source, Listable):
            self._entry = choose_entry(self.listing(), name, self._uri)
        return self._pinned_or_newest(lambda: self._save(self._entry or None, name, SizeLimit(limit_bytes, limit)))

    def beside(self, name: str) -> Path | None:
        try:
            return self._save(sibling_path(self._entry, name), name)
        except Failure as failure:
            if failure.reason is not Reason.SOURCE_NOT_FOUND:
                raise
        return None

    def several(self, names: Sequence[str]) -> list[Path | None]:
        return self._saver.in_parallel(self.beside, names)

    def tree(self, wanted: Callable[[str], bool] = lambda _: True) -> list[str]:
        sizes = {name: size for name, size in self.listing().items() if wanted(name)}
        limit = self._saver.size_limit
        if (size := sum(sizes.values())) > limit.left:
            raise Failure(Reason.MODEL_TOO_LARGE, f"{self._uri} holds {size} bytes, above {limit.description}")
        largest_first = sorted(sizes, key=lambda name: -sizes[name])
        for name, path in zip(largest_first, self.several(largest_first), strict=True):
            if not path:
                raise Failure(Reason.SOURCE_UNAVAILABLE, f"{name!r} left {self._uri} during the download")
        if len(sizes) == 1:
            (self._directory / LONE_FILE_MARK).touch()
        return list(sizes)

    def listing(self) -> dict[str, int]:
        """Returns the sizes of the files in and below the entry's directory, with their names checked."""
        if not isinstance(source := self._source, Listable):
            message = "a web server cannot list a directory: use s3://, gs://, hf://, oci:// or pvc://"
            raise Failure(Reason.INVALID_SPEC, message)

        def entries(rate: RateMonitor) -> Iterator[ListingEntry]:
            for entry in source.listing(rate):
                rate.count(MIN_WINDOW_BYTES)
                yield entry

        def listing(rate: RateMonitor) -> dict[str, int]:
            return checked_listing(entries(rate), sibling_path(self._uri, ""))

        return self._pinned_or_newest(lambda: call_with_retries("the list of files", listing))

    def _pinned_or_newest(self, read: Callable[[], _Result]) -> _Result:
        try:
            return read()
        except Failure as failure:
            if not (self._is_refetch and failure.reason in (Reason.SOURCE_NOT_FOUND, Reason.SOURCE_UNAUTHORIZED)):
                raise
        # Old versions expire, and reading one needs an extra permission. The newest may have the same digest.
        self._source.version = None
        return read()

    def _save(self, sibling: str | None, name: str, *limits: SizeLimit) -> Path:
        return self._saver.save(self._directory / name, name, partial(self._source.download, sibling), *limits).path


def choose_entry(names: Collection[str], usual_name: str, directory: str) -> str:
    """Returns a directory's only file with the right suffix, or else its only one with the usual name."""
    suffix = PurePosixPath(usual_name).suffix
    of_kind = [name for name in names if name.endswith(suffix)]
    for candidates in (of_kind, [name for name in of_kind if PurePosixPath(name).name == usual_name]):
        if len(candidates) == 1:
            return candidates[0]
    if not of_kind:
        raise Failure(Reason.SOURCE_NOT_FOUND, f"{directory} holds no {suffix} file")
    message = f"{directory} holds {len(of_kind)} {suffix} files, so add the path of one: {', '.join(of_kind[:10])}"
    raise Failure(Reason.INVALID_SPEC, message)
