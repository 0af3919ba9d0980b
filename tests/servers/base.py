"""An HTTP server on a thread, and the reply that its subclasses give."""

import re
import socket
import threading
import zlib
from collections import Counter
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Self
from urllib.parse import unquote, urlsplit

from tests.servers.authority import PrivateAuthority


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    connection: socket.socket

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes | Path = b""
    headers: dict[str, str | None] = field(default_factory=dict)
    """None leaves out a header that is otherwise sent. A Content-Length above the body's cuts the reply."""


def ranged(request: Request, content: bytes, headers: dict[str, str | None] | None = None) -> Reply:
    """Returns the reply of a server that honours Range and If-Range."""
    headers = {"Accept-Ranges": "bytes", "ETag": f'"{zlib.crc32(content)}"', **(headers or {})}
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")
    if not asked or request.headers["If-Range"] not in (None, headers["ETag"]):
        return Reply(200, content, headers)
    first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
    return Reply(206, content[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"})


class Server:
    def __init__(self, host: str = "127.0.0.1", *, port: int = 0, tls: PrivateAuthority | None = None) -> None:
        self.host, self.port, self._tls = host, port, tls
        self.requests: list[Request] = []
        self.next_replies: list[Reply] = []
        """Replies that are sent, in order, in place of the server's own answers."""
        self.cut_after: int | None = None
        """Every longer body of bytes breaks off here."""

    @property
    def url(self) -> str:
        return f"{'https' if self._tls else 'http'}://{self.host}:{self.port}"

    @property
    def gets(self) -> Counter[str]:
        """The number of GET requests by path, such as "/model.onnx"."""
        return Counter(request.path for request in self.requests if request.method == "GET")

    def answer(self, request: Request) -> Reply | None:
        """Returns the reply, or None if the subclass has written to the connection itself."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._listener = _Listener((self.host, self.port), _Handler)
        self._listener.owner = self
        self.port = self._listener.server_address[1]
        if self._tls:
            self._listener.socket = self._tls.server_context(self.host).wrap_socket(
                self._listener.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown()
        self._listener.server_close()


class _Listener(ThreadingHTTPServer):
    owner: Server
    request_queue_size = 128
    server_bind = TCPServer.server_bind  # HTTPServer's asks DNS for its own name.

    def finish_request(self, request, client_address) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:
            return  # Clients hang up, on an untrusted certificate for one.


class _Handler(BaseHTTPRequestHandler):
    server: _Listener

    def _serve(self) -> None:
        owner = self.server.owner
        if self.headers["Expect"] == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body, self.connection)
        owner.requests.append(request)
        if reply := owner.next_replies.pop(0) if owner.next_replies else owner.answer(request):
            self._send(reply)

    do_GET = do_HEAD = do_POST = do_PUT = do_CONNECT = _serve

    def _send(self, reply: Reply) -> None:
        size = reply.body.stat().st_size if isinstance(reply.body, Path) else len(reply.body)
        self.send_response(reply.status)
        for name, value in {"Content-Length": str(size), "Connection": "close", **reply.headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if isinstance(reply.body, Path):
            with reply.body.open("rb") as file:
                self.connection.sendfile(file)
        else:
            self.wfile.write(reply.body[: self.server.owner.cut_after])

    def log_message(self, *_: object) -> None:
        pass
