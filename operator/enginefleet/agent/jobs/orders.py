"""Remembers how each of the operator's orders ended: its comparisons, calibrations and searches."""

import time
from collections.abc import Collection, Mapping
from typing import Generic, TypeVar

from enginefleet.agent.assigned import LastFailure
from enginefleet.api.problem import Problem

_Result = TypeVar("_Result")


class OrderTracker(Generic[_Result]):
    """Holds each order's result or last failure, by its ID.

    It starts from the results in the last report, so that a restart repeats no order that has ended.
    """

    def __init__(self, earlier: Mapping[str, _Result | None]) -> None:
        self._results = dict(earlier)
        self._failures: dict[str, LastFailure] = {}

    def prune(self, ordered: Collection[str]) -> None:
        self._results = {key: result for key, result in self._results.items() if key in ordered}
        self._failures = {key: failure for key, failure in self._failures.items() if key in ordered}

    def result(self, key: str) -> _Result | None:
        return self._results.get(key)

    def backing_off(self, key: str) -> Problem | None:
        """Returns the last failure, until the next attempt is due."""
        failure = self._failures.get(key)
        return failure.problem if failure and not failure.is_due(time.monotonic()) else None

    def _count_failure(self, key: str, problem: Problem) -> int:
        """Starts the back-off, and returns the number of failed attempts."""
        attempts = self._failures[key].attempts + 1 if key in self._failures else 1
        self._failures[key] = LastFailure(problem.replace(transient=True), "", attempts, time.monotonic())
        return attempts
