"""Plans one model: its source, placement, scaling, rollout, sharing, traffic, objects and status."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, History, ModelState, ModelStatus
from enginefleet.api.problem import Problem
from enginefleet.api.tokens import Tokens
from enginefleet.controller.decide.common.prices import Prices
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.objects import desired
from enginefleet.controller.decide.objects.fetching import plan_fetch
from enginefleet.controller.decide.objects.resource_requests import with_requests
from enginefleet.controller.decide.objects.source_check import plan_source_check
from enginefleet.controller.decide.placement.node_requirements import node_requirements, stranded_pods
from enginefleet.controller.decide.placement.parts import place_parts
from enginefleet.controller.decide.placement.placeholders import plan_placeholders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.releases.standby import plan_standby
from enginefleet.controller.decide.rollout import canary
from enginefleet.controller.decide.rollout.making_room.idle_models import room_from_idle_models
from enginefleet.controller.decide.rollout.making_room.plan import PodPlan
from enginefleet.controller.decide.rollout.plan import plan_rollout
from enginefleet.controller.decide.rollout.restarts import record_restart, requested_restarts
from enginefleet.controller.decide.rollout.sleep import as_sleeper, sleep_or_wake
from enginefleet.controller.decide.rollout.suspension import settings_in_force, with_settings
from enginefleet.controller.decide.rollout.target import Target, choose_target
from enginefleet.controller.decide.scaling.deployments import Spread, spread_pods
from enginefleet.controller.decide.scaling.plan import plan_scaling, wanted_replicas
from enginefleet.controller.decide.sharing.load import with_load
from enginefleet.controller.decide.sharing.moves import plan_move
from enginefleet.controller.decide.sharing.steering import steer
from enginefleet.controller.decide.source.state import SourceState, observe_source
from enginefleet.controller.decide.source.tokens import with_tokens
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.controller.decide.status.summary import summarise
from enginefleet.controller.decide.traffic.plan import TrafficPlan, is_unrouted, plan_traffic
from enginefleet.controller.decide.traffic.routers import Routers, is_about_routers
from enginefleet.controller.decide.tuning.plan import plan_tuning
from enginefleet.controller.lookups import Lookup
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.snapshot import ModelSnapshot, NodeRequirements, Sleeper
from enginefleet.controller.views import Pod


@dataclass(frozen=True)
class ModelPlan:
    """Everything that one model should have. `writes.py` turns it into writes to the API server."""

    model: InferenceModel
    status: ModelStatus
    tokens: Tokens
    failures: Sequence[FailureInfo]
    wanted_replicas: int
    placements: Sequence[Placement]
    """The target's placement first, and then those of the releases that serve or may have to again."""
    standby: Sequence[Placement]
    """The previous release, while it is being copied to further nodes."""
    requirements: Mapping[str, NodeRequirements]
    """What each node of a placement must hold, by node name."""
    revisions: frozenset[str]
    """The revisions whose files those nodes keep."""
    objects: Sequence[Desired]
    pod_plan: PodPlan
    spread: Spread
    traffic: TrafficPlan
    restarts: Mapping[str, tuple[str, str | None]]
    """The `kubectl rollout restart`s to undo, as `requested_restarts` returns them."""
    unwanted_pods: Sequence[Pod]
    ungated_pods: Sequence[tuple[Pod, str | None]]
    """The pods that share a GPU and may now be scheduled, each with the node that it should prefer."""
    sleeper: Sleeper | None
    next_run: datetime | None
    used_lookups: Collection[Lookup[Any]]
    pending_lookups: Collection[Lookup[Any]]
    """The lookups that have no result yet. While there are any, the plan is provisional."""


