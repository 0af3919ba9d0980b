"""Serves and reads a source pod's download progress.

That holds no secret, so it is plain HTTP, on the port that later serves the files.
"""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from enginefleet.api.source.fetch import FetchProgress
from enginefleet.transfer.pod_http import get_from_pod
from enginefleet.transfer.server import PORT

_SECONDS, _LARGEST_BYTES = 1.0, 512
_OK = b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n"


def read_progress(pod_ip: str, port: int = PORT) -> FetchProgress | None:
    """Returns a source pod's progress, or None if it gives no valid answer in time."""
    with suppress(OSError, ValueError):
        progress = FetchProgress.model_validate_json(get_from_pod(pod_ip, port, "/progress", _SECONDS, _LARGEST_BYTES))
        if all(0 <= size < 1 << 62 for size in (progress.received_bytes, progress.expected_bytes or 0)):
            return progress
    return None


@contextmanager
def serving_progress(host: str, progress: Callable[[], FetchProgress], port: int = PORT) -> Iterator[int]:
    """Serves the progress from a background thread, and yields the port."""

    class Handler(socketserver.StreamRequestHandler):
        timeout = _SECONDS

        def handle(self) -> None:
            with suppress(OSError):
                self.request.recv(4096)
                self.wfile.write(_OK + progress().model_dump_json(by_alias=True, exclude_none=True).encode())

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    with Server((host, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.socket.shutdown(socket.SHUT_RDWR)  # wakes the loop, which would sleep out its poll
            server.shutdown()
