"""Saves files from any source: several at once, within the size limit, with retries, and each with its digest."""

import os
import random
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from time import sleep
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type

from enginefleet.api.source.fetch import FetchProgress, SourcePolicy
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.errors import RetryableFailure
from enginefleet.source.files.partial_file import AlreadyOnDisk, PartialFile, RetryCounter, SizeLimit
from enginefleet.transfer.cancellation import RateMonitor, run_cancellable
from enginefleet.transfer.parallel import parallel_map
from enginefleet.transfer.tree import file_digest, tree_files

FILES_AT_ONCE = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class DownloadTracker:
    """The files of one fetch, from all of its sources."""

    def __init__(self) -> None:
        self.sinks: list[PartialFile] = []

    def progress(self) -> FetchProgress:
        begun = [sink for sink in self.sinks if sink.written or sink.announced]
        sizes = [sink.announced for sink in begun if sink.announced is not None]
        expected = sum(sizes) if begun and len(sizes) == len(begun) else None
        return FetchProgress(received_bytes=sum(sink.written for sink in begun), expected_bytes=expected)

    def unmeasured(self) -> dict[str, int]:
        """What arrived of the files whose size the source did not state."""
        return {sink.name: sink.written for sink in self.sinks if sink.announced is None and sink.path.exists()}


class FileSaver:
    def __init__(self, policy: SourcePolicy, scratch: Path, tally: DownloadTracker) -> None:
        gib = policy.max_size_gib
        self.room = SizeLimit(gib << 30, f"the cluster's limit of {gib} GiB a model (source.policy.maxSizeGib)")
        self.scratch, self._tally = scratch, tally
        self._shelf = scratch / "finished"
        self._shelf.mkdir(parents=True, exist_ok=True)
        self._digests: dict[tuple[int, int, int], str] = {}
        self._stopped = threading.Event()

    def save(self, path: Path, name: str, download: Callable[[PartialFile], None], *limits: SizeLimit) -> PartialFile:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(PartialFile(path, name, [*limits, self.room], self._shelf)) as sink:
            self._tally.sinks.append(sink)
            try:
                _retried(lambda: self._attempt(sink, download), lambda: sink.written)
            except Failure:
                sink.remove()
                raise
        if sink.shelved and not sink.shelved.exists():
            os.link(path, sink.shelved)
        return sink

    def together(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        try:
            return parallel_map(work, items, FILES_AT_ONCE, self._stopped.set)
        finally:
            self._stopped.clear()

    def digests(self, directory: Path) -> dict[str, str]:
        """Reads only what a format has written or changed itself."""
        return {
            path.relative_to(directory).as_posix(): self._digests.get(_identity(path)) or file_digest(path)
            for path in tree_files(directory)
        }

    def _attempt(self, sink: PartialFile, download: Callable[[PartialFile], None]) -> None:
        def check() -> None:
            self._check_wanted()
            sink.pace.check()

        sink.pace = RateMonitor(sink.name)
        try:
            run_cancellable(lambda: download(sink), check)
        except AlreadyOnDisk as found:
            sink.adopt(found.path)
        if sink.announced not in (None, sink.written):
            message = f"{sink.name} arrived with {sink.written} bytes, not {sink.announced}"
            raise RetryableFailure(Reason.SOURCE_UNAVAILABLE, message)
        digest = file_digest(sink.path, self._check_wanted)  # while other files still arrive
        if sink.sha256 not in (None, digest):
            raise sink.spoilt(f"arrived with the SHA-256 {digest}, where the source states {sink.sha256}")
        self._digests[_identity(sink.path)] = digest

    def _check_wanted(self) -> None:
        if self._stopped.is_set():
            raise Failure(Reason.SOURCE_UNAVAILABLE, "another file has failed")


def call_with_retries(what: str, question: Callable[[RateMonitor], _Result]) -> _Result:
    """For what is no file, such as a listing: the same least rate, and the same retries."""

    def attempt() -> _Result:
        pace = RateMonitor(what)
        return run_cancellable(lambda: question(pace), pace.check)

    return _retried(attempt, lambda: 0)


def _retried(attempt: Callable[[], _Result], progress: Callable[[], int]) -> _Result:
    """Briefly: the kubelet restarts the container afterwards, with a longer back-off."""
    tries = RetryCounter(progress)
    return Retrying(
        retry=retry_if_exception_type(RetryableFailure),
        stop=lambda _: tries.fail(),
        wait=lambda _: 0.25 * 2**tries.failures + random.uniform(0, 0.5),
        sleep=sleep,
        reraise=True,
    )(attempt)


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
