"""`enginefleet infer`: sends one request through a port-forward, and shows how to send it from a program."""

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
    timeout: int,
    as_json: bool,
) -> None:
    """Send a model one request.

    It also prints the same call for curl and Python. With a model that speaks OpenAI's API, it starts a chat.
    """
    from enginefleet.cli.infer.client import InferOptions, call_model

    call_model(kube, namespace, name, InferOptions(input_file, repository_model, messages), timeout, as_json)
