"""Diagnoses a log that is given as lines, as text or as a stream."""

import codecs
import gzip
import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, cast

from enginefleet.diagnosis.analyzer import LogAnalyzer
from enginefleet.diagnosis.failure import Diagnosis
from enginefleet.diagnosis.lines import CHUNK_SIZE, chunks_of, clean_lines

_GZIP_MAGIC = b"\x1f\x8b"


class EmptyLogError(Exception):
    """The log has no text, so it shows neither a failure nor a success."""


def diagnose(lines: Iterable[str], *, failed: bool = False) -> Diagnosis | None:
    """Returns the root cause of the failure in a log, or None if nothing failed.

    Pass `failed=True` when an exit status says that the run failed: the result is then never None, and
    warnings that healthy runs print too may count as the cause.
    """
    return _read(_chunks_of_lines(lines)).conclude(failed=failed)


def diagnose_text(text: str, *, failed: bool = False) -> Diagnosis | None:
    """Does what `diagnose` does, for a whole log in one string."""
    return _read(chunks_of(text)).conclude(failed=failed)


def diagnose_stream(stream: IO[bytes], *, failed: bool = False) -> Diagnosis | None:
    """Does what `diagnose` does, for a binary file of any size, plain or gzipped.

    The file is read to its end and left open. Raises `EmptyLogError` if it is blank and the run is not known to have
    failed.
    """
    buffered = io.BufferedReader(cast(io.RawIOBase, stream))
    try:
        log = gzip.GzipFile(fileobj=buffered) if buffered.peek().startswith(_GZIP_MAGIC) else buffered
        chunks = codecs.iterdecode(iter(partial(log.read, CHUNK_SIZE), b""), "utf-8", errors="ignore")
        analyzer = _read(chunks)
    finally:
        buffered.detach()
    if analyzer.is_empty and not failed:
        raise EmptyLogError
    return analyzer.conclude(failed=failed)


def _chunks_of_lines(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from chunks_of(line + "\n")


def _read(chunks: Iterable[str]) -> LogAnalyzer:
    analyzer = LogAnalyzer()
    for line in clean_lines(chunks):
        analyzer.read(line)
    return analyzer
