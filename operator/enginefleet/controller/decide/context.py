"""The clock and the lookups of one plan."""

from datetime import datetime, timedelta
from typing import Any, TypeVar

from enginefleet.controller.lookups import Lookup, LookupResults

_Result = TypeVar("_Result")


class PlanContext:
    """Gives a plan the time and the results of lookups, and records from that when it must run again.

    A plan does no I/O. It names what it needs with `look_up`, and the reconciler fetches that and plans again.
    """

    def __init__(self, now: datetime, results: LookupResults) -> None:
        self.now, self._results = now, results
        self.next_run: datetime | None = None
        self.used_lookups: set[Lookup[Any]] = set()
        self.pending_lookups: set[Lookup[Any]] = set()
        self.failed_lookups: set[str] = set()
        """What the API server failed to list, such as "the namespace's LimitRanges"."""

    def has_passed(self, span: timedelta, since: datetime) -> bool:
        """Whether `span` has passed. If not, the plan runs again when it has."""
        if self.now - since >= span:
            return True
        self.run_again_in(since - self.now + span)
        return False

    def run_again_in(self, span: timedelta) -> None:
        self.next_run = min(self.now + span, self.next_run or self.now + span)

    @property
    def lacks_lookups(self) -> bool:
        """Whether a lookup that the plan has asked for so far is pending or has failed."""
        return bool(self.pending_lookups or self.failed_lookups)

    def look_up(self, lookup: Lookup[_Result]) -> _Result | None:
        """Returns the lookup's result, or None while it is pending and if it failed."""
        self.used_lookups.add(lookup)
        if lookup not in self._results:
            self.pending_lookups.add(lookup)
        self.run_again_in(timedelta(seconds=lookup.poll_seconds))
        result: _Result | None = self._results.get(lookup)
        if result is None and lookup.subject and lookup in self._results:
            self.failed_lookups.add(lookup.subject)
        return result
