"""`enginefleet infer`: one request through a port-forward, and how to send it from a program."""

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
    "--timeout",
    type=click.IntRange(1, 86400),
    default=600,
    show_default=True,
    help="Seconds to wait for the answer. A model that sleeps must start a pod first.",
)
@output_option
@with_cluster
def infer(
    kube: Kube, namespace: str, name: str, input_file: Path | None, member: str | None, timeout: int, as_json: bool
) -> None:
    """Send a model one request, and print a curl and a Python call that do the same."""
    from enginefleet.cli.call.exchange import exchange

    exchange(kube, namespace, name, input_file, timeout, as_json, member)
