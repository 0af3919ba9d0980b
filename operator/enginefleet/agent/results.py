"""Take what a child wrote. The agent is root, so it follows no link that the child left in place of a result."""

import os
import shutil
from pathlib import Path
from typing import IO


def open_result(path: Path | str, directory: int | None = None) -> IO[bytes]:
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory), "rb")


def copy_result(path: Path | str, target: Path, directory: int | None = None) -> None:
    """Copied, not moved: the child may have kept a way to write to its own files."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open_result(path, directory) as result, target.open("wb") as copy:
        shutil.copyfileobj(result, copy, 1 << 20)


def copy_results(top: Path, target: Path) -> None:
    for parent, _, names, descriptor in os.fwalk(top):
        for name in names:
            copy_result(name, target / Path(parent, name).relative_to(top), descriptor)
