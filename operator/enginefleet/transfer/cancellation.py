"""Abandons work that is too slow or cancelled, even if it is blocked in a library or in the kernel."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from enginefleet.diagnosis import Failure, Reason

_Result = TypeVar("_Result")

CancelCheck = Callable[[], None]
"""A function that raises once the work should stop. Long work calls it between blocks."""

MIN_WINDOW_BYTES, WINDOW_SECONDS = 64 << 10, 60
_POLL_SECONDS = 0.1


def never_cancel() -> None:
    """Does nothing, as the default `CancelCheck`."""


def run_cancellable(work: Callable[[], _Result], check: CancelCheck) -> _Result:
    """Runs the work on a daemon thread, which is abandoned when `check` raises."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    check()
    worker = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    worker.start()
    while True:
        worker.join(_POLL_SECONDS)
        if outcome.done():
            return outcome.result()
        check()


class RateMonitor:
    """Enforces a download's minimum rate. A read time-out cannot, since each byte restarts it."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._bytes, self._since = 0, time.monotonic()

    def count(self, received: int) -> None:
        self._bytes += received
        if self._bytes >= MIN_WINDOW_BYTES:
            self._bytes, self._since = 0, max(self._since, time.monotonic())

    def pause(self, seconds: float) -> None:
        """Starts the next window after a pause that the source has asked for."""
        self._since = max(self._since, time.monotonic() + seconds)

    def check(self) -> None:
        if time.monotonic() - self._since > WINDOW_SECONDS:
            limit = f"{MIN_WINDOW_BYTES >> 10} KiB in {WINDOW_SECONDS} s"
            raise Failure(Reason.SOURCE_TOO_SLOW, f"less than {limit} arrived of {self._what}")
