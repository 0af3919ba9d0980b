"""Wait at a sleeping model's routers for its next request, which costs far less than planning it over and over."""

import threading
import time
from collections.abc import Callable, Collection

from enginefleet.controller import router_counters
from enginefleet.controller.snapshot import ModelKey

_PAUSE_SECONDS = 1


class Doorbells:
    def __init__(self, wake: Callable[[ModelKey], None], is_leader: Callable[[], bool]) -> None:
        self._wake, self._is_leader = wake, is_leader
        self._lock = threading.Lock()
        self._wanted: dict[ModelKey, Collection[str]] = {}
        self._listening: set[tuple[ModelKey, str]] = set()

    def listen(self, key: ModelKey, addresses: Collection[str]) -> None:
        """At these, and no longer at the model's others."""
        with self._lock:
            self._wanted.pop(key, None)
            if addresses:
                self._wanted[key] = addresses
            for address in addresses:
                if (key, address) not in self._listening:
                    self._listening.add((key, address))
                    threading.Thread(target=self._wait_at, args=(key, address), daemon=True).start()

    def _wait_at(self, key: ModelKey, address: str) -> None:
        while self._goes_on(key, address):
            began = time.monotonic()
            if router_counters.has_callers(address):
                self._wake(key)
            time.sleep(max(began + _PAUSE_SECONDS - time.monotonic(), 0))

    def _goes_on(self, key: ModelKey, address: str) -> bool:
        with self._lock:
            if not (goes_on := self._is_leader() and address in self._wanted.get(key, ())):
                self._listening.remove((key, address))
            return goes_on
