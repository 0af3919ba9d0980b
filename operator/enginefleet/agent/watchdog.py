"""Holds a job's own copying and hashing to its cancellation and to `timeoutSeconds`, as the sandbox does a child."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import CancelCheck, run_cancellable

_Result = TypeVar("_Result")


class CancelledError(Exception):
    pass


@dataclass(frozen=True)
class Watchdog:
    cancelled: threading.Event
    timeout_seconds: int

    def start(self, doing: str, reason: Reason = Reason.BUILD_TIMEOUT) -> CancelCheck:
        deadline = time.monotonic() + self.timeout_seconds

        def check() -> None:
            if self.cancelled.is_set():
                raise CancelledError
            if time.monotonic() > deadline:
                raise Failure(reason, f"{doing} was stopped at the time limit of {self.timeout_seconds} s")

        return check

    def run(self, doing: str, work: Callable[[CancelCheck], _Result]) -> _Result:
        """For work on the node's disk, which may hang in the kernel."""
        check = self.start(doing)
        return run_cancellable(lambda: work(check), check)
