"""Observes an autoscaled model: what its pods hold on each GPU, corrected by live traffic, and what they must hold."""

from dataclasses import dataclass, replace

from enginefleet.api.capacity import ScalingRecord
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling import steps
from enginefleet.controller.decide.scaling.bursts import with_bursts
from enginefleet.controller.decide.scaling.correction import corrected, weigh, with_rows, with_usual_rate
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.load import peak_rate, present_rate, with_backlog, with_memory
from enginefleet.controller.decide.scaling.policy import Demand, Supplies, capacity_of
from enginefleet.controller.decide.scaling.supply import Gpus, capacities_at
from enginefleet.controller.views.router import RouterLoad

_WINDOWS_AVOIDED = 2


@dataclass(frozen=True)
class Observation:
    record: ScalingRecord
    """The last record, with all that has been learned since."""
    gpus: Gpus
    curves: dict[str, Curve]
    capacities: dict[str, float]
    supplies: Supplies
    load: RouterLoad | None
    is_beyond_help: bool = False
    """Whether requests miss the target for another cause than a lack of pods."""

    @property
    def rate(self) -> float:
        return present_rate(self.load.arrivals, self.load.span_seconds, self.load.queued) if self.load else 0

    @property
    def peak(self) -> float:
        return peak_rate(self.load.arrivals, self.load.span_seconds) if self.load else 0

    def ready_capacity(self, own: Workload) -> float:
        return capacity_of(self.gpus.groups_of(own.available), self.supplies)

    def demand(self, own: Workload, *, may_shrink: bool) -> Demand:
        if not self.load:
            return Demand()
        now = with_backlog(self.rate, self.load.queued, self.ready_capacity(own), steps.start_seconds(own))
        peak = with_memory(self.peak, self.record.outgrown, self.load.span_seconds)
        peak = max(peak, self.record.outgrown) if self.record.burst_at else peak
        # Pods that do not serve stay in the mix, so others must make up for them. Where most fail, more would too.
        lost = steps.lost_pods(own)
        unusable = capacity_of(self.gpus.groups_of(lost), self.supplies) if len(lost) <= len(own.available) else 0
        return Demand(now and now + unusable, (peak and peak + unusable) if may_shrink else None)


def observe(
    options: Autoscaling,
    record: ScalingRecord,
    gpus: Gpus,
    outgoing: Gpus | None,
    load: RouterLoad | None,
    own: Workload,
) -> Observation:
    record = with_rows(steps.with_avoided(record, gpus, own, options.window * _WINDOWS_AVOIDED), load)
    record, routers = with_usual_rate(record, load), own.model.spec.router_settings.replicas
    record = with_bursts(record, load, options.window, own.context.now)
    gpus = replace(gpus, avoided=record.avoided)
    measured = {name: curve.with_rows(record.rows_per_request) for name, curve in _slowest(gpus, outgoing).items()}
    measured = gpus.beside_neighbours(measured, own.placed) if own.is_on_shared_gpus else measured
    obtainable = {name for group in gpus.free + gpus.groups_of(own.placed) for name in group.classes}

    def by(record: ScalingRecord) -> Observation:
        curves = {
            name: curve.slowed(record.slowdown).pooled(record.usual_rate, routers) for name, curve in measured.items()
        }
        capacities = capacities_at(options.target_seconds, curves, obtainable)
        return Observation(record, gpus, curves, capacities, gpus.supplies(capacities, own.placed), load)

    seen = by(record)
    changes = [*(pod.ready_at for pod in own.available), record.last_step.time if record.last_step else None]
    is_settled = all(own.context.now - change >= options.window for change in changes if change)
    capacity = seen.ready_capacity(own)
    if not (load and (evidence := weigh(load, measured, options.target_seconds, capacity, is_settled=is_settled))):
        return seen
    record = corrected(record, evidence, options.window, own.context)
    return replace(by(record), is_beyond_help=evidence.is_beyond_help(record))


def _slowest(gpus: Gpus, outgoing: Gpus | None) -> dict[str, Curve]:
    """Returns each class's curve. In a rollout, it is that of the slower release."""
    both = [*gpus.curves.items(), *(outgoing.curves.items() if outgoing else ())]
    return dict(sorted(both, key=lambda entry: -entry[1].max_rate))
