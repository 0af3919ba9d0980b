"""A directory as one digest, and as one tar stream."""

import hashlib
import shutil
import tarfile
from pathlib import Path
from typing import IO

from enginefleet.api.names import fingerprint


class DamagedTreeError(Exception):
    pass


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_digest(directory: Path) -> str:
    """A lone file's own SHA-256, which its owner will recognise; else a hash of names and checksums."""
    digests = {path.relative_to(directory).as_posix(): file_digest(path) for path in _files(directory)}
    return next(iter(digests.values())) if len(digests) == 1 else fingerprint(digests, 64)


def tree_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in _files(directory))


def pack(directory: Path, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 20) as archive:
        for path in _files(directory):
            member = tarfile.TarInfo(path.relative_to(directory).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def unpack(stream: IO[bytes], directory: Path, digest: str, limit_bytes: int) -> None:
    """Write plain files inside `directory`, and nothing else, whoever sent the stream."""
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 20) as archive:
            for member in archive:
                target = (directory / member.name).resolve()
                if not member.isreg() or not target.is_relative_to(directory.resolve()):
                    raise DamagedTreeError(f"{member.name!r} is not a plain file inside the directory")
                if (limit_bytes := limit_bytes - member.size) < 0:
                    raise DamagedTreeError("the files are larger than announced")
                target.parent.mkdir(parents=True, exist_ok=True)
                content = archive.extractfile(member)
                assert content is not None
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file, 1 << 20)
    except tarfile.TarError as error:
        raise DamagedTreeError(f"the stream broke off: {error}") from error
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise DamagedTreeError(f"one name is both a file and a directory: {error}") from error
    if (found := tree_digest(directory)) != digest:
        raise DamagedTreeError(f"the files have the digest {found}, not {digest}")


def _files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.is_file())
