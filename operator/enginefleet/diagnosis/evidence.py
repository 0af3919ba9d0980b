"""Collects the log lines that prove a failure: a few distinct ones, each of readable length."""

from collections.abc import Iterable

MAX_LINES = 5
MAX_LINE_LENGTH = 600
_MAX_LINES_OF_A_KIND = 3
_HEX_DIGITS = b"0123456789abcdef"


class Evidence:
    """The first few distinct lines that matched one pattern."""

    def __init__(self) -> None:
        self.lines: dict[int, str] = {}
        self.is_full = False
        self._shapes: set[bytes] = set()

    def add(self, number: int, line: str, keyword: str = "") -> None:
        if self.is_full:
            return
        line = excerpt(line, keyword)
        # A repeat differs only in its time, thread, size or tactic, which may be hexadecimal.
        shape = line.encode().translate(None, _HEX_DIGITS)
        if shape not in self._shapes:
            self._shapes.add(shape)
            self.lines[number] = line
            self.is_full = len(self.lines) == _MAX_LINES_OF_A_KIND


def merged(parts: Iterable[Evidence]) -> tuple[str, ...]:
    """Returns the lines of all parts in the log's order. If there are too many, those of the earlier parts stay."""
    lines: dict[int, str] = {}
    for part in parts:
        for number, line in part.lines.items():
            if len(lines) < MAX_LINES and line not in lines.values():
                lines.setdefault(number, line)
    return tuple(lines[number] for number in sorted(lines))


def excerpt(line: str, keyword: str = "") -> str:
    """Cuts a long line down to the part around the keyword."""
    if len(line) <= MAX_LINE_LENGTH:
        return line
    centre = line.lower().find(keyword)
    start = max(0, min(centre - MAX_LINE_LENGTH // 2, len(line) - MAX_LINE_LENGTH))
    return line[start : start + MAX_LINE_LENGTH].strip()
