"""`enginefleet status`: each model's GPU classes as a table."""

import time
from collections.abc import Sequence

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ClassStatus
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import INFERENCE_MODEL

_COLOURS = {"Ready": "green", "Failed": "red", "Degraded": "yellow", "Skipped": "dim"}
_BAR_WIDTH = 10


@click.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--watch", "-w", is_flag=True, help="Keep showing changes until Ctrl-C.")
@click.option("--all-namespaces", "-A", is_flag=True)
@with_cluster
def status(kube: Kube, namespace: str, name: str | None, watch: bool, all_namespaces: bool) -> None:
    """Show how far each GPU class has got with a model."""

    def read() -> list[InferenceModel]:
        if name:
            return [read_model(kube, namespace, name)]
        found = kube.list(INFERENCE_MODEL, "" if all_namespaces else namespace)
        return [InferenceModel.model_validate(raw) for raw in found]

    console = Console()
    if not console.is_terminal:
        console.width = 160
    shown = read()
    if not (watch and console.is_terminal):
        console.print(render(shown))
    if watch:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                models = read()
                if console.is_terminal:
                    live.update(render(models), refresh=True)
                elif models != shown:
                    console.print("", render(shown := models))
                time.sleep(1)


def render(models: Sequence[InferenceModel]) -> RenderableType:
    parts = [part for model in models for part in ("", *_render_model(model))]
    return Group(*parts[1:]) if parts else "No models found."


def _render_model(model: InferenceModel) -> list[RenderableType]:
    ready, state = model.status.condition("Ready"), str(model.status.state or "Pending")
    headline = Text.assemble(
        (f"{model.namespace}/{model.name}", "bold"),
        "  ",
        (state, _COLOURS.get(state, "")),
        f"  {ready.message if ready else 'the operator has not seen it yet'}",
    )
    parts: list[RenderableType] = [headline]
    if model.status.gpu_classes:
        table = Table("GPU CLASS", "STATE", "NODES", "BUILD", "ERROR", "LATENCY", "NOTE", box=None, pad_edge=False)
        for column in table.columns[:-1]:
            column.no_wrap = True
        for entry in model.status.gpu_classes:
            table.add_row(*_cells(entry))
        parts.append(table)
    if count := model.status.placeholders:
        parts.append(Text(f"Placeholder pods ask an autoscaler for room for {count} more", "dim"))
    if failure := model.status.last_failure_info:
        parts.append(Text(f"{failure.reason}: see `enginefleet explain {model.name} -n {model.namespace}`", "yellow"))
    return parts


def _cells(entry: ClassStatus) -> list[Text]:
    build = "" if entry.build_seconds is None else f"{entry.build_seconds:g} s"
    if entry.progress is not None:
        done = entry.progress * _BAR_WIDTH // 100
        build = f"{'#' * done:.<{_BAR_WIDTH}} {entry.progress}%"
    return [
        Text(entry.name),
        Text(entry.state, _COLOURS.get(entry.state, "")),
        Text(f"{entry.copies.available}/{entry.copies.total}"),
        Text(build),
        Text("" if entry.relative_error is None else f"{entry.relative_error:.1e}"),
        Text("" if entry.latency_milliseconds is None else f"{entry.latency_milliseconds:g} ms"),
        Text(entry.reason or (entry.message or "")[:60]),
    ]
