"""Forwards the server's log, and keeps the lines that would explain its exit. The log's tail shows only symptoms."""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

from enginefleet.serving.cuda_errors import sticky_error

_KEPT_LINES, _LONGEST_LINE_BYTES, _LONGEST_ERROR = 1000, 8000, 600
_ERRORS_AT_START, _ERRORS_BEFORE_A_CRASH, _SECONDS_BEFORE_A_CRASH = 50, 6, 60
_ERROR = re.compile(r"[EFW]\d{4} |error|terminate called|what\(\)|Signal", re.IGNORECASE)
_HAS_STARTED = re.compile("Started HTTPService at |Application startup complete")
# Triton logs each request that it refuses, and lives on.
_REFUSED_REQUEST = re.compile(
    r"instance_state\.cc:\d+\] \"?(error [gs]etting the |failed to find any Optimization Profile|failed to run TRT)"
    r"|Failed to process the request|IExecutionContext::\w+: Error Code [37]: "
)
# The trace exporter's errors stop nothing. While its collector is away, it also logs each span that it drops.
_TRACE_EXPORT = re.compile(r"\[(Error|Warning)\] File: \S*opentelemetry")
_DROPPED_SPAN, _SECONDS_BETWEEN_DROPS = b"BatchSpanProcessor queue is full - dropping span.\n", 10


class ServerLog:
    def __init__(self) -> None:
        self.tail: deque[str] = deque(maxlen=_KEPT_LINES)
        self.sticky_error: tuple[str, str] | None = None
        """The reason and the log line of the first sticky CUDA error."""
        self._has_started, self._lock = False, threading.Lock()
        self._first_errors: list[str] = []
        self._last_errors: deque[tuple[float, str]] = deque(maxlen=_ERRORS_BEFORE_A_CRASH)

    @property
    def errors(self) -> list[str]:
        """The first errors if the server never started, or else the most recent ones."""
        with self._lock:
            recent = [line for at, line in self._last_errors if time.monotonic() - at < _SECONDS_BEFORE_A_CRASH]
            return recent if self._has_started else list(self._first_errors)

    def follow(
        self, stream: IO[bytes], copy: IO[bytes], on_sticky_error: Callable[[], object] | None, *, has_errors: bool
    ) -> None:
        """Copies and scans one stream. Standard output is scanned too, since Triton logs some CUDA errors as info."""
        next_drop_at = 0.0
        for raw in stream:
            if raw.endswith(_DROPPED_SPAN):
                if time.monotonic() < next_drop_at:
                    continue
                next_drop_at = time.monotonic() + _SECONDS_BETWEEN_DROPS
            copy.write(raw)
            copy.flush()
            line = raw[:_LONGEST_LINE_BYTES].decode(errors="replace")
            with self._lock:
                self._has_started = self._has_started or bool(_HAS_STARTED.search(line))
                if has_errors and not (_REFUSED_REQUEST.search(line) or _TRACE_EXPORT.match(line)):
                    self._keep(line)
                if on_sticky_error and not self.sticky_error and (reason := sticky_error(line)):
                    self.sticky_error = reason, line.strip()[:_LONGEST_ERROR]
                    on_sticky_error()

    def _keep(self, line: str) -> None:
        self.tail.append(line)
        if _ERROR.search(line):
            error = line.strip()[:_LONGEST_ERROR]
            self._last_errors.append((time.monotonic(), error))
            if len(self._first_errors) < _ERRORS_AT_START:
                self._first_errors.append(error)
