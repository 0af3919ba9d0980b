"""Atomic file and directory operations: a crash at any point leaves each either done or not done."""

import errno
import fcntl
import os
import secrets
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
"""The errors that show a file to be absent. Any other error says nothing about whether it exists."""

FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

SEARCH_ONLY = 0o711  # a build can enter a directory whose name it is given, but list none
_FICLONE = 0x40049409
_COPY_BYTES = 64 << 20


def list_directory(directory: Path) -> list[Path]:
    """Lists a directory, or nothing if it is absent. Unlike `Path.glob`, it raises if it cannot read it."""
    with suppress(*NOT_FOUND_ERRORS):
        return sorted(directory.iterdir())
    return []


class Scratch:
    """A staging directory, for files before they are moved into place or deleted. It is emptied at each start."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def clear(self) -> None:
        _delete(self._directory)

    @contextmanager
    def directory(self) -> Iterator[Path]:
        self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        path = self._directory / secrets.token_hex(16)
        path.mkdir()
        try:
            yield path
        finally:
            _delete(path)

    def remove(self, path: Path) -> None:
        if os.path.lexists(path):
            # A rename needs no new block, so this works on a full disk too.
            self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
            _delete(path.rename(self._directory / secrets.token_hex(16)))

    def install(self, staged: Path, target: Path) -> None:
        """Moves a finished directory to `target`. After `flush_tree`, it is complete even after a power cut."""
        self.remove(target)
        staged.rename(target)
        _flush(target.parent)

    def write(self, target: Path, content: bytes) -> None:
        """Replaces a file atomically. A symbolic link at `target` is replaced, not followed."""
        with self.directory() as staged:
            (draft := staged / "draft").write_bytes(content)
            _flush(draft)
            draft.replace(target)
        _flush(target.parent)


def copy_file(origin: Path, target: Path, before_writing: Callable[[int], None] = lambda _: None) -> None:
    """Copies a file, as a reflink on XFS and Btrfs.

    Elsewhere, it copies in pieces, and calls `before_writing` before each with the number of bytes that are left.
    """
    with origin.open("rb") as reading, target.open("xb") as writing:
        with suppress(OSError):
            fcntl.ioctl(writing, _FICLONE, reading.fileno())
            return
        size = os.fstat(reading.fileno()).st_size
        for offset in range(0, size, _COPY_BYTES):
            before_writing(size - offset)
            end = min(offset + _COPY_BYTES, size)
            while offset < end and (sent := os.sendfile(writing.fileno(), reading.fileno(), offset, end - offset)):
                offset += sent


def _delete(path: Path) -> None:
    """Deletes a tree. It falls back to `rm`, since a pod or a build may nest directories too deeply for Python."""
    with suppress(OSError, RecursionError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            shutil.rmtree(path)
    if os.path.lexists(path):
        with suppress(OSError):
            subprocess.run(["rm", "-rf", "--", path], stderr=subprocess.DEVNULL)


def flush_tree(directory: Path) -> None:
    for path in [*directory.rglob("*"), directory]:
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
