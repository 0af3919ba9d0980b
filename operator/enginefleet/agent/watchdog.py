"""Applies a job's cancellation and `timeoutSeconds` to the copying and hashing in the agent's own process."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import CancelCheck, run_cancellable

_Result = TypeVar("_Result")


class CancelledError(Exception):
    """The job was stopped on purpose, so it has not failed."""


@dataclass(frozen=True)
class Watchdog:
    """Gives each step of a job a deadline of its own."""

    cancelled: threading.Event
    timeout_seconds: int

    def start(self, step: str, reason: Reason = Reason.BUILD_TIMEOUT) -> CancelCheck:
        """Starts a step's deadline, and returns a check that raises once it has passed or the job is cancelled."""
        deadline = time.monotonic() + self.timeout_seconds

        def check() -> None:
            if self.cancelled.is_set():
                raise CancelledError
            if time.monotonic() > deadline:
                raise Failure(reason, f"{step} was stopped at the time limit of {self.timeout_seconds} s")

        return check

    def run(self, step: str, work: Callable[[CancelCheck], _Result]) -> _Result:
        """Runs disk work on another thread, so that the job can end even if that work hangs in the kernel."""
        check = self.start(step)
        return run_cancellable(lambda: work(check), check)
