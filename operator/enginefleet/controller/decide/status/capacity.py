"""Builds `status.capacity`: the load, capacity and cost of a model's pods on each GPU class."""

from collections.abc import Sequence

from enginefleet.api.capacity import CapacityStatus, ClassUsage, GpuGroup, Usage
from enginefleet.api.model_status import FailureInfo, ModelStatus
from enginefleet.api.names import GPU_PRICE_LABEL
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.prices import price_of_label
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling.curve import QUANTILE
from enginefleet.controller.decide.scaling.state import Scaling
from enginefleet.controller.lookups import ScaledByHpa
from enginefleet.controller.views.router import ClassLoad

_POLLS_BETWEEN_WRITES = 2


def capacity_status(scaling: Scaling, workload: Workload) -> CapacityStatus | None:
    """Returns the figures. Load and latency are refreshed only now and then, since each change is a write."""
    before, options, now = workload.model.status.capacity, workload.model.spec.autoscaling, workload.context.now
    status = _current(scaling, options, workload)
    if not (status and options and scaling.load):
        return status
    if before and before.observed_at:
        is_recent = now - before.observed_at < options.poll_interval * _POLLS_BETWEEN_WRITES
        if status == before.replace(observed_at=None) or (
            is_recent and _apart_from_load(status) == _apart_from_load(before)
        ):
            return before
    return status.replace(observed_at=now)


def missed_target(scaling: Scaling, capacity: CapacityStatus | None, before: ModelStatus) -> list[FailureInfo]:
    """Returns the failure to meet the latency target, if any. Its numbers are refreshed only with the other figures."""
    if not scaling.problem:
        return []
    last = before.last_failure_info
    is_current = last and last.reason == scaling.problem.reason and capacity == before.capacity
    return [last if last and is_current else FailureInfo(**dict(scaling.problem))]


def hpa_conflict(workload: Workload) -> str | None:
    model = workload.model
    if not (model.spec.autoscaling and (names := workload.context.look_up(ScaledByHpa(model.namespace, model.name)))):
        return None
    return (
        f"the HorizontalPodAutoscaler {names[0]} scales this model too, and has no effect beside spec.autoscaling. "
        "Remove one of them"
    )


def invalid_price(scaling: Scaling, workload: Workload) -> str | None:
    nodes = scaling.gpus.placement.nodes.values() if scaling.gpus and workload.model.spec.autoscaling else ()
    for node in nodes:
        if (label := node.node.labels.get(GPU_PRICE_LABEL)) is not None and price_of_label(label) is None:
            return f"the label {GPU_PRICE_LABEL} of the node {node.name} is {label!r}, which is no price such as 0.35"
    return None


def _current(scaling: Scaling, options: Autoscaling | None, workload: Workload) -> CapacityStatus | None:
    gpus, load = scaling.gpus, scaling.load
    if not (gpus and (curves := scaling.curves or gpus.curves)):
        return None
    groups = [*gpus.groups_of(workload.available).elements()]
    classes = []
    for name, curve in sorted(curves.items()):
        own = [group for group in groups if group.classes == [name]]
        seen = load.classes.get(name, ClassLoad()) if load else None
        capacity = curve.capacity(options.target_seconds) if options else curve.max_rate
        rate = seen.answered / max(min(load.span_seconds, len(load.arrivals)), 1) if load and seen else None
        usage = _usage([gpus.price_of(group) for group in own], capacity * len(own), rate, seen)
        why = None
        if options and not capacity:
            idle = curve.idle_seconds * 1000
            why = f"an idle pod takes {idle:.4g} ms, and the target is {options.target_latency_ms} ms"
        price = gpus.price_of(GpuGroup(classes=[name]))
        classes.append(ClassUsage(**dict(usage), name=name, price_per_hour=price, not_chosen=why))

    total = _usage(
        [gpus.price_of(group) for group in groups],
        sum(entry.capacity_per_second for entry in classes),
        load.mean_rate if load else None,
        ClassLoad.total(load.classes.values()) if load else None,
    )
    labels = (node.node.labels.get(GPU_PRICE_LABEL) for node in gpus.placement.nodes.values())
    return CapacityStatus(
        **dict(total),
        classes=classes,
        priced=bool(gpus.prices.by_class) or any(price_of_label(label) is not None for label in labels),
        slowdown=scaling.record.slowdown if scaling.record and options else 1,
        rows_per_request=scaling.record.rows_per_request if scaling.record and options else 1,
        last_step=scaling.record.last_step if scaling.record else None,
    )


def _usage(prices: Sequence[float], capacity: float, rate: float | None, seen: ClassLoad | None) -> Usage:
    tail = seen.quantile_seconds(QUANTILE) if seen else None
    return Usage(
        pods=len(prices),
        capacity_per_second=_rounded(capacity),
        requests_per_second=None if rate is None else _rounded(rate),
        p99_ms=_rounded(tail * 1000) if tail else None,
        cost_per_hour=round(sum(prices), 6),
        cost_per_million_requests=_rounded(sum(prices) * 1e6 / 3600 / rate) if rate else None,
    )


def _apart_from_load(status: CapacityStatus) -> object:
    return (
        status.last_step,
        status.slowdown,
        [(c.name, c.pods, c.capacity_per_second, c.cost_per_hour) for c in status.classes],
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
