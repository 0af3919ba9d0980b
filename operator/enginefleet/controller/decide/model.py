"""Everything that one model should have: source, placement, rollout, traffic, objects, status."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, ModelState, ModelStatus
from enginefleet.api.problem import Problem
from enginefleet.api.tokens import Tokens
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.objects import desired
from enginefleet.controller.decide.objects.fetching import plan_fetch
from enginefleet.controller.decide.objects.resource_requests import with_requests
from enginefleet.controller.decide.placement.node_requirements import node_requirements, stranded_pods
from enginefleet.controller.decide.placement.parts import place_parts
from enginefleet.controller.decide.placement.placeholders import plan_placeholders
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.canary import follow_spec
from enginefleet.controller.decide.rollout.making_room.handover import PodPlan
from enginefleet.controller.decide.rollout.plan import plan_rollout
from enginefleet.controller.decide.rollout.restarts import catch_up, restarts
from enginefleet.controller.decide.rollout.sleep import follow_use
from enginefleet.controller.decide.rollout.suspension import settings_in_force, with_settings
from enginefleet.controller.decide.rollout.target import choose_target
from enginefleet.controller.decide.source.state import observe_source
from enginefleet.controller.decide.source.tokens import with_tokens
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.controller.decide.status.summary import summarise
from enginefleet.controller.decide.traffic.plan import TrafficPlan, is_unrouted, plan_traffic
from enginefleet.controller.decide.traffic.routers import Routers, is_about_routers
from enginefleet.controller.lookups import Lookup
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.snapshot import ModelSnapshot, NodeRequirements
from enginefleet.controller.views import Pod


@dataclass(frozen=True)
class ModelPlan:
    model: InferenceModel
    status: ModelStatus
    tokens: Tokens
    failures: Sequence[FailureInfo]
    placements: Sequence[Placement]
    """The target's first, then those of the releases that serve or may have to again."""
    duties: Mapping[str, NodeRequirements]
    """By node, for each one in a placement."""
    revisions: frozenset[str]
    """Those whose files stay on those nodes."""
    objects: Sequence[Desired]
    pod_plan: PodPlan
    traffic: TrafficPlan
    restarts: Mapping[str, tuple[str, str | None]]
    unwanted_pods: Sequence[Pod]
    next_run: datetime | None
    pending_lookups: Collection[Lookup[Any]]
    """While there are any, the plan is provisional."""


def plan_model(snapshot: ModelSnapshot) -> ModelPlan:
    settings = settings_in_force(snapshot.model)
    snapshot = replace(snapshot, model=with_settings(snapshot.model, settings))
    model, context = snapshot.model, PlanContext(snapshot.now, snapshot.answers)
    workload, routers = Workload.observe(snapshot, context), Routers.observe(snapshot, context)
    # A model serves without its routers, so that they were refused is no failure of its own.
    snapshot = replace(snapshot, refusals=[found for found in snapshot.refusals if not is_about_routers(found, model)])
    history = catch_up(model.status.history, workload).replace(settings=settings)

    source = observe_source(snapshot)
    target = choose_target(model, history, source.current, snapshot.settings)
    if target.release:
        release = target.release.replace(ages_connections=is_unrouted(routers, workload))
        sized = with_requests(release, source.current, history, workload, snapshot.fleet)
        target = replace(target, release=sized or release, lacks_requests=not sized)

    history = follow_use(follow_spec(history, target.release, workload), routers, workload)
    workload = workload.with_history(history)

    releases = {release.id: release for release in (target.release, *history.releases) if release}
    by_release = {key: place_parts(release, snapshot, history, workload) for key, release in releases.items()}
    placements = [part for placement in by_release.values() for part in placement.parts]

    rollout = plan_rollout(history, target, by_release, routers, workload, snapshot)
    traffic = plan_traffic(rollout.history, by_release, routers, workload)
    placeholders = plan_placeholders(rollout.target, rollout.history, workload, snapshot)

    source = plan_fetch(source, target, placements, snapshot, context)
    policy = desired.for_access(rollout.history, workload, snapshot)
    wanted = [
        *([policy] if policy else []),  # before any pod
        *source.pods,
        *desired.for_revisions(placements, snapshot, context),
        *desired.for_traffic(rollout.history, traffic, workload, snapshot),
        *desired.for_serving(rollout.history, rollout.pod_plan, workload, snapshot),
        *desired.for_autoscaler(target, placeholders, snapshot),
    ]
    status, failures = summarise(
        Decisions(snapshot, source, target, placements, workload, rollout, traffic, placeholders, policy)
    )

    revisions = [*(part.release.revision.name for part in placements), rollout.history.previous_revision]
    return ModelPlan(
        model=model,
        status=with_tokens(status, snapshot.tokens),
        tokens=snapshot.tokens,
        failures=failures,
        placements=placements,
        duties=node_requirements(placements, source, workload, snapshot.tokens),
        revisions=frozenset(filter(None, revisions)),
        objects=wanted,
        pod_plan=rollout.pod_plan,
        traffic=traffic,
        restarts=restarts(workload),
        unwanted_pods=[*stranded_pods(placements, workload), *placeholders.stray_pods],
        next_run=context.next_run,
        pending_lookups=context.pending_lookups,
    )


def hold_model(snapshot: ModelSnapshot, problem: Problem) -> ModelPlan:
    """Keep what serves, as `suspend` would, and say why."""
    model = snapshot.model
    held = model.replace(spec=model.spec.replace(suspend=True))
    plan = plan_model(replace(snapshot, model=held, refusals=[problem]))
    state = ModelState.DEGRADED if plan.status.available_replicas else ModelState.FAILED
    return replace(plan, status=plan.status.replace(state=state))
