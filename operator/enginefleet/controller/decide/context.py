"""A plan reads the time and asks its questions here, so that it knows when it must run again, and for what."""

from datetime import datetime, timedelta
from typing import Any, TypeVar

from enginefleet.controller.lookups import Lookup, LookupResults

_Answer = TypeVar("_Answer")


class PlanContext:
    def __init__(self, now: datetime, answers: LookupResults) -> None:
        self.now, self._answers = now, answers
        self.next_run: datetime | None = None
        self.pending_lookups: set[Lookup[Any]] = set()
        self.failed_lookups: set[str] = set()
        """What the API server failed to list, such as "the namespace's LimitRanges"."""

    def has_passed(self, span: timedelta, since: datetime) -> bool:
        if self.now - since >= span:
            return True
        self.run_again_in(since - self.now + span)
        return False

    def run_again_in(self, span: timedelta) -> None:
        self.next_run = min(self.now + span, self.next_run or self.now + span)

    @property
    def lacks_lookups(self) -> bool:
        """Whether an answer that the plan has asked for so far is yet to come, or could not be had."""
        return bool(self.pending_lookups or self.failed_lookups)

    def look_up(self, question: Lookup[_Answer]) -> _Answer | None:
        """None until it has been looked up, and where that failed."""
        if question not in self._answers:
            self.pending_lookups.add(question)
        self.run_again_in(timedelta(seconds=question.poll_seconds))
        answer: _Answer | None = self._answers.get(question)
        if answer is None and question.subject and question in self._answers:
            self.failed_lookups.add(question.subject)
        return answer
