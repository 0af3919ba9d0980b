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
    """Tracks the files of one fetch, from all of its sources, to report progress."""

    def __init__(self) -> None:
        self.files: list[PartialFile] = []

    def progress(self) -> FetchProgress:
        begun = [target for target in self.files if target.written or target.expected_size]
        sizes = [target.expected_size for target in begun if target.expected_size is not None]
        expected = sum(sizes) if begun and len(sizes) == len(begun) else None
        return FetchProgress(received_bytes=sum(target.written for target in begun), expected_bytes=expected)

    def unsized_files(self) -> dict[str, int]:
        """Returns the bytes received of each file whose size the source did not state."""
        return {
            target.name: target.written
            for target in self.files
            if target.expected_size is None and target.path.exists()
        }


class FileSaver:
    """Saves the files of one fetch, which share the cluster's size limit for a model."""

    def __init__(self, policy: SourcePolicy, scratch: Path, tracker: DownloadTracker) -> None:
        gib = policy.max_size_gib
        self.size_limit = SizeLimit(gib << 30, f"the cluster's limit of {gib} GiB a model (source.policy.maxSizeGib)")
        self.scratch, self._tracker = scratch, tracker
        self._kept_directory = scratch / "finished"
        self._kept_directory.mkdir(parents=True, exist_ok=True)
        self._digests: dict[tuple[int, int, int], str] = {}
        self._stopped = threading.Event()

    def save(self, path: Path, name: str, download: Callable[[PartialFile], None], *limits: SizeLimit) -> PartialFile:
        """Runs `download` into `path` with retries, within `limits` and the limit for the model."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(PartialFile(path, name, [*limits, self.size_limit], self._kept_directory)) as target:
            self._tracker.files.append(target)
            try:
                _retried(lambda: self._attempt(target, download), lambda: target.written)
            except Failure:
                target.remove()
                raise
        if target.kept_path and not target.kept_path.exists():
            os.link(path, target.kept_path)
        return target

    def in_parallel(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Maps `work` over the items on several threads. The first failure stops the other downloads."""
        try:
            return parallel_map(work, items, FILES_AT_ONCE, self._stopped.set)
        finally:
            self._stopped.clear()

    def digests(self, directory: Path) -> dict[str, str]:
        """Returns the digests of a directory's files. It hashes only those that a format has written or changed."""
        return {
            path.relative_to(directory).as_posix(): self._digests.get(_stat_key(path)) or file_digest(path)
            for path in tree_files(directory)
        }

    def _attempt(self, target: PartialFile, download: Callable[[PartialFile], None]) -> None:
        def check() -> None:
            self._check_not_stopped()
            target.rate.check()

        target.rate = RateMonitor(target.name)
        try:
            run_cancellable(lambda: download(target), check)
        except AlreadyOnDisk as found:
            target.adopt(found.path)
        if target.expected_size not in (None, target.written):
            message = f"{target.name} arrived with {target.written} bytes, not {target.expected_size}"
            raise RetryableFailure(Reason.SOURCE_UNAVAILABLE, message)
        digest = file_digest(target.path, self._check_not_stopped)  # while other files still arrive
        if target.sha256 not in (None, digest):
            raise target.corrupted(f"arrived with the SHA-256 {digest}, where the source states {target.sha256}")
        self._digests[_stat_key(target.path)] = digest

    def _check_not_stopped(self) -> None:
        if self._stopped.is_set():
            raise Failure(Reason.SOURCE_UNAVAILABLE, "another file has failed")


def call_with_retries(what: str, call: Callable[[RateMonitor], _Result]) -> _Result:
    """Runs a request that is not for a file, such as a listing, with the same minimum rate and retries."""

    def attempt() -> _Result:
        rate = RateMonitor(what)
        return run_cancellable(lambda: call(rate), rate.check)

    return _retried(attempt, lambda: 0)


def _retried(attempt: Callable[[], _Result], progress: Callable[[], int]) -> _Result:
    """Retries only briefly, since the kubelet then restarts the container with a longer back-off."""
    retries = RetryCounter(progress)
    return Retrying(
        retry=retry_if_exception_type(RetryableFailure),
        stop=lambda _: retries.fail(),
        wait=lambda _: 0.25 * 2**retries.failures + random.uniform(0, 0.5),
        sleep=sleep,
        reraise=True,
    )(attempt)


def _stat_key(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
