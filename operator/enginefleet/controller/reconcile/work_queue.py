"""Keys that are due, each worked on by one thread at a time and each with a back-off of its own."""

import heapq
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, TypeVar

logger = logging.getLogger(__name__)

_Key = TypeVar("_Key", bound=Hashable)
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.5, 60
_REST_PER_CPU_SECOND = 3  # so that one busy key takes a quarter of a core at most, and gathers its changes


def back_off(failures: int, longest: float = _LONGEST_DELAY_SECONDS) -> float:
    return float(min(_FIRST_DELAY_SECONDS * 2 ** min(failures - 1, 16), longest))


class WorkQueue(Generic[_Key]):
    """`work` returns in how many seconds its key is due again, if at all. A group gets `share` threads at most.

    `on_error` may return how many seconds its key must rest at least. `on_idle` hears when the work has run out.
    """

    def __init__(
        self,
        work: Callable[[_Key], float | None],
        on_error: Callable[[_Key, Exception], float | None],
        group_of: Callable[[_Key], Hashable] = lambda key: key,
        share: int = 1,
        on_idle: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._on_error, self._group_of, self._share = work, on_error, group_of, share
        self._on_idle = on_idle
        self._changed = threading.Condition()
        self._heap: list[tuple[float, int, _Key]] = []
        self._order = count()
        self._due: dict[_Key, float] = {}
        self._not_before: dict[_Key, float] = {}
        self._put_off: dict[_Key, None] = {}
        self._failures: Counter[_Key] = Counter()
        self._running: set[_Key] = set()
        self._busy: Counter[Hashable] = Counter()
        self._parked: defaultdict[Hashable, list[_Key]] = defaultdict(list)
        self._threads: list[threading.Thread] = []
        self._is_stopping = False

    def add(self, key: _Key, after_seconds: float = 0) -> None:
        with self._changed:
            due = max(time.monotonic() + after_seconds, self._not_before.get(key, 0))
            if due < self._due.get(key, float("inf")):
                self._due[key] = due
                self._push(key)

    def put_off(self, key: _Key, at_most_seconds: float) -> None:
        """Add the key, to run once `catch_up` is called or the time is over."""
        with self._changed:
            self._put_off[key] = None
            self.add(key, at_most_seconds)

    def catch_up(self) -> None:
        with self._changed:
            for key in self._put_off:
                self.add(key)
            self._put_off.clear()

    def start(self, threads: int) -> None:
        self._threads = [threading.Thread(target=self._serve, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def stop(self, seconds: float) -> bool:
        """Returns whether all work has ended."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            return self._changed.wait_for(lambda: not self._running, seconds)

    @property
    def lag_seconds(self) -> float:
        """How long the first key in line has waited for a thread."""
        with self._changed:
            return max(time.monotonic() - self._heap[0][0], 0) if self._heap else 0

    @property
    def is_idle(self) -> bool:
        with self._changed:
            now = time.monotonic()
            return not self._running and all(due > now for due in self._due.values())

    def _push(self, key: _Key) -> None:
        heapq.heappush(self._heap, (self._due[key], next(self._order), key))
        self._changed.notify()

    def _take(self) -> _Key | None:
        with self._changed:
            while not self._is_stopping:
                if not self._heap or self._heap[0][0] > time.monotonic():
                    self._changed.wait(self._heap[0][0] - time.monotonic() if self._heap else None)
                    continue
                due, _, key = heapq.heappop(self._heap)
                if self._due.get(key) != due or key in self._running:
                    continue
                if self._busy[group := self._group_of(key)] >= self._share:
                    self._parked[group].append(key)
                    continue
                del self._due[key]
                self._not_before.pop(key, None)
                self._put_off.pop(key, None)
                self._running.add(key)
                self._busy[group] += 1
                self._changed.notify()  # another thread must take over the wait for the next key
                return key
        return None

    def _serve(self) -> None:
        while (key := self._take()) is not None:
            cpu_before = time.thread_time()
            try:
                again, has_failed = self._work(key), False
            except Exception as error:
                again, has_failed = self._on_error(key, error) or 0, True
            self._finish(key, again, has_failed, _REST_PER_CPU_SECOND * (time.thread_time() - cpu_before))
            if self.is_idle:
                self._on_idle()

    def _finish(self, key: _Key, again: float | None, has_failed: bool, rest: float) -> None:
        with self._changed:
            now, group = time.monotonic(), self._group_of(key)
            self._running.remove(key)
            self._busy -= Counter([group])
            if has_failed:
                self._failures[key] += 1
                rest = max(back_off(self._failures[key]), again or 0)
            else:
                del self._failures[key]
            asked = [self._due.pop(key, None), None if again is None else now + again]
            if moments := [moment for moment in asked if moment is not None]:
                self._not_before[key] = now + rest
                self.add(key, min(moments) - now)
            for parked in self._parked.pop(group, []):
                if parked in self._due:
                    self._push(parked)
            if self._is_stopping:
                self._changed.notify_all()
