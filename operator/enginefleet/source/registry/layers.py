"""Applies an image's layers in order, as a container runtime does, to find the files that they add up to.

No name from a layer reaches the file system: contents are stored under numbers, and paths and links exist only in a
table.
"""

import itertools
import posixpath
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Generic, TypeVar

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.files.partial_file import SizeLimit
from enginefleet.source.registry.archives import open_layer
from enginefleet.transfer.listing import MAX_NAMES

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_MAX_LINKS, _MAX_MEMBERS = 40, 1_000_000
_BLOCK_BYTES = 1 << 20

_Remote = TypeVar("_Remote")


@dataclass(frozen=True)
class _Link:
    target: str


class LayeredFiles(Generic[_Remote]):
    """The merged files of an image. Each is on disk, or is a `_Remote` that the caller downloads when needed."""

    def __init__(self, root: str, directory: Path, size_limit: SizeLimit) -> None:
        """Keeps only the files below `root`, such as "/models/". The others still count towards `size_limit`."""
        self._root, self._directory, self._size_limit = root, directory, size_limit
        self._entries: dict[str, Path | _Link | _Remote] = {}
        self._numbers = itertools.count()

    def add(self, name: str, file: _Remote) -> None:
        self._put(_absolute(name), file)

    def unpack(self, layer: Path, what: str) -> None:
        lower = set(self._entries)
        with open_layer(layer, what) as archive:
            for count, member in enumerate(iter(archive.next, None)):
                if count >= _MAX_MEMBERS:
                    raise Failure(Reason.MODEL_TOO_LARGE, f"{what} has more than {_MAX_MEMBERS} files")
                self._size_limit.take(max(member.size, 0), member.size)
                self._apply(member, archive, lower)

    def find(self, name: str) -> Path | _Remote | None:
        found = self._entries.get(self._resolve(self._root + name))
        return None if isinstance(found, _Link) else found

    def names(self, directory: str) -> Iterator[str]:
        """Yields the relative names of everything below a directory, following links."""
        pending = [("", [self._resolve(self._root + directory).rstrip("/") + "/"])]
        while pending:
            prefix, above = pending.pop()
            for path in [path for path in self._entries if path.startswith(above[-1])]:
                name, target = prefix + path.removeprefix(above[-1]), self._resolve(path)
                if target in self._entries:
                    yield name
                    continue
                below = target.rstrip("/") + "/"
                if path.startswith(below) or below in above or not any(o.startswith(below) for o in self._entries):
                    message = f"the link {path!r} leads to no file in {self._root}, or in a circle"
                    raise Failure(Reason.UNSAFE_PATH, message)
                yield f"{name}/"
                pending.append((f"{name}/", [*above, below]))

    def _apply(self, member: tarfile.TarInfo, archive: tarfile.TarFile, lower: set[str]) -> None:
        path = _absolute(member.name)
        parent, name = posixpath.split(path)
        if name.startswith(_WHITEOUT):
            self._hide(parent if name == _OPAQUE else posixpath.join(parent, name.removeprefix(_WHITEOUT)), lower)
        elif not path.startswith(self._root):
            return
        elif member.isdir():
            self._entries.pop(path, None)
        else:
            self._hide(path, lower)
            if member.issym():
                self._put(path, _Link(posixpath.join(parent, member.linkname)))
            elif member.islnk():
                target = _absolute(member.linkname)
                self._put(path, self._entries.get(target) or _Link(target))
            elif member.isreg() and (content := archive.extractfile(member)):
                self._put(path, self._store(content))

    def _hide(self, path: str, lower: set[str]) -> None:
        """Removes a path and all below it, but only what came from lower layers."""
        below = path.rstrip("/") + "/"
        for hidden in [other for other in lower if other == path or other.startswith(below)]:
            lower.remove(hidden)
            self._entries.pop(hidden, None)

    def _put(self, path: str, entry: Path | _Link | _Remote) -> None:
        self._entries[path] = entry
        if len(self._entries) > MAX_NAMES:
            raise Failure(Reason.MODEL_TOO_LARGE, f"the image has more than {MAX_NAMES} files in {self._root}")

    def _store(self, content: IO[bytes]) -> Path:
        path = self._directory / str(next(self._numbers))
        with path.open("xb") as file:
            shutil.copyfileobj(content, file, _BLOCK_BYTES)
        return path

    def _resolve(self, path: str) -> str:
        resolved, rest, links = "/", path.split("/"), 0
        while rest:
            resolved = posixpath.normpath(posixpath.join(resolved, rest.pop(0)))
            if isinstance(link := self._entries.get(resolved), _Link):
                if (links := links + 1) > _MAX_LINKS:
                    raise Failure(Reason.UNSAFE_PATH, f"the link {path!r} leads in a circle")
                resolved, rest = "/", link.target.split("/") + rest
        return resolved


def _absolute(name: str) -> str:
    if ".." in name.split("/"):
        raise Failure(Reason.UNSAFE_PATH, f"a layer has the name {name[:200]!r}, which leads out of its directory")
    return posixpath.normpath("/" + name.lstrip("/"))
