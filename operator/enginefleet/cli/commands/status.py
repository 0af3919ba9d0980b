"""`enginefleet status`: shows each model's GPU classes, load and cost as tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from enginefleet.api.interface import Speed, SpeedBasis
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ClassStatus
from enginefleet.api.schema import Json
from enginefleet.cli.canary_table import canary_table
from enginefleet.cli.capacity_table import render_capacity
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.model_summary import notes_of, repository_rows, warnings_of
from enginefleet.cli.output import echo_json, listed, output_option, table_console
from enginefleet.cli.shared_gpu_table import shared_gpu_table
from enginefleet.cli.tuning_table import render_tuning
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import INFERENCE_MODEL

_COLOURS = {
    "Ready": "green",
    "Canary": "green",
    "Sleeping": "cyan",
    "Failed": "red",
    "Degraded": "yellow",
    "Skipped": "dim",
}
_BAR_WIDTH = 10
_BUSY_MARK = "*"


@click.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--watch", "-w", is_flag=True, help="Keep showing changes until Ctrl-C.")
@click.option("--all-namespaces", "-A", is_flag=True, help="Show the models of all namespaces.")
@click.option("--tuning", "with_trials", is_flag=True, help="Also show each GPU class's trials.")
@output_option
@with_cluster
def status(
    kube: Kube, namespace: str, name: str | None, watch: bool, all_namespaces: bool, with_trials: bool, as_json: bool
) -> None:
    """Show each model's state, engines, load and cost."""

    def read() -> list[InferenceModel]:
        if name:
            return [read_model(kube, namespace, name)]
        found = kube.list(INFERENCE_MODEL, "" if all_namespaces else namespace)
        return [InferenceModel.model_validate(raw) for raw in found]

    if as_json:
        _show_json(read, watch)
    else:
        _show_tables(read, partial(render, with_trials=with_trials), watch)


def _show_json(read: Callable[[], list[InferenceModel]], watch: bool) -> None:
    """Prints the models as JSON. With `watch`, it prints one line for each change."""
    shown = None
    while True:
        if (document := {"models": [*map(_as_json, read())]}) != shown:
            echo_json(shown := document, on_one_line=watch)
        if not watch:
            return
        time.sleep(1)


def _as_json(model: InferenceModel) -> Json:
    fields = {key: value for key, value in model.status.to_json().items() if key != "history"}
    return {"namespace": model.namespace, "name": model.name, "generation": model.metadata.generation, **fields}


def _show_tables(
    read: Callable[[], list[InferenceModel]], render: Callable[[Sequence[InferenceModel]], RenderableType], watch: bool
) -> None:
    console = table_console()
    shown = read()
    if not (watch and console.is_terminal):
        console.print(render(shown), crop=False)
    if watch:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                models = read()
                if console.is_terminal:
                    live.update(render(models), refresh=True)
                elif models != shown:
                    console.print("", render(shown := models), crop=False)
                time.sleep(1)


def render(models: Sequence[InferenceModel], *, with_trials: bool = False) -> RenderableType:
    parts = [part for model in models for part in ("", *_render_model(model), *_render_tuning(model, with_trials))]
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
        table = Table(
            "GPU CLASS", "STATE", "NODES", "BUILD", "ERROR", "LATENCY", "SPEED", "NOTE", box=None, pad_edge=False
        )
        for column in table.columns[:-1]:
            column.no_wrap = True
        for entry in model.status.gpu_classes:
            table.add_row(*_cells(entry))
        parts.append(table)
    if any(entry.speed and entry.speed.basis == SpeedBasis.BUSY_GPU for entry in model.status.gpu_classes):
        parts.append(Text(f"{_BUSY_MARK} Timed on a GPU that was serving, so perhaps too low", "dim"))
    parts += [Text(line, "dim") for line in _verification_notes(model.status.gpu_classes)]
    if model.status.capacity:
        parts += render_capacity(model.status.capacity)
    if model.status.shared_gpus:
        parts.append(shared_gpu_table(model.status.shared_gpus))
    if rows := repository_rows(model.status):
        table = Table("MODEL", "BACKEND", "VERSIONS", "NOTE", box=None, pad_edge=False)
        for line in rows:
            table.add_row(*map(Text, (line.name, line.backend, line.versions, line.note)))
        parts.append(table)
    if model.status.canary and model.status.canary.releases:
        parts.append(canary_table(model.status.canary))
    parts += [Text(note, "dim") for note in notes_of(model)]
    parts += [Text(f"Warning: {warning}", "yellow") for warning in warnings_of(model)]
    if (change := model.status.interface_change) and change.approve_command:
        parts.append(Text("Once its clients are ready, approve this change alone with:", "yellow"))
        parts.append(Text(f"  {change.approve_command}", no_wrap=True, overflow="ignore"))  # so that it can be pasted
    if failure := model.status.last_failure_info:
        parts.append(Text(f"{failure.reason}: see `enginefleet explain {model.name} -n {model.namespace}`", "yellow"))
    return parts


def _render_tuning(model: InferenceModel, with_trials: bool) -> Iterator[RenderableType]:
    yield from render_tuning(model.status.tuning or [], with_trials=with_trials)
    if with_trials and not model.status.tuning:
        is_asked = model.spec.is_searched
        yield Text("No GPU class has a search yet." if is_asked else "It has neither `tuning` nor `precision: auto`.")


def _verification_notes(classes: Sequence[ClassStatus]) -> Iterator[str]:
    """Yields how the engines were timed and checked. Classes are named only if they differ."""
    classes_by_line = defaultdict(list)
    for entry in classes:
        if entry.speed and entry.speed.shape:
            classes_by_line["Speed measured with", entry.speed.shape].append(entry.name)
        if entry.compared_with:
            inputs = {True: " (on real samples)", False: " (on no real samples)", None: ""}[entry.real_samples]
            classes_by_line["Compared with", entry.compared_with + inputs].append(entry.name)
        if entry.cosine is not None or entry.top_class_agreement is not None:
            classes_by_line["Loss", str(entry.loss)].append(entry.name)
        if entry.not_checked:
            classes_by_line["Not checked", entry.not_checked].append(entry.name)
    verified = set().union(*classes_by_line.values())
    for (label, text), names in classes_by_line.items():
        yield f"{label}: {text}" if len(names) == len(verified) else f"{label}, on {listed(names)}: {text}"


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
        Text(_speed(entry.speed) if entry.speed else ""),
        Text(entry.reason or (entry.message or "")[:60] or (f"runtime {entry.runtime}" if entry.runtime else "")),
    ]


def _speed(speed: Speed) -> str:
    return f"{speed.requests_per_second:g} req/s{_BUSY_MARK * (speed.basis == SpeedBasis.BUSY_GPU)}"
