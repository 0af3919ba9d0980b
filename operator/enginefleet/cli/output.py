"""Output helpers that the commands share."""

import json
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click
from rich.console import Console

_Command = TypeVar("_Command", bound=Callable[..., Any])
_NAMES_SHOWN = 5
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


def output_option(command: _Command) -> _Command:
    """Adds --output to a command, and passes it `as_json`."""
    return click.option(
        "--output",
        "-o",
        "as_json",
        type=click.Choice(["text", "json"]),
        default="text",
        show_default=True,
        callback=lambda _context, _option, chosen: chosen == "json",
        help="The output format.",
    )(command)


def echo_json(document: object, *, on_one_line: bool = False) -> None:
    click.echo(json.dumps(document, indent=None if on_one_line else 2, allow_nan=False))


def table_console() -> Console:
    """Returns a console that is wide enough not to wrap a table's rows in a pipe."""
    console = Console()
    if not console.is_terminal:
        console.width = 160
    return console


def listed(names: Sequence[str]) -> str:
    """Joins the first few names, and counts the rest."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def wrapped(start: str, text: str, indent: int = 4) -> str:
    """Wraps a paragraph. A command in backticks stays on one line, so that it can be pasted."""
    unbreakable = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", _NO_BREAK_SPACE), text)
    return textwrap.fill(
        unbreakable,
        100,
        initial_indent=start,
        subsequent_indent=" " * indent,
        break_on_hyphens=False,
        break_long_words=False,
    ).replace(_NO_BREAK_SPACE, " ")
