"""A forward proxy that records what passed. Its `url` is HTTP_PROXY and HTTPS_PROXY."""

import base64
import select
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from tests.servers.base import Reply, Request, Server


class ProxyServer(Server):
    """Reaches its own address, and the names that `hosts` maps to addresses. Nothing else."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        *,
        port: int = 0,
        credentials: str | None = None,
        hosts: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(host, port=port)
        self._authorization = credentials and f"Basic {base64.b64encode(credentials.encode()).decode()}"
        self._hosts = {host: host, **(hosts or {})}
        self.passed: list[str] = []
        """The requests that it forwarded, such as "GET http://host:80/path" and "CONNECT host:443"."""

    def answer(self, request: Request) -> Reply | None:
        if self._authorization and request.headers["Proxy-Authorization"] != self._authorization:
            return Reply(407)
        tunnel = request.method == "CONNECT"
        url = urlsplit(f"//{request.target}" if tunnel else request.target)
        try:
            upstream = socket.create_connection((self._hosts[url.hostname or ""], url.port or 80))
        except (KeyError, OSError):
            return Reply(502)
        self.passed.append(f"{request.method} {request.target}")
        with upstream:
            if tunnel:
                request.connection.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                upstream.sendall(_for_origin(request))
            _relay(request.connection, upstream)
        return None


def _for_origin(request: Request) -> bytes:
    target = urlsplit(request.target)._replace(scheme="", netloc="").geturl()
    headers = [
        f"{name}: {value}"
        for name, value in request.headers.items()
        if name.lower() not in ("connection", "proxy-authorization")
    ]
    lines = [f"{request.method} {target} HTTP/1.1", *headers, "Connection: close", "", ""]
    return "\r\n".join(lines).encode() + request.body


def _relay(one: socket.socket, other: socket.socket) -> None:
    while readable := select.select([one, other], [], [], 60)[0]:
        for sender in readable:
            if not (data := sender.recv(1 << 16)):
                return
            (other if sender is one else one).sendall(data)
