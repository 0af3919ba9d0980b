"""Calls `trtllm-serve` on loopback to generate text."""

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
        """Refuses a server whose administrative routes are open.

        They are closed by a hook in uvicorn, so a release that used another web server would serve every route.
        """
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
        response = self._send("POST", f"v1/{path}", request)
        if not response.ok:
            raise TritonError(f"the server answered {response.status_code}: {_message(response)[:500]}")
        return response.json()["choices"][0]

    def _send(self, method: str, path: str, body: object = None) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # never send loopback requests to a proxy
            try:
                return session.request(method, f"{self._url}/{path}", json=body)
            except requests.ConnectionError as error:
                raise TritonError(f"the server dropped a request: {error}") from error


def _message(response: requests.Response) -> str:
    """Returns an error's message without the JSON around it.

    That JSON says `BadRequestError`, which would be diagnosed as a client's mistake although the request is our own.
    """
    try:
        return str(response.json()["message"])
    except (ValueError, LookupError, TypeError):
        return response.text
