"""Makes `trtllm-serve` report its own faults: as status 500, in a counter, and by exiting once it can serve nobody.

By itself, it answers 400 for any exception, cuts a stream after the status 200, counts no failure, and stays healthy on
a dead GPU. This file runs in the server's process before openai_routes.py, and like it imports nothing of ours.
"""

import asyncio
import importlib
import json
import os
import re
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

Message = dict[str, Any]
Application = Callable[[Message, Any, Any], Awaitable[None]]

_LAST_LINE = "enginefleet: error: trtllm-serve fails a request of our own: "
_GENERATION = re.compile(r"/v1/(completions|chat/completions|responses)/?")
_SERVER_ERROR_TEXT = re.compile(
    r"CUDA (runtime |driver )?error|CUDA out of memory|CU(BLAS|DNN)_STATUS_|NCCL error|Encountered an error in forward"
)
_ERROR_EVENT = b'data: {"error"'
_COUNTER = "enginefleet_openai_requests_total"
_SUCCESS, _CLIENT_ERROR, _SERVER_ERROR = "success", "client_error", "server_error"
_PROBE_WAIT_SECONDS = 1  # a broken server fails at once, and a busy one must not hold up a refusal
_PROBE_ATTEMPTS = 2  # one may share a batch that fails for another request's sake
_RECOVERY_PROBES, _RECOVERY_PROBE_SECONDS = 3, 1
_CONNECTION_KEYS = ("type", "asgi", "http_version", "scheme", "server", "client", "root_path")


@dataclass
class _Reply:
    status: int = 0
    headers: tuple[tuple[bytes, bytes], ...] = ()
    body: bytes = b""


def _error_in(status: int, body: bytes) -> str | None:
    """Returns the text of an exception that the server caught, from its whole reply or from an event of its stream."""
    if status == HTTPStatus.OK and body == b"null":  # its handler returns nothing, and the server then exits
        return "Encountered an error in forward: the executor has ended"
    try:
        if status == HTTPStatus.BAD_REQUEST:  # a request that breaks the schema gets a body with no `message`
            return str(json.loads(body)["message"])
        if body.startswith(_ERROR_EVENT):
            return str(json.loads(body.removeprefix(b"data: ").partition(b"\n")[0])["error"]["message"])
    except (ValueError, LookupError, TypeError):
        pass
    return None


def _text_of(error: BaseException) -> str:
    return _text_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or repr(error)


async def _send_reply(send: Any, reply: _Reply) -> None:
    headers = [(name, value) for name, value in reply.headers if name.lower() != b"content-length"]
    headers.append((b"content-length", b"%d" % len(reply.body)))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})


def _error_reply(status: int, text: str) -> _Reply:
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else "InternalServerError"
    body = json.dumps({"object": "error", "message": text, "type": kind, "param": None, "code": status})
    return _Reply(status, ((b"content-type", b"application/json"),), body.encode())


class _Exchange:
    """One generation request. Its status is held back until the first token, or until it is known to have failed."""

    def __init__(self, receive: Any, send: Any) -> None:
        self._receive, self._send, self._start = receive, send, dict[str, Any]()
        self._request: list[bytes] = []
        self.has_begun = False
        self.error: str | None = None

    @property
    def status(self) -> int:
        return int(self._start.get("status", 0))

    def quotes(self, words: str) -> bool:
        """Whether the client's request contains these words, so that an error may only be echoing them."""
        return words.encode() in b"".join(self._request)

    async def receive(self) -> Message:
        message: Message = await self._receive()
        self._request += [message["body"]] if message.get("body") else []
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        self.error = self.error or _error_in(self.status, message.get("body", b""))
        if not self.has_begun and self.error is None:
            self.has_begun = True
            await self._send(self._start)
        if self.has_begun:
            await self._send(message)


