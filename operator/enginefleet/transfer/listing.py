"""Lists a tree of files, and checks that its names are safe to write, whichever source they come from."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from enginefleet.diagnosis import Failure, Reason

MAX_NAMES = 10_000
_LONGEST_NAME_BYTES, _LONGEST_PART_BYTES = 1024, 255

ListingEntry = tuple[str, int]
"""A path from the tree's root, and a size. A directory's path ends in a slash."""


def checked_listing(entries: Iterable[ListingEntry], tree: str) -> dict[str, int]:
    """Checks the names, and returns the files' sizes sorted by name. It stops reading a listing that is too long."""
    sizes = {}
    for count, (name, size) in enumerate(entries, 1):
        if count > MAX_NAMES:
            raise Failure(Reason.MODEL_TOO_LARGE, f"{tree} has more than {MAX_NAMES} files and directories")
        if name and not name.endswith("/"):
            check_name(name, tree)
            sizes[name] = size
    for name in sizes:
        if clash := next((parent for parent in map(str, PurePosixPath(name).parents) if parent in sizes), None):
            raise Failure(Reason.UNSAFE_PATH, f"in {tree}, {clash!r} is both a file and a directory")
    if not sizes:
        raise Failure(Reason.SOURCE_NOT_FOUND, f"{tree} is not a directory, or holds no file")
    return dict(sorted(sizes.items()))


def check_name(name: str, tree: str) -> None:
    parts = name.split("/")
    if not {"", ".", ".."}.isdisjoint(parts):
        fault = "is not a plain path inside the directory"
    elif any(character < " " or "\ud800" <= character <= "\udfff" for character in name):
        fault = "has a control character, or is not UTF-8"
    elif len(name.encode()) > _LONGEST_NAME_BYTES or any(len(part.encode()) > _LONGEST_PART_BYTES for part in parts):
        fault = f"is longer than {_LONGEST_NAME_BYTES} bytes, or {_LONGEST_PART_BYTES} between slashes"
    else:
        return
    raise Failure(Reason.UNSAFE_PATH, f"in {tree}, the name {name[:200]!r} {fault}")


def walk(directory: Path, check_link: Callable[[str], object] = lambda _: None) -> Iterator[ListingEntry]:
    """Yields a local directory's entries, without pipes and devices. It follows a link if `check_link` accepts it."""
    pending = [("", [real_path(directory)])] if directory.is_dir() else []
    while pending:
        prefix, above = pending.pop()
        for path in above[-1].iterdir():
            name = prefix + path.name
            if path.is_symlink():
                check_link(name)
                if not path.exists() or real_path(path) in above:
                    raise Failure(Reason.UNSAFE_PATH, f"the link {name!r} leads nowhere, or in a circle")
            if path.is_dir():
                yield f"{name}/", 0
                pending.append((f"{name}/", [*above, real_path(path)]))
            elif path.is_file():
                yield name, path.stat().st_size


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links.
