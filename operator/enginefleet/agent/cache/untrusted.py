"""Reads a directory that a pod may be changing at the same time, without following links or blocking."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath

_BLOCK_BYTES = 1 << 20
# A lease on the file causes EAGAIN.
_TAMPERING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EAGAIN, errno.ENAMETOOLONG)


class TamperedError(Exception):
    """A file is missing or has the wrong type. Other errors, such as a failing disk's, stay an `OSError`."""


@contextmanager
def open_beneath(root: Path, inner: PurePosixPath | str, kind: int) -> Iterator[Path]:
    """Yields a /proc path that keeps naming the file that is now at `inner`, like openat2 with RESOLVE_BENEATH.

    The file must have the type `kind`, and be reached through no symbolic link. `root` is trusted. Nothing is opened
    for reading here, since opening a device or a FIFO has side effects.
    """
    descriptor = -1
    try:
        descriptor = os.open(root, os.O_PATH)
        for name in PurePosixPath(inner).parts:
            if name in ("..", "/", "//") or "\0" in name:
                raise TamperedError(inner)
            parent, descriptor = descriptor, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(parent)
        if stat.S_IFMT(os.fstat(descriptor).st_mode) != kind:
            raise TamperedError(inner)
        yield Path(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        if error.errno not in _TAMPERING:
            raise
        raise TamperedError(inner) from error
    finally:
        if descriptor >= 0:
            os.close(descriptor)


def names_in(directory: Path, limit: int) -> set[str]:
    with os.scandir(directory) as entries:
        return {entry.name for entry in islice(entries, limit)}


def read_file(root: Path, inner: str, max_bytes: int) -> bytes:
    with open_beneath(root, inner, stat.S_IFREG) as path:
        if (size := path.stat().st_size) > max_bytes:
            raise TamperedError(inner)
        return b"".join(_blocks(path, size))


def digest_of(path: Path, size: int) -> str:
    """Hashes a file from `open_beneath`. It reads no more than `size` bytes, however the file grows."""
    digest = hashlib.sha256()
    for block in _blocks(path, size):
        digest.update(block)
    return digest.hexdigest()


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        while block := file.read(min(size, _BLOCK_BYTES)):
            size -= len(block)
            yield block
