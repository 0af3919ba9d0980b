"""Hashes a directory of files, and packs and unpacks it as a tar stream."""

import hashlib
import os
import tarfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from enginefleet.api.names import fingerprint
from enginefleet.transfer.cancellation import CancelCheck, never_cancel

_BLOCK_BYTES = 1 << 20


class DamagedTreeError(Exception):
    """A tar stream is truncated, unsafe, too large, or has the wrong digest."""


def blocks(file: IO[bytes], check: CancelCheck) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        check()
        yield block


def file_digest(path: Path, check: CancelCheck = never_cancel) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in blocks(file, check):
            digest.update(block)
    return digest.hexdigest()


def file_digests(directory: Path, check: CancelCheck = never_cancel) -> dict[str, str]:
    return {path.relative_to(directory).as_posix(): file_digest(path, check) for path in tree_files(directory)}


def joint_digest(digests: Mapping[str, str]) -> str:
    """Returns a hash of all names and checksums, or for a single file its own SHA-256, which its owner will know."""
    return next(iter(digests.values())) if len(digests) == 1 else fingerprint(digests, 64)


def tree_digest(directory: Path, check: CancelCheck = never_cancel) -> str:
    return joint_digest(file_digests(directory, check))


def tree_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in tree_files(directory))


def pack(directory: Path, stream: IO[bytes]) -> None:
    # tarfile would add 16 KiB at a time to its buffer, and copy the buffer each time.
    sizes: dict[str, Any] = {"bufsize": _BLOCK_BYTES, "copybufsize": _BLOCK_BYTES}
    with tarfile.open(fileobj=stream, mode="w|", **sizes) as archive:
        for path in tree_files(directory):
            member = tarfile.TarInfo(path.relative_to(directory).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def write_file(content: IO[bytes], target: Path, check: CancelCheck) -> str:
    """Copies a stream into a file, and returns its SHA-256."""
    check()
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with target.open("wb") as file:
        for block in blocks(content, check):
            digest.update(block)
            file.write(block)
    return digest.hexdigest()


def unpack(
    stream: IO[bytes],
    directory: Path,
    digest: str,
    limit_bytes: int,
    check: CancelCheck = never_cancel,
    before_file: Callable[[int], None] | None = None,
) -> dict[str, str]:
    """Unpacks an untrusted tar stream, and returns the digests. It writes only plain files inside `directory`."""
    digests, root = {}, directory.resolve()
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_BLOCK_BYTES) as archive:
            for member in archive:
                target = (directory / member.name).resolve()
                if not member.isreg() or not target.is_relative_to(root):
                    raise DamagedTreeError(f"{member.name!r} is not a plain file inside the directory")
                if before_file:
                    before_file(member.size)
                if (limit_bytes := limit_bytes - member.size) < 0:
                    raise DamagedTreeError("the files are larger than announced")
                content = archive.extractfile(member)
                assert content is not None
                digests[target.relative_to(root).as_posix()] = write_file(content, target, check)
    except tarfile.TarError as error:
        raise DamagedTreeError(f"the stream broke off: {error}") from error
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedTreeError(f"one name is both a file and a directory: {error}") from error
    if (found := joint_digest(digests)) != digest:
        raise DamagedTreeError(f"the files have the digest {found}, not {digest}")
    return digests


def tree_files(directory: Path) -> list[Path]:
    """Lists the files below a directory. Unlike `rglob`, it raises if it cannot read a directory."""

    def unless_absent(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    paths = (Path(parent, name) for parent, _, names in os.walk(directory, onerror=unless_absent) for name in names)
    return sorted(filter(Path.is_file, paths))
