"""Offers the metrics of `trtllm-serve` on a port of their own, as Triton does.

The server has them on its client port, which only the routers may reach when the model has tokens.
"""

import socket
import threading
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

_TIMEOUT_SECONDS = 10


def serve_metrics(host: str, port: int = 8002, server_port: int = 8000) -> ThreadingTCPServer:
    """Answers `GET /metrics` in the background. Nothing of a scraper's request is passed on to the server."""

    class Handler(BaseHTTPRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def do_GET(self) -> None:
            is_scrape = self.path.partition("?")[0] == "/metrics"
            status, body = _scrape(host, server_port) if is_scrape else (HTTPStatus.NOT_FOUND, b"")
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Keeps scrapes out of the pod's log."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def _scrape(host: str, port: int) -> tuple[int, bytes]:
    try:
        with closing(HTTPConnection("::1" if ":" in host else "127.0.0.1", port, _TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/prometheus/metrics")
            reply = connection.getresponse()
            return reply.status, reply.read()
    except (OSError, HTTPException):
        return HTTPStatus.SERVICE_UNAVAILABLE, b""
