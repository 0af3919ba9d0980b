"""Relays a build's log from its agent to a tenant, who cannot reach pods in the operator's namespace.

The API server proxies any authenticated user's request. Only one with the model's log token is answered, and reading
that token takes the right to read the model.
"""

import json
import os
import shutil
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import urllib3

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import short_name
from enginefleet.api.tokens import matches, token_hash
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.decide.status.build_logs import BuildLog, NoLogError, choose_log
from enginefleet.controller.snapshot import ModelKey
from enginefleet.transfer.certificate import create_certificate
from enginefleet.transfer.server import TOKEN_HEADER, TlsServer


class _Handler(BaseHTTPRequestHandler):
    server: "LogRelay"
    timeout = 60

    def do_GET(self) -> None:
        query, token = dict(parse_qsl(urlsplit(self.path).query)), self.headers.get(TOKEN_HEADER, "")
        cache = self.server.cache
        with cache.lock:
            model = cache.index.model(ModelKey(query.get("namespace", ""), short_name(query.get("model", ""))))
            gpu_nodes = list(cache.index.fleet.gpu_nodes.values())
        # The same answer for a wrong token, so that a guess does not even confirm a name.
        if not (
            isinstance(model, InferenceModel) and token and matches(token, token_hash(model.status.log_token or ""))
        ):
            self._refuse("the operator knows no such model")
            return
        try:
            self._relay(choose_log(model, gpu_nodes, query.get("node"), query.get("gpuClass")), token)
        except NoLogError as error:
            self._refuse(str(error))

    def _relay(self, log: BuildLog, token: str) -> None:
        if not (log.agent.url and log.agent.certificate):  # without one, urllib3 would take any certificate
            raise NoLogError(f"the agent on {log.node} has not said where it listens")
        timeout = urllib3.Timeout(connect=3, read=20)
        with urllib3.PoolManager(
            cert_reqs="CERT_NONE", assert_fingerprint=log.agent.certificate, retries=False, timeout=timeout
        ) as pool:
            try:
                answer = pool.request(
                    "GET",
                    log.agent.url + log.path,
                    headers={TOKEN_HEADER: token},
                    preload_content=False,
                    redirect=False,
                )
            except urllib3.exceptions.HTTPError as error:
                raise NoLogError(f"the operator cannot reach the agent on {log.node}, which has the log") from error
            with answer:
                if answer.status != HTTPStatus.OK:
                    raise log.not_started()
                self._respond(HTTPStatus.OK, "text/plain", f"{log.heading}\n")
                try:
                    shutil.copyfileobj(answer, self.wfile)
                except urllib3.exceptions.HTTPError:
                    self.wfile.write(b"\n[the agent broke off here]\n")

    def _refuse(self, message: str) -> None:
        self._respond(HTTPStatus.NOT_FOUND, "application/json", json.dumps({"message": message}))

    def _respond(self, status: HTTPStatus, content_type: str, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, format: str, *args: object) -> None:
        """Logs nothing, since anyone may send requests, and the API server's audit log records who did."""

    def handle(self) -> None:
        with suppress(OSError):  # the client left
            super().handle()


class LogRelay(TlsServer):
    """The log server. It runs on the standby too, whose cache is as current as the leader's."""

    def __init__(self, cache: ClusterCache, host: str, port: int) -> None:
        self.cache = cache
        # The operator has no directory to write to.
        with os.fdopen(os.memfd_create("identity")) as file:
            create_certificate(identity := Path(f"/proc/self/fd/{file.fileno()}"))
            super().__init__(host, port, identity, _Handler)

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, daemon=True).start()
