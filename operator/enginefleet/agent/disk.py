"""Directory operations that a crash at any point leaves either done or undone."""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
"""Any other error says nothing about the file, so nothing may be concluded from it."""

SEARCH_ONLY = 0o711  # a build child can enter what it is told the name of, and list nothing


def listing(directory: Path) -> list[Path]:
    """Unlike `Path.glob`, which takes a directory that it cannot read for an empty one."""
    with suppress(*ABSENT):
        return sorted(directory.iterdir())
    return []


class Scratch:
    """Where things are made before they appear, and put before they are removed. Emptied at each start."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def clear(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    @contextmanager
    def directory(self) -> Iterator[Path]:
        self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
        path = self._directory / secrets.token_hex(16)
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def remove(self, path: Path) -> None:
        if path.exists():
            # A rename needs no new block, so this works on a full disk too.
            self._directory.mkdir(SEARCH_ONLY, parents=True, exist_ok=True)
            shutil.rmtree(path.rename(self._directory / secrets.token_hex(16)), ignore_errors=True)

    def install(self, staged: Path, target: Path) -> None:
        """Make a finished directory appear at `target`, whole even after a power cut."""
        _flush_tree(staged)
        self.remove(target)
        staged.rename(target)
        _flush(target.parent)


def start_flushing(directory: Path) -> None:
    """So that `install` has little to wait for when these files are linked into what it installs."""

    def flush() -> None:
        with suppress(OSError):
            _flush_tree(directory)

    threading.Thread(target=flush, daemon=True).start()


def _flush_tree(directory: Path) -> None:
    for path in [*directory.rglob("*"), directory]:
        _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
