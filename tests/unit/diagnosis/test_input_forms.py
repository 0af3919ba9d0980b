"""The way a log was captured changes nothing, and its size costs no memory."""

import gzip
import io
import tracemalloc
from pathlib import Path

import pytest

from enginefleet.diagnosis import Diagnosis, Reason, diagnose_stream, diagnose_text
from enginefleet.diagnosis.evidence import MAX_LINE_LENGTH, MAX_LINES
from enginefleet.diagnosis.lines import CHUNK_SIZE

LINES = (b"[I] building", b"Killed")
FAULT = "an illegal memory access was encountered"


@pytest.mark.parametrize(
    "template",
    [
        b"%b\n",
        b"%b\r\n",
        b"%b\r",
        b"\x1b[1;31m%b\x1b[0m\n",
        b"\xef\xbb\xbf%b\n",
        b"\xff%b\xc3\x00\n",
        b"2026-01-02T03:04:05.123456789Z %b\n",
        b"2026-01-02T03:04:05.123456789+01:00 stderr F %b\n",
        b"[pod/oomkilled/errimagepull] 2026-01-02T03:04:05Z %b\n",
        b"[01/02/2026-03:04:05] %b\n",
        b"triton-1  | %b\n",
    ],
)
def test_capture_changes_nothing(template: bytes) -> None:
    log = io.BytesIO(b"".join(template % line for line in LINES))
    assert diagnose_stream(log) == Diagnosis(Reason.HOST_OUT_OF_MEMORY, ("Killed",))
    assert diagnose_stream(io.BytesIO(template % LINES[0])) is None


def test_a_gzipped_log_reads_like_a_plain_one_and_stays_open() -> None:
    log = io.BytesIO(b"".join(gzip.compress(line + b"\n") for line in LINES))
    assert diagnose_stream(log) == Diagnosis(Reason.HOST_OUT_OF_MEMORY, ("Killed",))
    assert not log.closed


@pytest.mark.parametrize("offset", [CHUNK_SIZE - 20, 2 * CHUNK_SIZE - 20, 5 * CHUNK_SIZE + 300])
def test_a_message_is_found_anywhere_in_a_giant_line(offset: int) -> None:
    diagnosis = diagnose_text(f"{'x' * offset} {FAULT} {'y' * 3 * CHUNK_SIZE}")
    assert diagnosis is not None
    assert FAULT in diagnosis.evidence[0]
    assert max(map(len, diagnosis.evidence)) <= MAX_LINE_LENGTH


def test_evidence_is_distinct_and_bounded() -> None:
    repeats = [f"[E] tactic {number:#x}: {FAULT}" for number in range(100)]
    others = [f"[E] {'z' * number}: {FAULT}" for number in range(1, 100)]
    diagnosis = diagnose_text("\n".join(repeats + others))
    assert diagnosis is not None
    assert diagnosis.evidence[:2] == (repeats[0], others[0])
    assert len(diagnosis.evidence) <= MAX_LINES


@pytest.mark.parametrize("separator", ["\n", " "])
def test_memory_does_not_grow_with_the_log(tmp_path: Path, separator: str) -> None:
    path = tmp_path / "build.log"
    path.write_text(separator.join(f"[E] {number} {FAULT} {'z' * 500}" for number in range(15_000)))
    tracemalloc.start()
    try:
        with path.open("rb") as log:
            diagnosis = diagnose_stream(log)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert diagnosis is not None
    assert peak < path.stat().st_size / 4


@pytest.mark.parametrize("width", range(24, 60, 3))
def test_a_message_that_tritons_table_wraps_is_read_whole(width: int) -> None:
    status = "UNAVAILABLE: Invalid argument: unable to find backend library for backend 'warp'"
    cells = [status[start : start + width] for start in range(0, len(status), width)]
    rows = [f"| {'' if n else 'net':5} | {'' if n else 1:<7} | {cell:{width}} |" for n, cell in enumerate(cells)]
    diagnosis = diagnose_text("\n".join([*rows, f"| other | 1       | {'READY':{width}} |"]))
    assert diagnosis.reason == Reason.BACKEND_MISSING
    assert len(diagnosis.evidence) == 1
    assert status in diagnosis.evidence[0]
