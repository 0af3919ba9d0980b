"""The work queue, which decides when each model and each node is reconciled.

Every key has a deadline, and the earliest deadline goes first. A key starts before its deadline only in its turn: when
no earlier key waits, nothing of another group runs, and a model's changes have paused. Each namespace's models are a
group, and so are the nodes.

When a model has its turn, all queued models go with it. A large rollout therefore moves in rounds: its models are
planned together, the nodes that they change line up behind them, and the models line up again behind those nodes. So
one write serves many models, and one plan sees many reports.
"""

import heapq
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count

from enginefleet.controller.snapshot import Key, ModelKey

_NODE_THREADS, _MODEL_THREADS, _THREADS_PER_NAMESPACE = 8, 32, 4
_NODES = ""  # their group, since they have no namespace
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60
_COOLDOWN_PER_CPU_SECOND = 3  # so that one busy key takes a quarter of a core at most
_QUIET_SHARE = 0.01  # of the time that a key may wait, for which its changes must pause before it starts early

_Heap = list[tuple[float, int, Key]]
"""Keys by time, and then by order of arrival."""


def backoff_seconds(failures: int, longest: float = _MAX_BACKOFF_SECONDS) -> float:
    return float(min(_FIRST_BACKOFF_SECONDS * 2 ** min(failures - 1, 16), longest))


class WorkQueue:
    """Runs each key on one thread at a time. A key that is added several times before it starts runs once.

    `work` returns in how many seconds its key must run again, if at all. If it raises, the key backs off, for at least
    as many seconds as `on_error` returns.
    """

    def __init__(self, work: Callable[[Key], float | None], on_error: Callable[[Key, Exception], float | None]) -> None:
        self._work, self._on_error = work, on_error
        self._changed = threading.Condition()
        self._arrivals = count()
        self._deadlines: dict[Key, float] = {}
        self._quiet_at: dict[Key, float] = {}
        """When each queued key's changes count as paused, unless another comes."""
        self._lines: dict[str, _Heap] = {}
        """The queued keys of each group. An entry is stale if its key is blocked or has another deadline."""
        self._blocked_until: dict[Key, float] = {}
        """The keys that run (until infinity), back off or cool down."""
        self._timers: dict[Key, float] = {}
        """When a key asked to run again."""
        self._wakeups: _Heap = []
        self._running: Counter[str] = Counter()
        self._failures: Counter[Key] = Counter()
        self._is_stopping = False

    def add(self, key: Key, within: float = 0) -> None:
        """Queues the key, with a deadline `within` seconds from now unless it has an earlier one."""
        with self._changed:
            now = time.monotonic()
            # A node's changes come from plans, and it waits for those anyway.
            is_debounced = isinstance(key, ModelKey) or key.housekeeping
            self._quiet_at[key] = now + within * _QUIET_SHARE if is_debounced else now
            if now + within < self._deadlines.get(key, math.inf):
                self._deadlines[key] = now + within
                self._line_up(key)

    def start(self, threads: int = _NODE_THREADS + _MODEL_THREADS) -> None:
        for _ in range(threads):
            threading.Thread(target=self._serve, daemon=True).start()

    def stop(self, seconds: float) -> bool:
        """Starts no more work, and returns whether the running work ended within `seconds`."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            return self._changed.wait_for(lambda: not self._running, seconds)

    @property
    def lag_seconds(self) -> float:
        """How far the first key is past its deadline. A namespace that uses its whole share delays only itself."""
        with self._changed:
            deadlines = (at for at, _, key in self._heads() if not self._uses_its_share(key.namespace))
            return max(time.monotonic() - min(deadlines, default=math.inf), 0)

    def _serve(self) -> None:
        while (key := self._take()) is not None:
            cpu_before = time.thread_time()
            try:
                again = self._work(key)
            except Exception as error:
                self._failures[key] += 1
                again, pause = 0, max(backoff_seconds(self._failures[key]), self._on_error(key, error) or 0)
            else:
                del self._failures[key]
                pause = _COOLDOWN_PER_CPU_SECOND * (time.thread_time() - cpu_before)
            self._finish(key, again, pause)

    def _take(self) -> Key | None:
        with self._changed:
            while not self._is_stopping:
                now = time.monotonic()
                self._wake_up(now)
                heads = sorted(self._heads())
                for place, (deadline, _, key) in enumerate(heads):
                    has_turn = place == 0 and self._running.keys() <= {key.namespace} and self._quiet_at[key] <= now
                    if (has_turn or deadline <= now) and self._has_thread(key.namespace):
                        self._begin(key)
                        if deadline > now and key.namespace != _NODES:
                            self._release_models()
                        return key
                times = [at for at, _, _ in [*heads, *self._wakeups[:1]]]
                times += [self._quiet_at[key] for _, _, key in heads[:1]]
                self._changed.wait(min((at - now for at in times if at > now), default=None))
        return None

    def _begin(self, key: Key) -> None:
        del self._deadlines[key], self._quiet_at[key]
        self._timers.pop(key, None)
        self._blocked_until[key] = math.inf
        self._running[key.namespace] += 1
        self._changed.notify()  # another thread must look at the next key

    def _release_models(self) -> None:
        """Makes all queued models due. Models that plan from the same reports choose the same nodes."""
        for key in [key for group, line in self._lines.items() if group != _NODES for _, _, key in sorted(line)]:
            if key in self._deadlines:
                self.add(key)

    def _finish(self, key: Key, again: float | None, pause: float) -> None:
        with self._changed:
            now = time.monotonic()
            self._running -= Counter([key.namespace])
            self._blocked_until[key] = now + pause
            heapq.heappush(self._wakeups, (now + pause, next(self._arrivals), key))
            if again is not None:
                self._timers[key] = now + again
                heapq.heappush(self._wakeups, (now + again, next(self._arrivals), key))
            if self._is_stopping:
                self._changed.notify_all()

    def _wake_up(self, now: float) -> None:
        """Unblocks the keys whose pause is over, and queues those whose timer has fired."""
        while self._wakeups and self._wakeups[0][0] <= now:
            at, _, key = heapq.heappop(self._wakeups)
            if self._blocked_until.get(key) == at:
                del self._blocked_until[key]
                self._line_up(key)
            if self._timers.get(key) == at:
                del self._timers[key]
                self.add(key)

    def _line_up(self, key: Key) -> None:
        if key in self._deadlines and key not in self._blocked_until:
            heapq.heappush(self._lines.setdefault(key.namespace, []), (self._deadlines[key], next(self._arrivals), key))
            if self._has_thread(key.namespace):  # otherwise the next thread to finish will find it
                self._changed.notify()

    def _heads(self) -> Iterator[tuple[float, int, Key]]:
        """Yields the first key of each group, and drops the stale entries before it."""
        for group, line in list(self._lines.items()):
            while line and (self._deadlines.get(line[0][2]) != line[0][0] or line[0][2] in self._blocked_until):
                heapq.heappop(line)
            if line:
                yield line[0]
            else:
                del self._lines[group]

    def _uses_its_share(self, group: str) -> bool:
        return group != _NODES and self._running[group] >= _THREADS_PER_NAMESPACE

    def _has_thread(self, group: str) -> bool:
        if group == _NODES:
            return self._running[_NODES] < _NODE_THREADS
        return not self._uses_its_share(group) and self._running.total() - self._running[_NODES] < _MODEL_THREADS
