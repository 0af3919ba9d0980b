"""A server that never falls silent and never ends."""

import threading

from tests.servers.base import Request, Server


class TrickleServer(Server):
    """Sends `head` at once, and then `piece` every 20 ms."""

    HEADERS = b"HTTP/1.1 200 OK\r\nX-Slow: "
    BODY = b"HTTP/1.1 200 OK\r\nContent-Length: 100000000\r\n\r\n"

    def __init__(self, head: bytes, piece: bytes = b"a", **options) -> None:
        super().__init__(**options)
        self._head, self._piece, self._closed = head, piece, threading.Event()

    def answer(self, request: Request) -> None:
        request.connection.sendall(self._head)
        while not self._closed.wait(0.02):
            request.connection.sendall(self._piece)

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        super().__exit__()
