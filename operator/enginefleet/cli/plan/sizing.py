"""Finds the cheapest mix for a load, with the operator's own curves and search."""

from collections import Counter
from collections.abc import Iterator, Mapping

from enginefleet.api.capacity import CapacityStatus, Usage
from enginefleet.api.model import InferenceModel
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.spec.router import MAX_ROUTED_PODS
from enginefleet.cli.capacity_table import figure
from enginefleet.cli.plan.gpus import PodKind
from enginefleet.controller.decide.common.prices import Prices
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.mix import Supply, cheapest_mix
from enginefleet.controller.decide.scaling.policy import HEADROOM
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS

_WHOLE_GPUS = (
    "The model shares GPUs, but this plan gives each pod a whole GPU. Beside busy neighbours, a pod holds less."
)


class PlannedPods(Usage):
    """The pods on one GPU class at one price."""

    gpu_class: str
    price_per_hour: float


class LoadPlan(Usage):
    """The mix for a load, with its totals. Its fields are the command's JSON output."""

    namespace: str
    model: str
    latency_ms: float
    mix: list[PlannedPods]
    unused_classes: dict[str, str]
    """The classes that no mix could have, each with the cause."""
    priced: bool
    slowdown: float
    limited_to_cluster: bool
    notes: list[str] = []
    problem: Problem | None = None
    """Why no mix holds the load. `mix` is then the one that holds most."""


def plan_load(model: InferenceModel, rate: float, latency_ms: float, room: Mapping[PodKind, int] | None) -> LoadPlan:
    """Plans for a model with at least one speed. Without `room`, each class has any number of GPUs."""
    known, limits = model.status.capacity or CapacityStatus(), model.spec.autoscaling
    least, most = (limits.min_replicas, limits.max_replicas) if limits else (1, MAX_ROUTED_PODS)
    streams = FORMATS[model.spec.model_format.name].has_many_streams
    speeds = {entry.name: entry.speed for entry in model.status.gpu_classes if entry.speed}
    curves = {
        name: Curve.of(speed, streams=streams).with_rows(known.rows_per_request).slowed(known.slowdown)
        for name, speed in speeds.items()
    }
    routers = model.spec.router_settings.replicas
    capacities = {name: curve.pooled(rate, routers).capacity(latency_ms / 1000) for name, curve in curves.items()}
    unlimited = {PodKind(name): MAX_ROUTED_PODS + 1 for name in curves}
    supplies = list(_supplies(model, known, capacities, unlimited if room is None else room))

    counts = cheapest_mix(supplies, rate * HEADROOM, least, most)
    held = _held_by(counts, supplies)
    busy = min(rate / held, 1) if held else 0
    mix = [
        PlannedPods(
            gpu_class=supply.key.gpu_class,
            price_per_hour=supply.price,
            **dict(_usage(pods, pods * supply.capacity, pods * supply.price, busy)),
        )
        for supply in supplies
        if (pods := counts[supply.key])
    ]
    plan = LoadPlan(
        **dict(_usage(counts.total(), held, sum(entry.cost_per_hour for entry in mix), busy)),
        namespace=model.namespace,
        model=model.name,
        latency_ms=latency_ms,
        mix=mix,
        unused_classes=dict(_unused_classes(model, curves, capacities, supplies)),
        priced=known.priced or any(kind.price is not None for kind in room or ()),
        slowdown=known.slowdown,
        limited_to_cluster=room is not None,
        notes=[_WHOLE_GPUS] if model.spec.shares_gpus else [],
    )
    if not any(capacities.values()):
        message = f"no GPU class answers within {figure(latency_ms)} ms, even when idle"
        return plan.replace(problem=Problem.of(Reason.TOO_SLOW_FOR_TARGET, message, Stage.SCALE))
    if held < rate:
        return plan.replace(problem=_why_too_few(supplies, rate, held, most))
    return plan.replace(notes=[*plan.notes, *_shortfalls(plan, rate, least)])


def _supplies(
    model: InferenceModel, known: CapacityStatus, capacities: Mapping[str, float], room: Mapping[PodKind, int]
) -> Iterator[Supply[PodKind]]:
    prices = Prices({entry.name: entry.price_per_hour for entry in known.classes})
    preferred = model.spec.accelerator_selector.preferred_classes
    for kind in sorted(room, key=str):
        name = kind.gpu_class
        if capacities.get(name):
            price = prices.of(name) if kind.price is None else kind.price
            rank = preferred.index(name) if name in preferred else len(preferred)
            yield Supply(kind, capacities[name], price, free=room[kind], rank=rank)


def _usage(pods: int, capacity: float, cost: float, busy: float) -> Usage:
    """Returns the figures of pods whose load is the share `busy` of their capacity."""
    rate = capacity * busy
    return Usage(
        pods=pods,
        capacity_per_second=capacity,
        requests_per_second=rate,
        cost_per_hour=cost,
        cost_per_million_requests=cost / (rate * 3600) * 1e6 if rate else None,
    )


def _unused_classes(
    model: InferenceModel, curves: Mapping[str, Curve], capacities: Mapping[str, float], supplies: list[Supply[PodKind]]
) -> Iterator[tuple[str, str]]:
    for entry in model.status.gpu_classes:
        if entry.name not in curves:
            yield entry.name, f"it has no measured speed ({entry.reason or entry.state})"
        elif not capacities[entry.name]:
            yield entry.name, f"a request takes {figure(curves[entry.name].idle_seconds * 1000)} ms even on an idle pod"
        elif not any(supply.key.gpu_class == entry.name for supply in supplies):
            yield entry.name, "none of its nodes can take a pod"


def _held_by(counts: Counter[PodKind], supplies: list[Supply[PodKind]]) -> float:
    return sum(counts[supply.key] * supply.capacity for supply in supplies)


def _why_too_few(supplies: list[Supply[PodKind]], rate: float, held: float, most: int) -> Problem:
    if sum(supply.free for supply in supplies) <= most:
        message = f"all GPUs that the model may use hold only {figure(held)} req/s"
        return Problem.of(Reason.NO_GPU_FOR_LOAD, message, Stage.SCALE)
    message = f"the model may have {most} pod{'s' * (most > 1)}, for {figure(held)} req/s at most"
    larger = cheapest_mix(supplies, rate * HEADROOM, 1, MAX_ROUTED_PODS)
    if _held_by(larger, supplies) >= rate:
        message += f"; the cheapest mix needs maxReplicas: {larger.total()}"
    return Problem.of(Reason.MAX_REPLICAS_REACHED, message, Stage.SCALE)


def _shortfalls(plan: LoadPlan, rate: float, least: int) -> Iterator[str]:
    if plan.capacity_per_second < rate * HEADROOM:
        yield f"No mix has the {HEADROOM - 1:.0%} to spare that autoscaling aims for."
    if plan.pods < least:
        yield f"The GPUs have room for fewer pods than minReplicas, which is {least}."
