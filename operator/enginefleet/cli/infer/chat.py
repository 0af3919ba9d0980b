"""Chats with a model that speaks OpenAI's API, and shows how a program would call it."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from http.client import HTTPResponse

import click

from enginefleet.api.schema import Json
from enginefleet.cli.infer.connection import Connection, describe_origin
from enginefleet.cli.infer.headers import PYTHON_TOKEN, CallHeaders
from enginefleet.cli.output import echo_json

_GREETING = "Hello! Who are you?"
_MOST_TOKENS = 256
_DATA, _END = b"data: ", b"[DONE]"


def chat(connection: Connection, messages: Sequence[str], report: Json, as_json: bool) -> None:
    """Runs the chat. For a checkpoint without a chat template, each message is a separate completion."""
    model, port = connection.model, connection.target.service_port
    has_template = bool(model.status.interface and model.status.interface.chat)
    path = "/v1/chat/completions" if has_template else "/v1/completions"
    is_typed = not (messages or as_json) and sys.stdin.isatty()
    history: list[Json] = []
    for text in _typed() if is_typed else messages or [_GREETING]:
        history.append({"role": "user", "content": text})
        request = {"model": model.name, **({"messages": history} if has_template else {"prompt": text})}
        if not (as_json or is_typed):
            click.echo(f"you: {text}")
        click.echo("" if as_json else f"{model.name}: ", nl=False)
        body = json.dumps(request | {"max_tokens": _MOST_TOKENS, "stream": True}).encode()
        answer = ""
        with connection.post(path, body, {"Content-Type": "application/json"}) as response:
            for piece in _pieces(response):
                answer += piece
                click.echo("" if as_json else piece, nl=False)
        click.echo(nl=not as_json)
        origin = connection.origin(response)
        if not as_json and origin["release"] != report.get("release"):  # a canary may take over in mid-chat
            click.echo(describe_origin(origin))
        report = report | origin
        history.append({"role": "assistant", "content": answer})
    calls = _calls(model.name, f"http://localhost:{port}", path, has_template, connection.headers)
    if as_json:
        echo_json(report | calls | {"messages": history})
        return
    for heading, text in (
        ("To call it yourself, keep this running in another terminal:", report["portForward"]),
        ("Then, with curl:", calls["curl"]),
        ("Or in Python, after `pip install openai`:", calls["python"]),
    ):
        click.echo(f"\n{click.style(heading, bold=True)}\n{text}")
    click.echo(f"\nPods of its namespace, and of access.from, need no port-forward: the base URL is {report['url']}")


def _typed() -> Iterator[str]:
    """Prompts for messages until an empty line."""
    click.echo("An empty line ends the chat.")
    while line := click.prompt("you", default="", show_default=False).strip():
        yield line


def _pieces(response: HTTPResponse) -> Iterator[str]:
    """Yields the text of a streamed answer as it arrives."""
    for data in (line.removeprefix(_DATA).strip() for line in response if line.startswith(_DATA)):
        if data == _END:
            return
        for choice in json.loads(data).get("choices", []):
            yield choice.get("text") or choice.get("delta", {}).get("content") or ""
    raise click.ClickException("the answer broke off before its end")


def _calls(name: str, host: str, path: str, has_template: bool, headers: CallHeaders) -> Json:
    """Returns the same request as a curl command and as a Python program."""
    field, value = ("messages", [{"role": "user", "content": _GREETING}]) if has_template else ("prompt", _GREETING)
    body = shlex.quote(json.dumps({"model": name, field: value}))
    api, text = ("chat.completions", "message.content") if has_template else ("completions", "text")
    key = PYTHON_TOKEN if headers.token else '"unused"'
    more = f", default_headers={json.dumps(headers.for_release)}" if headers.release else ""
    python = [
        *["import os"] * bool(headers.token),
        "from openai import OpenAI",
        "",
        f'client = OpenAI(base_url="{host}/v1", api_key={key}{more})',
        f'answer = client.{api}.create(model="{name}", {field}={json.dumps(value)})',
        f"print(answer.choices[0].{text})",
    ]
    curl = f"curl -sS --fail-with-body {host}{path}{headers.for_curl()} -H 'Content-Type: application/json' -d {body}"
    return {"curl": curl, "python": "\n".join(python)}
