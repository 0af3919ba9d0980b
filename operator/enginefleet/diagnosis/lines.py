"""Splits a log into clean lines of bounded length, however it was captured."""

import re
from collections.abc import Iterable, Iterator

CHUNK_SIZE = 1 << 16
# A line that outgrows a chunk is cut into pieces, which overlap so that no message is lost at a cut.
_OVERLAP = 1024

_INVISIBLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufeff\ufffd\ud800-\udfff]"
    r"(?:(?<=\x1b)(?:\[[0-9;:?]{0,40}[@-~]|\(B))?"  # the rest of a colour or cursor code
)
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d| UTC)?"
_DATE = r"(?:\d{4}[-/]?\d\d[-/]?\d\d|\d\d/\d\d/\d{4})"
_PREFIX = re.compile(
    rf"""\s*+(?:(?:
        \[pod/[^\]\s]{{1,400}}\]                                    # kubectl logs --prefix
      | (?:{_DATE}[T ])?{_TIME}(?:\ std(?:out|err)\ [FP](?!\S))?    # --timestamps, CRI
      | \[(?:{_DATE}[-T ])?{_TIME}\]                                # TensorRT
      | \[\ {{0,8}}\d{{1,9}}\.\d{{6}}\]                             # dmesg
      | \[\w{{3}}\ \w{{3}}\ [\ \d]\d\ {_TIME}\ \d{{4}}\]            # dmesg -T
      | [A-Z][a-z]{{2}}\ [\ \d]\d\ {_TIME}(?:\ \S{{1,255}}\ \S{{1,80}}:(?!\S))?  # syslog, journalctl
      | [a-z][\w.-]{{0,80}}[-_]\d{{1,3}}\ {{1,40}}\|                # docker compose
      | \[rank\d{{1,4}}\]:                                          # torchrun
    )\s*+){{0,6}}""",
    re.VERBOSE,
)
_REST_OF_CELL = re.compile(r"\| +\| +\| (.* \|)")


def chunks_of(text: str) -> Iterator[str]:
    for start in range(0, len(text), CHUNK_SIZE):
        yield text[start : start + CHUNK_SIZE]


def clean_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yields each line that is not blank, without colour codes, timestamps and the transport's prefixes."""
    return _unwrapped(_stripped_lines(chunks))


def _unwrapped(lines: Iterable[str]) -> Iterator[str]:
    """Rejoins the rows of Triton's table of models, which wraps a status at the column's edge, even within a word."""
    row = ""
    for line in lines:
        if row and len(row) < CHUNK_SIZE and (rest := _REST_OF_CELL.fullmatch(line)):
            line = row.removesuffix(" |") + rest[1]
        elif row:
            yield row
        row = line if line[0] == "|" and "UNAVAILABLE: " in line and not line.endswith("   |") else ""
        if not row:
            yield line
    if row:
        yield row


def _stripped_lines(chunks: Iterable[str]) -> Iterator[str]:
    for block in _whole_lines(chunks):
        for line in filter(None, _INVISIBLE.sub("", block).split("\n")):
            if line := _PREFIX.sub("", line, 1).rstrip():
                yield line


def _whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    pending = ""
    for chunk in chunks:
        block, _, pending = (pending + chunk.replace("\r", "\n")).rpartition("\n")
        yield block
        if len(pending) > CHUNK_SIZE:
            yield pending
            pending = pending[-_OVERLAP:]
    yield pending
