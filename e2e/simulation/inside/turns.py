"""Processes on one GPU take turns, a pass at a time, in the order in which they ask.

A pass books the GPU with a read lock on the fixture's directory, for the reasons in driver/ledger.h. The lock's offset
says which device, which process and until when. Nobody has to wake the next in line, so a busy machine leaves no gaps.
"""

import fcntl
import os
import secrets
import struct
import time
import zlib
from collections.abc import Iterable, Iterator

from ..gpus import fixture_path

_ABOVE_THE_LEDGER = 1 << 62
_DEVICES, _PROCESSES, _TICKS = 1 << 16, 1 << 18, 1 << 28
_TICK_SECONDS = 1e-5  # the clock then wraps every 45 minutes
_FLOCK = struct.Struct("hhqqi4x")
# The instances of one Triton are one real process, whose streams overlap in part.
_PROCESS = zlib.crc32((os.environ.get("NVIDIA_SIMULATION_PROCESS") or secrets.token_hex()).encode()) % _PROCESSES


def take(device_uuid: str, seconds: float, overlap: float = 0) -> None:
    """Waits for the passes that are booked on the card or MIG instance, and then for this one.

    Its first `overlap` seconds may run beside a pass of the same process.
    """
    region = _ABOVE_THE_LEDGER + zlib.crc32(device_uuid.encode()) % _DEVICES * _PROCESSES * _TICKS
    own = region + _PROCESS * _TICKS
    book = os.open(fixture_path().parent, os.O_RDONLY)
    try:
        fcntl.flock(book, fcntl.LOCK_EX)
        now = int(time.monotonic() / _TICK_SECONDS)
        others = [*_bookings(book, region, own), *_bookings(book, own + _TICKS, region + _PROCESSES * _TICKS)]
        siblings = _left(_bookings(book, own, own + _TICKS), now) - round(overlap / _TICK_SECONDS)
        end = now + max(_left(others, now), siblings) + round(seconds / _TICK_SECONDS)
        fcntl.fcntl(book, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, own + end % _TICKS, 1, 0))
        fcntl.flock(book, fcntl.LOCK_UN)
        time.sleep(max(0, end * _TICK_SECONDS - time.monotonic()))
    finally:
        os.close(book)


def _left(bookings: Iterable[int], now: int) -> int:
    """The ticks until the last of them ends."""
    return max([0, *((booking - now + _TICKS // 2) % _TICKS - _TICKS // 2 for booking in bookings)])


def _bookings(book: int, start: int, end: int) -> Iterator[int]:
    if start < end:
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, found, _, _ = _FLOCK.unpack(fcntl.fcntl(book, fcntl.F_OFD_GETLK, query))
        if kind != fcntl.F_UNLCK:
            yield from (found, *_bookings(book, start, found), *_bookings(book, found + 1, end))
