"""Brings a model's files from a source into a directory, within the administrator's size limit."""

from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential, wait_random

from enginefleet.api.fetch import FetchProgress
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import Context, Sink, Source
from enginefleet.source.errors import Interruption
from enginefleet.source.schemes import open_source
from enginefleet.transfer.watch import Pace, watched


class Tally:
    """The files of one fetch, from all of its sources."""

    def __init__(self) -> None:
        self.sinks: list[Sink] = []

    def progress(self) -> FetchProgress:
        begun = [sink for sink in self.sinks if sink.written or sink.announced]
        sizes = [sink.announced for sink in begun if sink.announced is not None]
        expected = sum(sizes) if begun and len(sizes) == len(begun) else None
        return FetchProgress(received_bytes=sum(sink.written for sink in begun), expected_bytes=expected)


class Downloader:
    def __init__(self, context: Context, directory: Path, tally: Tally) -> None:
        self._source = watched(lambda: open_source(context), Pace("the credentials").check)
        self._directory, self._tally = directory, tally
        self._is_refetch = bool(context.request.version and context.request.digest)
        gib = context.request.policy.max_size_gib
        self._largest_bytes = gib << 30
        self._limit = f"the cluster's limit of {gib} GiB a model (source.policy.maxSizeGib)"

    @property
    def version(self) -> str | None:
        """The version to pin."""
        return self._source.version

    @property
    def _room(self) -> int:
        return self._largest_bytes - self._tally.progress().received_bytes

    def entry(self, name: str, limit_bytes: int, limit: str) -> Path:
        tighter = min((self._room, self._limit), (limit_bytes, limit))
        try:
            return self._save(None, name, *tighter)
        except Failure as failure:
            if not (self._is_refetch and failure.reason in (Reason.SOURCE_NOT_FOUND, Reason.SOURCE_UNAUTHORIZED)):
                raise
        # Old versions expire, and reading one takes a permission of its own. The digest judges the newest.
        self._source.version = None
        return self._save(None, name, *tighter)

    def beside(self, name: str) -> Path | None:
        try:
            return self._save(name, name, self._room, self._limit)
        except Failure as failure:
            if failure.reason is not Reason.SOURCE_NOT_FOUND:
                raise
        (self._directory / name).unlink()
        return None

    def _save(self, sibling: str | None, name: str, limit_bytes: int, limit: str) -> Path:
        path = self._directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            sink = Sink(file, limit_bytes, limit)
            self._tally.sinks.append(sink)
            _fill(sink, self._source, sibling, name)
        return path


# Briefly: the kubelet restarts the container afterwards, with a longer back-off.
@retry(
    retry=retry_if_exception_type(Interruption),
    stop=stop_after_attempt(4),
    wait=wait_exponential(0.5) + wait_random(0, 0.5),
    reraise=True,
)
def _fill(sink: Sink, source: Source, sibling: str | None, name: str) -> None:
    sink.pace = Pace(name)
    watched(lambda: source.download(sibling, sink), sink.pace.check)
    if sink.announced not in (None, sink.written):
        raise Interruption(Reason.SOURCE_UNAVAILABLE, f"{name} arrived with {sink.written} bytes, not {sink.announced}")
