"""`enginefleet infer`: sends one request through a port-forward, and shows how to send it from a program."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from enginefleet.cli.cluster import with_cluster
from enginefleet.cli.output import output_option
from enginefleet.kube.client import Kube


def _release_name(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[A-Za-z0-9_.-]{1,63}", name):
        raise click.BadParameter("it must be a release's name, as `enginefleet history` lists them")
    return name


@click.command()
@click.argument("name", metavar="MODEL")
@click.option(
    "--input",
    "input_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help='Your own inputs by name: JSON such as {"x": [[1, 2, 3]]}, a request in Triton\'s JSON, or an .npz file.',
)
@click.option(
    "--model", "repository_model", help="For a repository, the model to call. By default, the one at `status.url`."
)
@click.option(
    "--message",
    "-m",
    "messages",
    multiple=True,
    help="A chat message. Repeat it for each turn. Without it, you are prompted.",
)
@click.option(
    "--release",
    callback=_release_name,
    help="The release that must answer, such as a canary with no share of the requests.",
)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with your token, for a model that takes one. By default, the variable ENGINEFLEET_TOKEN has it.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=600,
    show_default=True,
    help="Seconds to wait for the answer. A model that sleeps must start a pod first.",
)
@output_option
@with_cluster
def infer(
    kube: Kube,
    namespace: str,
    name: str,
    input_file: Path | None,
    repository_model: str | None,
    messages: Sequence[str],
    release: str | None,
    token_file: Path | None,
    timeout: int,
    as_json: bool,
) -> None:
    """Send a model one request.

    It also prints the same call for curl and Python. With a model that speaks OpenAI's API, it starts a chat.
    """
    from enginefleet.cli.infer.client import InferOptions, call_model

    options = InferOptions(input_file, repository_model, messages, release, token_file)
    call_model(kube, namespace, name, options, timeout, as_json)
