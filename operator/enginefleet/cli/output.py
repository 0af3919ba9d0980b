"""`--output json`, for programs."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def output_option(command: _Command) -> _Command:
    """Passes `as_json` to the command."""
    return click.option(
        "--output",
        "-o",
        "as_json",
        type=click.Choice(["text", "json"]),
        default="text",
        callback=lambda _context, _option, chosen: chosen == "json",
        help="Text for people, or JSON for programs.",
    )(command)


def echo_json(document: object, *, on_one_line: bool = False) -> None:
    click.echo(json.dumps(document, indent=None if on_one_line else 2, allow_nan=False))
