"""Wait at a sleeping model's routers for its next request, which costs far less than planning it over and over.

One thread does all the waiting, with one open connection for each router.
"""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from enginefleet.controller.reconcile import router_client
from enginefleet.controller.snapshot import ModelKey

_PAUSE_SECONDS = 1


class WakeWatcher:
    def __init__(self, wake: Callable[[ModelKey], None], is_leader: Callable[[], bool]) -> None:
        self._wake, self._is_leader = wake, is_leader
        self._waits: dict[ModelKey, dict[str, Future[None]]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def watch(self, key: ModelKey, addresses: Collection[str]) -> None:
        """At these, and no longer at the model's others. No two threads plan one model, so this needs no lock."""
        earlier = {address: wait for address, wait in self._waits.pop(key, {}).items() if not wait.done()}
        for address in earlier.keys() - set(addresses):
            earlier[address].cancel()
        if addresses:
            self._waits[key] = {
                address: earlier.get(address) or asyncio.run_coroutine_threadsafe(self._wait(key, address), self._loop)
                for address in addresses
            }

    async def _wait(self, key: ModelKey, address: str) -> None:
        while self._is_leader():
            began = self._loop.time()
            if await router_client.has_callers(address):
                self._wake(key)
            await asyncio.sleep(began + _PAUSE_SECONDS - self._loop.time())
