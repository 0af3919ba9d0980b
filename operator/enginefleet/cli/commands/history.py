"""`enginefleet history`: lists a model's last releases."""

from collections.abc import Sequence

import click
from rich.table import Table
from rich.text import Text

from enginefleet.api.releases import ReleaseRecord
from enginefleet.cli.capacity_table import figure
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.output import echo_json, output_option, table_console
from enginefleet.kube.client import Kube

_DIGEST_DIGITS = 12


@click.command()
@click.argument("name", metavar="MODEL")
@output_option
@with_cluster
def history(kube: Kube, namespace: str, name: str, as_json: bool) -> None:
    """List a model's last ten releases, the newest first."""
    records = read_model(kube, namespace, name).status.releases
    if as_json:
        echo_json({"namespace": namespace, "name": name, "releases": [record.to_json() for record in records]})
    elif records:
        table_console().print(render(records))
    else:
        click.echo(f"{name} has no release yet. See `enginefleet status {name} -n {namespace}`")


def render(records: Sequence[ReleaseRecord]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("RELEASE", "WHEN (UTC)", "OUTCOME", "ERROR", "SPEED", "SOURCE", "CHANGES"):
        table.add_column(title, overflow="fold", no_wrap=title == "RELEASE")
    for record in records:
        difference = record.canary_difference
        cells = (
            [record.name],
            [f"{record.time:%Y-%m-%d %H:%M}" if record.time else ""],
            [record.outcome, record.reason, None if difference is None else f"differs by {difference:.2g}"],
            ["" if record.relative_error is None else f"{record.relative_error:.1e}"],
            [f"{name} {figure(speed)}/s" for name, speed in (record.requests_per_second or {}).items()],
            [record.storage_uri, record.digest[:_DIGEST_DIGITS] + ", on nodes" * record.on_nodes],
            record.changes,
        )
        table.add_row(*(Text("\n".join(filter(None, lines))) for lines in cells))
    return table
