"""Chooses how a model is scaled: to its latency target, to its preferred classes, or by the scheduler alone."""

from collections.abc import Mapping

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History, Release
from enginefleet.api.phases import Phase, needs_old_pods, phase_of
from enginefleet.controller.decide.common.prices import Prices
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.scaling.autoscaler import autoscale
from enginefleet.controller.decide.scaling.preference import prefer
from enginefleet.controller.decide.scaling.state import Scaling
from enginefleet.controller.decide.scaling.supply import Gpus
from enginefleet.controller.decide.traffic.routers import Routers


def wanted_replicas(model: InferenceModel, history: History) -> int:
    """Returns how many pods the model should have while it is awake. Everything else asks `Workload`."""
    if not model.spec.replicas:
        return 0
    return (history.scaling.replicas if history.scaling else model.spec.least_replicas) + history.is_moving


def plan_scaling(
    history: History,
    target: Release | None,
    placements: Mapping[str, Placement],
    prices: Prices,
    routers: Routers,
    workload: Workload,
) -> Scaling:
    """Plans the mix. A canary's pods are no part of it, since the other pods must do without them at any moment."""
    spec, is_canary = workload.model.spec, phase_of(history) is Phase.CANARY
    old = history.last_good_before if needs_old_pods(history) else None
    release = old if is_canary and old else history.deployed or target
    if not release:
        return Scaling()
    gpus = Gpus(placements[release.id], prices)
    outgoing = Gpus(placements[old.id], prices) if old and not is_canary else None
    own = workload if outgoing else workload.of(release)
    if spec.replicas and spec.autoscaling:
        return autoscale(spec.autoscaling, history, gpus, outgoing, routers, own)
    if spec.replicas and release.preferred_classes:
        return prefer(history, gpus, own, is_replacing=bool(outgoing))
    return Scaling(gpus=gpus)