def plan_model(snapshot: ModelSnapshot) -> ModelPlan:
    """Decides everything about one model from a snapshot of the cluster. It writes nothing and reads no clock."""
    # Observe the settings in force, the model's pods and its routers.
    settings = settings_in_force(snapshot.model)
    snapshot = replace(snapshot, model=with_settings(snapshot.model, settings))
    model, context = snapshot.model, PlanContext(snapshot.now, snapshot.lookup_results)
    routers = Routers.observe(snapshot, context)
    workload = Workload.observe(snapshot, context, wanted_replicas(model, model.status.history))
    snapshot = _without_router_refusals(snapshot)
    history = record_restart(model.status.history, workload).replace(settings=settings)

    # Work out which release the spec asks for.
    source = observe_source(snapshot)
    target = choose_target(model, history, source.current, snapshot.settings)
    target = _fitted_to_cluster(target, source, history, routers, workload, snapshot)

    # Apply a canary's new share, and put the model to sleep or wake it.
    history = canary.follow_spec(history, target.release, workload)
    history = sleep_or_wake(history, routers, snapshot.sleepers, workload)

    # On shared GPUs, work out the pods' load, and whether one must move.
    workload = with_load(workload.with_history(history), routers, snapshot.fleet)
    history = plan_move(history, workload, snapshot)
    workload = replace(workload.with_history(history), wanted_replicas=wanted_replicas(model, history))

    # Choose the nodes that hold each release.
    releases = {release.id: release for release in (target.release, *history.releases) if release}
    by_release = {key: place_parts(release, snapshot, history, workload) for key, release in releases.items()}
    placements = [part for placement in by_release.values() for part in placement.parts]

    # Choose the number of pods, and their GPUs.
    scaling = plan_scaling(history, target.release, by_release, Prices(snapshot.settings.gpu_prices), routers, workload)
    history = history.replace(scaling=scaling.record)
    workload = replace(workload, wanted_replicas=wanted_replicas(model, history))

    # Move the rollout and the tuning on, and route the requests.
    rollout = plan_rollout(history, target, by_release, routers, workload, snapshot)
    tuning = plan_tuning(rollout, by_release, workload)
    rollout = replace(rollout, history=(history := tuning.history))
    room = room_from_idle_models(history, rollout.deployed, workload, snapshot)
    pod_plan = replace(rollout.pod_plan, nominations=rollout.pod_plan.nominations or room.nominations)
    spread = spread_pods(pod_plan.replicas, history, by_release, scaling, workload)
    steering = steer(placements, history, pod_plan.nominations, workload)
    traffic = plan_traffic(history, by_release, routers, workload)

    # Build the objects that the model should have.
    placeholders = plan_placeholders(
        rollout.target, history, workload, snapshot, scaling.too_slow, scaling.wanted_instance_types
    )
    source = plan_fetch(source, target, placements, snapshot, context)
    check = plan_source_check(placements, snapshot, context)
    policies = desired.for_access(history, traffic, workload, snapshot)
    objects = [
        *policies,  # before any pod
        *{pod.key: pod for pod in (check.pod, *source.pods) if pod}.values(),
        *desired.for_revisions(placements, snapshot, context),
        *desired.for_claims(placements, steering.preferred_gpus, snapshot),
        *desired.for_traffic(history, traffic, workload, snapshot),
        *desired.for_serving(history, pod_plan, spread, workload, snapshot),
        *desired.for_autoscaler(target, placeholders, snapshot),
    ]

    # Report all that in the status, and say what each node must hold.
    decisions = Decisions(
        snapshot,
        source,
        target,
        placements,
        workload,
        scaling,
        rollout,
        traffic,
        placeholders,
        policies,
        steering,
        routers,
        tuning.records,
    )
    status, failures = summarise(decisions)
    sleeper = as_sleeper(history, routers, workload)
    standby = plan_standby(model.replace(status=status), placements, workload, snapshot)
    return ModelPlan(
        model=model,
        status=with_tokens(status.replace(source_check=check.status), snapshot.tokens),
        tokens=snapshot.tokens,
        failures=failures,
        wanted_replicas=workload.wanted_replicas,
        placements=placements,
        standby=standby.placements,
        requirements=node_requirements(
            placements,
            standby.placements,
            source,
            steering.shares,
            rollout.comparison,
            tuning.orders,
            workload,
            snapshot.tokens,
        ),
        revisions=frozenset([*(part.release.revision.name for part in placements), *standby.revisions]),
        objects=objects,
        pod_plan=pod_plan,
        spread=spread,
        traffic=traffic,
        restarts=requested_restarts(workload),
        unwanted_pods=[*stranded_pods(placements, workload), *steering.refused, *placeholders.stray_pods],
        ungated_pods=steering.ungated,
        sleeper=sleeper and replace(sleeper, asks=room.asked, is_making_room=room.is_under_way),
        next_run=context.next_run,
        used_lookups=context.used_lookups,
        pending_lookups=context.pending_lookups,
    )


def hold_model(snapshot: ModelSnapshot, problem: Problem) -> ModelPlan:
    """Plans a model as if it were suspended, which keeps what serves, and reports `problem` in its status."""
    model = snapshot.model
    held = model.replace(spec=model.spec.replace(suspend=True))
    plan = plan_model(replace(snapshot, model=held, refusals=[problem]))
    state = ModelState.DEGRADED if plan.status.available_replicas else ModelState.FAILED
    return replace(plan, status=plan.status.replace(state=state))


def _without_router_refusals(snapshot: ModelSnapshot) -> ModelSnapshot:
    """Drops the API server's refusals of the routers: a model serves without them, so they are not its failures."""
    refusals = [refusal for refusal in snapshot.refusals if not is_about_routers(refusal, snapshot.model)]
    return replace(snapshot, refusals=refusals)


def _fitted_to_cluster(
    target: Target, source: SourceState, history: History, routers: Routers, workload: Workload, snapshot: ModelSnapshot
) -> Target:
    """Adds the pod settings that depend on the cluster, and so are no part of the release's ID."""
    if not target.release:
        return target
    release = target.release.replace(ages_connections=is_unrouted(routers, workload))
    sized = with_requests(release, source.current, history, workload, snapshot.fleet)
    return replace(target, release=sized or release, lacks_requests=not sized)
