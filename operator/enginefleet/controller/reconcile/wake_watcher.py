"""Long-polls the routers of sleeping and autoscaled models, which costs far less than planning those models often."""

import asyncio
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from enginefleet.controller.reconcile import router_client
from enginefleet.controller.snapshot import ModelKey

_PAUSE_SECONDS = 1


class WakeWatcher:
    """Calls `wake` when a router holds a request or its load rises. One thread keeps a connection open to each."""

    def __init__(self, wake: Callable[[ModelKey], None], is_leader: Callable[[], bool]) -> None:
        self._wake, self._is_leader = wake, is_leader
        self._waits: dict[ModelKey, dict[str, Future[None]]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def watch(self, key: ModelKey, addresses: Collection[str]) -> None:
        """Sets which routers of the model are polled. It needs no lock, since no two threads plan one model."""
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
