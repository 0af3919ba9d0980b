"""Ask the OpenAI server for text, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import requests

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.triton.server import TritonError

_MAX_CONCURRENCY = 1024


class OpenAiGenerator:
    def __init__(self, port: int, name: str) -> None:
        self._url, self._name = f"http://127.0.0.1:{port}", name

    def check_closed(self) -> None:
        """A release of the server that no longer runs under uvicorn would otherwise serve every route."""
        if (status := self._send("GET", "update_weights").status_code) != HTTPStatus.FORBIDDEN:
            message = f"this trtllm-serve's administrative routes cannot be closed: /update_weights answers {status}"
            raise Failure(Reason.RUNTIME_BROKEN, message)

    def generate(self, prompt: str, tokens: int, copies: int = 1) -> list[str]:
        def once(_: int) -> str:
            return str(self._ask("completions", tokens, prompt=prompt, min_tokens=tokens)["text"])

        with ThreadPoolExecutor(min(copies, _MAX_CONCURRENCY)) as pool:
            return list(pool.map(once, range(copies)))

    def complete(self, prompt: str, tokens: int) -> str:
        return str(self._ask("completions", tokens, prompt=prompt)["text"])

    def chat(self, message: str, tokens: int) -> str:
        choice = self._ask("chat/completions", tokens, messages=[{"role": "user", "content": message}])
        return str(choice["message"]["content"] or "")

    def _ask(self, path: str, tokens: int, **fields: object) -> Any:
        request = {"model": self._name, "max_tokens": tokens, "temperature": 0, **fields}
        reply = self._send("POST", f"v1/{path}", request)
        if not reply.ok:
            raise TritonError(f"the server answered {reply.status_code}: {_message(reply)[:500]}")
        return reply.json()["choices"][0]

    def _send(self, method: str, path: str, body: object = None) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # a proxy is for the world outside
            try:
                return session.request(method, f"{self._url}/{path}", json=body)
            except requests.ConnectionError as error:
                raise TritonError(f"the server dropped a request: {error}") from error


def _message(reply: requests.Response) -> str:
    """Without the JSON around it, whose `BadRequestError` would pass for a client's mistake: the client is us."""
    try:
        return str(reply.json()["message"])
    except (ValueError, LookupError, TypeError):
        return reply.text
