"""Reads or makes a trace, and turns it into the arrivals of a run in which time is shrunk."""

import csv
import math
import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean

SHRINK = 15
MINUTE = 60 // SHRINK
"""The seconds of a run that stand for one minute of a trace."""
_HOUR, _SWING = 3600, 5


class TraceError(Exception):
    """The trace cannot be used. The text says why."""


def smooth_hour() -> list[float]:
    """Returns the requests in each second of one cycle from trough to peak to trough."""
    return [1 + (_SWING - 1) * (1 - math.cos(2 * math.pi * second / _HOUR)) / 2 for second in range(_HOUR)]


def read(where: str) -> list[float]:
    """Returns the requests in each second from `FILE:COLUMN`, a CSV file with a header and a row for each second."""
    path, _, column = where.rpartition(":")
    if not (path and column):
        raise TraceError(f"a trace is named as FILE:COLUMN, not as {where!r}")
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig", errors="replace", newline="") as file:
            reader = csv.reader(file)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (OSError, csv.Error) as error:
        raise TraceError(f"{path} cannot be read: {error}") from error
    header = rows[0][1] if rows else []
    if header.count(column) != 1:
        raise TraceError(f"{path} needs one column {column!r}, and its comma-separated header has {header}")
    counts = []
    for line, row in rows[1:]:
        if len(row) != len(header):
            raise TraceError(f"{path}, line {line}: the header has {len(header)} cells, and this row has {len(row)}")
        counts.append(_count(row[header.index(column)], f"{path}, line {line}"))
    if not any(counts):
        raise TraceError(f"{path} has no requests in column {column!r}")
    return counts


def _count(cell: str, place: str) -> float:
    try:
        count = float(cell)
    except ValueError:
        count = math.nan
    if not 0 <= count < math.inf:
        raise TraceError(f"{place}: {cell!r} is not a number of requests")
    return count


def shrunk(counts: Sequence[float], peak: float) -> list[float]:
    """Returns a rate for each second of the run, scaled so that the trace's busiest minute has the peak's rate."""
    rates = _means(counts, SHRINK)
    # A last minute that is cut short must not set the peak by a burst of a few seconds.
    whole_minutes = by_minute(rates)[: len(counts) // 60]
    busiest = max(whole_minutes, default=0) or max(by_minute(rates))
    return [rate * peak / busiest for rate in rates]


def by_minute(rates: Sequence[float]) -> list[float]:
    return _means(rates, MINUTE)


def largest_rise(rates: Sequence[float]) -> float:
    """Returns the most by which a minute's rate exceeds that of the minute before."""
    return max([0, *(after - before for before, after in pairwise(by_minute(rates)))])


def arrivals(rates: Sequence[float], first_second: int, seed: int) -> Iterator[float]:
    """Yields the moments of a Poisson process that has each rate for one second."""
    chance = random.Random(seed)
    for second, rate in enumerate(rates, first_second):
        moment = float(second)
        while rate and (moment := moment + chance.expovariate(rate)) < second + 1:
            yield moment


def _means(values: Sequence[float], size: int) -> list[float]:
    return [fmean(values[start : start + size]) for start in range(0, len(values), size)]
