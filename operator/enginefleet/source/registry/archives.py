"""Reads a layer's tar archive, plain or compressed."""

import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from gzip import BadGzipFile
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_FRAME, _ZSTD_SKIPPABLE_FRAMES = 0xFD2FB528, range(0x184D2A50, 0x184D2A60)
_LONG_HEADERS = (
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
)
_LARGEST_HEADER_BYTES = 1 << 20  # as Go's reader has it, and so every container runtime


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile would read a long header into memory, whatever size it claims."""
        if self.type in _LONG_HEADERS and self.size > _LARGEST_HEADER_BYTES:
            raise Failure(Reason.MODEL_TOO_LARGE, f"a layer has a tar header of {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


@contextmanager
def open_layer(layer: Path, what: str) -> Iterator[tarfile.TarFile]:
    """The first bytes tell the compression, since media types often do not. Nothing is unpacked before it is read."""
    with layer.open("rb") as file:
        magic = int.from_bytes(file.read(4), "little")
    try:
        with ExitStack() as stack:
            if magic == _ZSTD_FRAME or magic in _ZSTD_SKIPPABLE_FRAMES:
                content = stack.enter_context(zstd.ZstdFile(layer))
                yield stack.enter_context(tarfile.open(fileobj=content, mode="r:", tarinfo=_Member))
            else:
                yield stack.enter_context(tarfile.open(layer, "r:*", tarinfo=_Member))
    except zstd.ZstdError as error:
        raise Failure(Reason.UNUSABLE_IMAGE, f"{what} cannot be unpacked: {error}") from error
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile, RecursionError) as error:
        raise Failure(Reason.UNUSABLE_IMAGE, f"{what} is no tar archive, or a damaged one") from error
