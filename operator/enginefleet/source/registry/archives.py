"""Reads a layer's tar archive, plain or compressed."""

import sys
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import IO, Any, Literal, cast

from enginefleet.diagnosis import Failure, Reason

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_FRAME, _ZSTD_SKIPPABLE_FRAMES = 0xFD2FB528, range(0x184D2A50, 0x184D2A60)
_MAX_HEADER_BYTES = 1 << 20  # the limit of Go's tar reader, and so of every container runtime
_FRAMING_BYTES = 4 * tarfile.BLOCKSIZE  # the fixed-size headers around an extended one


class _HeaderLimitedStream:
    """A decompressed layer, whose reads are counted while tarfile parses a member's headers."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.header_bytes_left: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def read(self, size: int) -> bytes:
        if self.header_bytes_left is not None:
            if not 0 <= size <= self.header_bytes_left:
                message = f"a layer has a tar header of more than {_MAX_HEADER_BYTES >> 20} MiB"
                raise Failure(Reason.MODEL_TOO_LARGE, message)
            self.header_bytes_left -= size
        return self._stream.read(size)


class _BoundedTarFile(tarfile.TarFile):
    """A tar reader with bounded memory. tarfile alone reads a header of any size, and remembers every member."""

    def __init__(self, name: str | None, mode: Literal["r"], fileobj: IO[bytes], **options: Any) -> None:
        self._stream = _HeaderLimitedStream(fileobj)
        super().__init__(name, mode, cast(IO[bytes], self._stream), **options)

    def next(self) -> tarfile.TarInfo | None:
        self.members.clear()  # type: ignore[attr-defined]  # Python 3.13 has `stream=True` for this
        self._stream.header_bytes_left = _MAX_HEADER_BYTES + _FRAMING_BYTES
        try:
            return super().next()
        finally:
            self._stream.header_bytes_left = None


@contextmanager
def open_layer(layer: Path, what: str) -> Iterator[tarfile.TarFile]:
    """Opens a layer as a stream. Its first bytes tell the compression, since media types often do not."""
    try:
        with ExitStack() as stack:
            file = stack.enter_context(layer.open("rb"))
            magic = int.from_bytes(file.read(4), "little")
            file.seek(0)
            if magic == _ZSTD_FRAME or magic in _ZSTD_SKIPPABLE_FRAMES:
                content = stack.enter_context(zstd.ZstdFile(file))
                yield stack.enter_context(_BoundedTarFile.open(fileobj=content, mode="r:"))
            else:
                yield stack.enter_context(_BoundedTarFile.open(fileobj=file, mode="r:*"))
    except zstd.ZstdError as error:
        raise Failure(Reason.UNUSABLE_IMAGE, f"{what} cannot be unpacked: {error}") from error
    except (tarfile.TarError, EOFError, zlib.error, BadGzipFile, RecursionError) as error:
        raise Failure(Reason.UNUSABLE_IMAGE, f"{what} is not a tar archive, or is damaged") from error
