"""Reads a line's log level, in the formats of many loggers."""

import re
from enum import Enum, auto


class Severity(Enum):
    ERROR = auto()
    WARNING = auto()
    INFO_WITH_ERROR = auto()  # the device plugin and Triton's Python stub log real faults as info
    ROUTINE = auto()
    UNTAGGED = auto()


_TAG_REACH = 120
# The first tag counts: a message may quote another logger's line.
_TAG = re.compile(
    r"\[([EFWIVD!])(?:\]|:onnxruntime)"
    r"|^([EFWI])\d{4} "
    r"|^(?:: )?([EFWI]) [\w/.-]{1,200}:\d+\]"
    r"|(?<![\w/=-])(ERROR|FATAL|CRITICAL|WARN|WARNING|INFO|DEBUG|VERBOSE|TRACE)[^\w/=.,-]"
    r"|\[(error|fatal|critical|warn|warning|info|debug)\]"
    r"|level\"?[=:] ?\"?(error|fatal|warn|info|debug)"
    r"|(W)arning[: ]|\b(w)arning:"
)
_UNTAGGED_ERROR = re.compile(
    r"(?:[\w.]{0,120}(?:Error|Exception)(?::|$)|(?i:error|fatal|panic)(?::| (?:in|from|while) |\[\d)"
    r"|Failed to |Unable to |Cuda failure|what\(\):"
    r"|段错误|已放弃|已杀死)"  # the shell's Segmentation fault, Aborted and Killed, in Chinese
)
_ERROR_STARTS = ("e", "f", "unable", "cuda", "panic", "what", "段", "已")
_ERROR_MARKS = ("error", "[e", "[f", "[!", "exception", "fatal", "critical")
_TROUBLE = re.compile(r"error|fail|unavailable|unhealthy", re.IGNORECASE)


def severity_of(line: str) -> Severity:
    if _UNTAGGED_ERROR.match(line):
        return Severity.ERROR
    tag = _TAG.search(line, 0, _TAG_REACH)
    if tag is None:
        return Severity.UNTAGGED
    level = tag[tag.lastindex or 0][0].upper()
    if level in "EFC!":
        return Severity.ERROR
    if level == "W":
        return Severity.WARNING
    return Severity.INFO_WITH_ERROR if _TROUBLE.search(line) else Severity.ROUTINE


def is_error(line: str) -> bool:
    """Whether the line's level is error. A cheap test comes first, since `severity_of` is slow for a whole log."""
    head = line[:_TAG_REACH].lower()
    suspect = head.startswith(_ERROR_STARTS) or any(map(head.__contains__, _ERROR_MARKS))
    return suspect and severity_of(line) is Severity.ERROR
