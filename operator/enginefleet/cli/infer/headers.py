"""The caller's token and the release to call, as the command sends them and as its snippets do."""

import json
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import click

RELEASE_HEADER = "enginefleet-release"
TOKEN_VARIABLE = "ENGINEFLEET_TOKEN"
HOW_TO_GIVE_A_TOKEN = f"Put your token in the variable {TOKEN_VARIABLE}, or name its file with --token-file"
PYTHON_TOKEN = f'os.environ["{TOKEN_VARIABLE}"]'
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class CallHeaders:
    """A snippet names the token's variable, and never holds the token."""

    release: str | None = None
    token: str | None = field(default=None, repr=False)

    @property
    def for_release(self) -> dict[str, str]:
        return {RELEASE_HEADER: self.release} if self.release else {}

    def to_send(self) -> dict[str, str]:
        return self.for_release | ({"Authorization": f"Bearer {self.token}"} if self.token else {})

    def for_curl(self) -> str:
        flags = [shlex.quote(f"{name}: {value}") for name, value in self.for_release.items()]
        flags += [f'"Authorization: Bearer ${TOKEN_VARIABLE}"'] if self.token else []
        return "".join(f" -H {flag}" for flag in flags)

    def for_python(self) -> str:
        """Returns the source of a dict, or nothing if there is no header."""
        entries = [f'"{name}": {json.dumps(value)}' for name, value in self.for_release.items()]
        entries += [f'"Authorization": "Bearer " + {PYTHON_TOKEN}'] if self.token else []
        return f"{{{', '.join(entries)}}}" if entries else ""


def read_token(file: Path | None) -> str | None:
    """Returns the first line of the file or else of the variable. A caller's value in the Secret may have several."""
    text = os.environ.get(TOKEN_VARIABLE, "")
    if file:
        try:
            with file.open("rb") as opened:
                content = opened.read(_MOST_BYTES)
        except OSError as error:
            raise click.ClickException(f"{file} cannot be read: {error.strerror}") from error
        text = content.decode(json.detect_encoding(content), errors="replace")  # PowerShell's `>` writes UTF-16
    token = text.removeprefix("\N{BYTE ORDER MARK}").strip().partition("\n")[0].strip()
    if (file or token) and not re.fullmatch(r"[!-~]+", token):
        raise click.ClickException(
            f"{file or TOKEN_VARIABLE} holds no token: one is visible ASCII with no spaces, and no `Bearer` before it"
        )
    return token or None
