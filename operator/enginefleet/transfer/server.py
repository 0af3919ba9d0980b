"""Serves directories and files over TLS to whoever holds their token."""

import logging
import shutil
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import IO, cast

from enginefleet.transfer.tree import pack

logger = logging.getLogger(__name__)

PORT = 8443
HEALTH_PATH = "/healthz"
TOKEN_HEADER = "X-Enginefleet-Token"  # the API server's pod proxy would drop Authorization

PathResolver = Callable[[str, str], Path | None]
"""Maps a request's path and token to the file or directory that it may read. It may raise UnknownTokenError."""


class UnknownTokenError(Exception):
    """The token is wrong, or a rotation has reached only one of the client and the server so far."""


class _Handler(BaseHTTPRequestHandler):
    server: "TransferServer"
    timeout = 60

    def do_GET(self) -> None:
        try:
            found = self.server.lookup(self.path, self.headers.get(TOKEN_HEADER, ""))
        except UnknownTokenError:
            # The same answer at every path, so that a guess does not even confirm a digest.
            self.send_response(HTTPStatus.NOT_FOUND)
            self.send_header("Retry-After", "1")
            self.end_headers()
            return
        if found is None or not found.exists():
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        if found.is_dir():
            pack(found, cast(IO[bytes], self.wfile))
        else:
            with found.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def log_message(self, format: str, *args: object) -> None:
        if not getattr(self, "path", "").startswith(HEALTH_PATH):
            logger.info("%s %r", self.client_address[0], format % args)

    def handle(self) -> None:
        with suppress(OSError):  # the client left, and will try again if it cares
            super().handle()


class TlsServer(ThreadingHTTPServer):
    """A threaded HTTPS server. The file `identity` holds its key and certificate."""

    request_queue_size = 128

    def __init__(self, host: str, port: int, identity: Path, handler: type[BaseHTTPRequestHandler]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(identity)
        # The handshake waits for the request's own thread, so that a silent client blocks nobody.
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def server_bind(self) -> None:
        # HTTPServer's own looks up the address's name, which can take a DNS timeout.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class TransferServer(TlsServer):
    """Serves what its resolver returns: a file as it is, and a directory as a tar stream."""

    def __init__(self, host: str, port: int, identity: Path, lookup: PathResolver) -> None:
        super().__init__(host, port, identity, _Handler)
        self.lookup = lookup


def base_url(host: str, port: int = PORT) -> str:
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
