"""`enginefleet plan`: shows the pods that a load would need, and their cost."""

import math
from collections import Counter
from collections.abc import Iterator
from http import HTTPStatus

import click
from rich.console import RenderableType
from rich.text import Text

from enginefleet.api.model import InferenceModel
from enginefleet.cli.capacity_table import basis_notes, figure, usage_table
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.explain.nodes import wanted_releases
from enginefleet.cli.output import echo_json, output_option, table_console
from enginefleet.cli.plan.gpus import PodKind, room_for
from enginefleet.cli.plan.sizing import LoadPlan, plan_load
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.views import GpuNodeView, Node
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, NODE


def _refuse_nan(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and math.isnan(value):  # it passes every comparison that FloatRange makes
        raise click.BadParameter("nan is not a number.")
    return value


@click.command()
@click.argument("name", metavar="MODEL")
@click.option(
    "--rate",
    required=True,
    type=click.FloatRange(0.001, 1_000_000_000),
    callback=_refuse_nan,
    metavar="N",
    help="The load, in requests a second.",
)
@click.option(
    "--latency-ms",
    type=click.FloatRange(1, 3_600_000),
    callback=_refuse_nan,
    metavar="M",
    help="The time within which 99% of requests should be answered. By default, the model's target.",
)
@output_option
@with_cluster
def plan(kube: Kube, namespace: str, name: str, rate: float, latency_ms: float | None, as_json: bool) -> None:
    """Show the cheapest pods that would hold a load, and their cost.

    It changes nothing, and exits 1 if no mix of GPUs holds the load.
    """
    model = read_model(kube, namespace, name)
    if latency_ms is None and model.spec.autoscaling:
        latency_ms = model.spec.autoscaling.target_latency_ms
    if latency_ms is None:
        raise click.UsageError(f"{name} has no autoscaling.targetLatencyMs, so give --latency-ms")
    if not any(entry.speed for entry in model.status.gpu_classes):
        raise click.ClickException(
            f"no GPU class has a measured speed for {name}. See `enginefleet status {name} -n {namespace}`"
        )
    found = plan_load(model, rate, latency_ms, _read_room(kube, model))
    if as_json:
        echo_json(found.to_json())
    else:
        table_console().print(*_render(found, rate), sep="\n")
    if problem := found.problem:
        raise click.ClickException(f"no mix holds this load: {problem.message} ({problem.reason})")


def _read_room(kube: Kube, model: InferenceModel) -> Counter[PodKind] | None:
    """Returns the pods that the cluster has room for, or None if the user may not read its nodes."""
    fleet = Fleet()
    try:
        gpu_nodes = {view.name: view for view in map(GpuNodeView.parse, kube.list(GPU_NODE))}
        for node in map(Node.parse, kube.list(NODE)):
            fleet.put_node(node.name, node, gpu_nodes.get(node.name))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None
    return room_for(wanted_releases(model, gpu_nodes.values()), fleet)


def _render(found: LoadPlan, rate: float) -> Iterator[RenderableType]:
    yield Text.assemble(
        (f"{found.namespace}/{found.model}", "bold"),
        f"  {figure(rate)} req/s, with a p99 within {figure(found.latency_ms)} ms",
    )
    kinds = Counter(entry.gpu_class for entry in found.mix)
    names = [
        f"{entry.gpu_class} at {entry.price_per_hour:g}" if kinds[entry.gpu_class] > 1 else entry.gpu_class
        for entry in found.mix
    ]
    if found.mix:
        yield usage_table(list(zip(names, found.mix, strict=True)), found)
    notes = [
        *basis_notes(priced=found.priced, slowdown=found.slowdown),
        *(f"{name} cannot be used: {why}" for name, why in found.unused_classes.items()),
        *found.notes,
        "All GPUs that the model may use are counted, even those that are in use."
        if found.limited_to_cluster
        else "You may not read nodes, so GPUs are taken as unlimited, without price labels.",
    ]
    yield from (Text(note, "dim") for note in notes)