class _FaultReporter:
    """ASGI middleware that tells a client's error from the server's by sending a probe request of its own."""

    def __init__(self, application: Application) -> None:
        self._application = application
        self._counts = dict.fromkeys((_SUCCESS, _CLIENT_ERROR, _SERVER_ERROR), 0)
        self._probe: asyncio.Task[None] | None = None
        self._countdown: asyncio.Task[None] | None = None
        self._fault: str | None = None
        """The error of the last probe request, until any request succeeds."""

    async def __call__(self, scope: Message, receive: Any, send: Any) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if _GENERATION.fullmatch(path) and scope["method"] == "POST":
            await self._generate(scope, receive, send)
        elif path == "/health" and self._fault is not None:
            await _send_reply(send, _error_reply(HTTPStatus.SERVICE_UNAVAILABLE, self._fault))
        elif path.rstrip("/") == "/prometheus/metrics" and scope["method"] == "GET":
            await _send_reply(send, await self._metrics(scope))
        else:
            await self._application(scope, receive, send)

    async def _generate(self, scope: Message, receive: Any, send: Any) -> None:
        exchange = _Exchange(receive, send)
        try:
            await self._application(scope, exchange.receive, exchange.send)
        except Exception as error:
            exchange.error = _text_of(error)
            if exchange.has_begun:
                raise
        finally:
            status = await self._record_outcome(scope, exchange)
        if exchange.error is not None and not exchange.has_begun:
            await _send_reply(send, _error_reply(status, exchange.error))

    async def _record_outcome(self, scope: Message, exchange: _Exchange) -> int:
        """Counts the request, unless its client left before any answer, and returns the status that it should have."""
        status = exchange.status
        if exchange.error is not None:
            probe, words = self._start_probe(scope), _SERVER_ERROR_TEXT.search(exchange.error)
            # Nothing that a client got wrong is found after the first token.
            if not (is_server_error := exchange.has_begun or bool(words and not exchange.quotes(words[0]))):
                await asyncio.wait([probe], timeout=_PROBE_WAIT_SECONDS)
            status = 500 if is_server_error or self._fault is not None else 400
        elif not exchange.has_begun:
            return status
        self._counts[_SERVER_ERROR if status >= 500 else _CLIENT_ERROR if status >= 400 else _SUCCESS] += 1
        if status == HTTPStatus.OK:
            self._fault = None
        return status

    def _start_probe(self, scope: Message) -> "asyncio.Task[None]":
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._run_probe(scope))
        return self._probe

    async def _run_probe(self, scope: Message) -> None:
        for _ in range(_PROBE_ATTEMPTS):
            if (fault := await self._generate_one_token(scope)) is None:
                break
        self._fault = fault
        if fault is not None and (not self._countdown or self._countdown.done()):
            self._countdown = asyncio.create_task(self._exit_unless_it_recovers(scope))

    async def _exit_unless_it_recovers(self, scope: Message) -> None:
        for _ in range(_RECOVERY_PROBES):
            await asyncio.sleep(_RECOVERY_PROBE_SECONDS)
            if self._fault is not None:
                self._fault = await self._generate_one_token(scope)
            if self._fault is None:
                return
        print(f"\n{_LAST_LINE}{' '.join(str(self._fault).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit would wait for workers that may never answer

    async def _generate_one_token(self, scope: Message) -> str | None:
        """Sends the probe request, and returns its error, if any. Verification has shown that it normally works."""
        try:
            model = json.loads((await self._internal_request(scope, "GET", "/v1/models")).body)["data"][0]["id"]
            request = {"model": model, "prompt": "Hello", "max_tokens": 1, "temperature": 0}
            reply = await self._internal_request(scope, "POST", "/v1/completions", json.dumps(request).encode())
        except Exception as error:
            return _text_of(error)
        if reply.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            return reply.body.decode(errors="replace")
        return _error_in(reply.status, reply.body)

    async def _metrics(self, scope: Message) -> _Reply:
        """Returns the server's metrics plus our counter. Without the scraper's headers, they come as plain text."""
        reply = await self._internal_request(scope, "GET", scope["path"])
        if reply.status == HTTPStatus.OK:
            lines = [f"# HELP {_COUNTER} Requests for text, by outcome.", f"# TYPE {_COUNTER} counter"]
            lines += [f'{_COUNTER}{{outcome="{outcome}"}} {count}' for outcome, count in self._counts.items()]
            reply.body += "".join(f"{line}\n" for line in lines).encode()
        return reply

    async def _internal_request(self, scope: Message, method: str, path: str, body: bytes = b"") -> _Reply:
        """Calls the application directly, as if on the connection of `scope`."""
        own = {key: scope[key] for key in _CONNECTION_KEYS if key in scope} | {"method": method, "path": path}
        own |= {"raw_path": path.encode(), "query_string": b"", "state": dict(scope.get("state", {}))}
        own["headers"] = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        reply, unread, ended = _Reply(), [{"type": "http.request", "body": body}], asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await ended.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                reply.status, reply.headers = message["status"], tuple(message.get("headers", ()))
            reply.body += message.get("body", b"")

        try:
            await self._application(own, receive, send)
        finally:
            ended.set()
        return reply


def report_faults() -> None:
    """Wraps the application that uvicorn loads. trtllm-serve has no option for middleware."""
    config = importlib.import_module("uvicorn").Config
    load = config.load

    def load_reporting(self: Any) -> None:
        load(self)
        self.loaded_app = _FaultReporter(self.loaded_app)

    config.load = load_reporting


if __name__ == "__main__":
    report_faults()
