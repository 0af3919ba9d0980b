"""Directory operations that a crash at any point leaves either done or undone."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SEARCH_ONLY = 0o711  # a build child can enter what it is told the name of, and list nothing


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
        for path in [*staged.rglob("*"), staged]:
            _flush(path)
        self.remove(target)
        staged.rename(target)
        _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
