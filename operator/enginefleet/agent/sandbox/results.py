"""Reads the files that a subprocess wrote. The agent is root, so it follows no symbolic link among them."""

import os
from pathlib import Path
from typing import IO

from enginefleet.transfer.cancellation import CancelCheck, never_cancel
from enginefleet.transfer.tree import write_file

_LARGEST_JSON_BYTES = 16 << 20


def read_result(path: Path) -> bytes:
    with _open(path) as result:
        return result.read(_LARGEST_JSON_BYTES) or b""  # an empty FIFO gives None


def copy_result(path: Path | str, target: Path, check: CancelCheck, directory: int | None = None) -> str:
    """Copies a file and returns its digest. It is not moved, since the subprocess may still be able to write to it."""
    with _open(path, directory) as result:
        return write_file(result, target, check)


def copy_results(top: Path, target: Path, check: CancelCheck = never_cancel) -> dict[str, str]:
    """Copies a tree of files, and returns their digests by relative path."""
    digests = {}
    for parent, _, names, descriptor in os.fwalk(top):
        for name in names:
            inner = Path(parent, name).relative_to(top)
            digests[inner.as_posix()] = copy_result(name, target / inner, check, descriptor)
    return digests


def _open(path: Path | str, directory: int | None = None) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory), "rb")
