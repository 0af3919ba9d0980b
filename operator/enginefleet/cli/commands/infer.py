"""`enginefleet infer`: one request through a port-forward, and how to send it from a program."""

from collections.abc import Sequence
from pathlib import Path

import click

from enginefleet.cli.cluster import with_cluster
from enginefleet.cli.output import output_option
from enginefleet.kube.client import Kube


@click.command()
@click.argument("name", metavar="MODEL")
@click.option(
    "--input",
    "input_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help='Your own inputs by name: JSON such as {"x": [[1, 2, 3]]}, a request in Triton\'s JSON, or an .npz file.',
)
@click.option("--model", "member", help="For a repository, the model to call. By default, the one at `status.url`.")
@click.option(
    "--message",
    "-m",
    "messages",
    multiple=True,
    help="What to say in a chat, once for each turn. By default, what you type.",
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
    member: str | None,
    messages: Sequence[str],
    timeout: int,
    as_json: bool,
) -> None:
    """Send a model one request, and print a curl and a Python call that do the same.

    With a model that speaks OpenAI's API, this holds a chat.
    """
    from enginefleet.cli.infer.client import InferOptions, call_model

    call_model(kube, namespace, name, InferOptions(input_file, member, messages), timeout, as_json)
