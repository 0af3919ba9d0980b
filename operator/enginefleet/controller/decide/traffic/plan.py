"""Decides whether a model's requests go through its routers, or straight to its pods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History
from enginefleet.api.names import GPU_CLASS_LABEL, RELEASE_LABEL
from enginefleet.api.phases import Phase, SleepPhase, is_asleep, phase_of, sleep_phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.spec.router import MAX_ROUTED_PODS
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.pod_problems import pod_problem
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.traffic.front_door import FrontDoor, plan_front_door
from enginefleet.controller.decide.traffic.router_size import router_size
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.decide.traffic.routes import are_in_force, route_annotations, routing_of
from enginefleet.controller.decide.traffic.sequences import choose_sequence_pod
from enginefleet.controller.manifests.router import RouterSize
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Routing
from enginefleet.controller.views import Pod
from enginefleet.diagnosis import Failure, Reason

_POLL_INTERVAL = timedelta(seconds=1)
_ROUTER_START_TIMEOUT = timedelta(seconds=20)
_WITHOUT_ROUTER = "the Service leads straight to the Triton pods"


@dataclass(frozen=True)
class TrafficPlan:
    routing: Routing | None = None
    """The routers' routes. It is None once the last router pod has gone."""
    routers: RouterSize | None = None
    """The size of the router's Deployment, or None if the model should have none."""
    through_router: bool = False
    only_pods_with: Mapping[str, str] = field(default_factory=dict)
    """Further labels for the selector of the model's Service."""
    wait: ModelWait | None = None
    is_settled: bool = True
    """Whether requests reach the pods that the spec asks for."""
    unlabelled: Sequence[tuple[Pod, str | None]] = ()
    """The Triton pods that lack the label of their GPU class, each with that class once it is known."""
    sequence_labels: Sequence[tuple[Pod, Mapping[str, str]]] = ()
    """The labels to set on the pods that become, or stop being, the sequence pod."""
    route_annotations: Sequence[tuple[Pod, Mapping[str, str | None]]] = ()
    """The annotations to set on router pods."""
    wake_addresses: frozenset[str] = frozenset()
    """The addresses of the routers whose requests may wake the model, or make it grow."""
    door: FrontDoor = field(default_factory=FrontDoor)


def plan_traffic(
    history: History, placements: Mapping[str, Placement], routers: Routers, workload: Workload
) -> TrafficPlan:
    """Plans where the model's Service leads.

    It leads to the routers from the start, so that no client keeps a connection to a Triton pod. It leads to the Triton
    pods while no router works, and before the routers are removed, but never with tokens or TLS.
    """
    door = plan_front_door(history, routers, workload)
    plan = _plan_routers(history, placements, routers, door, workload)
    plan = replace(plan, door=door)
    if door.checks:
        plan = replace(plan, through_router=True, only_pods_with=door.checks)
    if not history.deployed:
        return plan
    if door.admits_nobody and not door.problems and (why := _why_none_starts(routers, plan.routers, workload)):
        failure = Failure(Reason.ROUTER_UNAVAILABLE, f"no router can start, so nobody can call: {why}", [why[:1500]])
        plan = replace(plan, door=replace(door, problems=[Problem.from_failure(failure, Stage.ACCESS, Scope.MODEL)]))
    if wait := _wait_at_door(door, routers, plan.routers, workload):
        return replace(plan, wait=wait, is_settled=False)
    return plan


def _plan_routers(
    history: History, placements: Mapping[str, Placement], routers: Routers, door: FrontDoor, workload: Workload
) -> TrafficPlan:
    spec, unlabelled = workload.model.spec, list(_unlabelled(placements, workload))
    routing = routing_of(history, placements, {pod.name: found for pod, found in unlabelled}, workload)
    annotations = list(route_annotations(routing, routers))
    is_needed = spec.access.is_guarded or bool(
        phase_of(history) is Phase.CANARY or spec.sleep_after_seconds or spec.autoscaling or routing.sequences
    )
    is_too_large = spec.least_replicas > MAX_ROUTED_PODS
    if not (history.deployed and (is_needed or (spec.router_settings.enabled and not is_too_large))):
        keeps_routers = routers.deployment if spec.access.is_guarded else routers.are_in_front
        size = router_size(routers, workload, is_essential=False) if keeps_routers else None
        too_large = f"{_WITHOUT_ROUTER}, since the router takes {MAX_ROUTED_PODS} replicas at most"
        return TrafficPlan(
            routing=routing if routers.are_in_front or routers.pods else None,
            routers=size,
            through_router=routers.are_in_front and bool(workload.wanted_replicas) and not workload.available,
            wait=ModelWait(WaitReason.ROUTER, too_large) if is_too_large and spec.router_settings.enabled else None,
            is_settled=not routers.are_in_front,
            route_annotations=annotations,
        )

    size = router_size(routers, workload, is_essential=is_needed or spec.router is not None)
    size = size and replace(size, max_unavailable=_may_stop_first(door, routers, size))
    obstacle = None if routers.ready else _why_none_starts(routers, size, workload)
    is_awaited = routers.are_in_front and not (routers.ready or obstacle or _has_served_a_while(workload))
    through_router = bool(routers.ready or door.checks) or is_awaited or not workload.available
    succession = choose_sequence_pod(history, routing, routers, workload)
    why = _why_unsettled(routing, routers, workload, obstacle)
    trouble = why or _why_counters_unreadable(history, routers, workload.model) or succession.why_vacant
    trouble = trouble if through_router else f"{_WITHOUT_ROUTER}, since {trouble}"
    return TrafficPlan(
        routing=routing,
        routers=size,
        through_router=through_router,
        only_pods_with={} if through_router else _narrowing(routing),
        wait=ModelWait(WaitReason.ROUTER, trouble) if trouble else None,
        is_settled=not (why and workload.wanted_replicas) if through_router else phase_of(history) is not Phase.CANARY,
        unlabelled=unlabelled,
        sequence_labels=succession.labels,
        route_annotations=annotations,
        wake_addresses=frozenset(pod.ip for pod in routers.pods if pod.ip and (is_asleep(history) or spec.autoscaling)),
    )


def is_unrouted(routers: Routers, workload: Workload) -> bool:
    """Whether clients would connect straight to the pods of a release that was deployed now."""
    spec = workload.model.spec
    if spec.access.is_guarded:
        return False
    has_fallen_back = bool(workload.available) and not routers.are_in_front
    return has_fallen_back or not spec.router_settings.enabled or spec.least_replicas > MAX_ROUTED_PODS


def _may_stop_first(door: FrontDoor, routers: Routers, size: RouterSize) -> int:
    """Returns how many routers may stop before their successors are ready."""
    if not door.is_waiting and any(pod.is_live for pod in door.unchecked):
        return size.replicas  # outside the Service, they would still answer at their own addresses
    lacks_room = "exceeded quota" in (routers.refusal or "") and any(pod.is_live for pod in door.outdated)
    return size.replicas - 1 if lacks_room else 0


def _wait_at_door(door: FrontDoor, routers: Routers, size: RouterSize | None, workload: Workload) -> ModelWait | None:
    """Returns what keeps the spec's tokens and TLS from being in force."""
    if door.is_waiting or door.admits_nobody:
        why = _why_none_starts(routers, size, workload)
        effect = "they are not demanded yet" if door.is_waiting else "nobody can call"
        message = f"no router with the tokens or TLS is ready, so {effect}"
        return ModelWait(WaitReason.ROUTER, f"{message}: {why}" if why else message)
    if not (door.outdated or door.keeps_policies):
        return None
    if any(pod.is_live for pod in door.outdated) and (why := _why_none_starts(routers, size, workload)):
        return ModelWait(WaitReason.ROUTER, f"the routers cannot take up the change of tokens or TLS: {why}")
    return ModelWait(WaitReason.OLD_ROUTERS, "callers may still reach pods from before the change of tokens or TLS")


def _narrowing(routing: Routing) -> Mapping[str, str]:
    """Returns the labels for a Service with no router, which cannot pin a sequence or limit a canary's share."""
    if routing.sequences:
        return SEQUENCE_POD
    return {RELEASE_LABEL: routing.established_release} if routing.established_release else {}


def _why_none_starts(routers: Routers, size: RouterSize | None, workload: Workload) -> str | None:
    if size and not size.replicas:
        return "the namespace's quota has no room for one beside the Triton pods and a successor"
    problems = (pod_problem(pod, workload.context, Stage.LOAD) for pod in routers.pods)
    causes = (*problems, gate_wait(routers.pods, workload.context))
    return routers.refusal or next((cause.message for cause in causes if cause), None)


def _why_unsettled(routing: Routing, routers: Routers, workload: Workload, obstacle: str | None) -> str | None:
    if not routers.ready:
        return f"no router pod is ready: {obstacle}" if obstacle else "no router pod is ready, or reaches a Triton pod"
    if _stays_ready(workload.model, routing) or not workload.available:
        return None
    if routers.are_in_front and are_in_force(routing, routers):
        return None
    workload.context.run_again_in(_POLL_INTERVAL)
    return "the routers have yet to take up the latest routes" + (f": {routers.refusal}" if routers.refusal else "")


def _stays_ready(model: InferenceModel, routing: Routing) -> bool:
    """Whether a ready model stays so while routes change. Only a new canary share must reach the routers first."""
    ready = model.status.condition("Ready")
    has_share = routing.canary_percent is None or model.status.observed_generation == model.metadata.generation
    return ready is not None and ready.status == "True" and has_share


def _has_served_a_while(workload: Workload) -> bool:
    since = min((pod.ready_at for pod in workload.available if pod.ready_at), default=None)
    return since is not None and workload.context.has_passed(_ROUTER_START_TIMEOUT, since)


def _why_counters_unreadable(history: History, routers: Routers, model: InferenceModel) -> str | None:
    """Names a router whose counters cannot be read, if sleep, scaling, a canary or a Secret's check needs them."""
    spec, is_waking = model.spec, sleep_phase_of(history) is SleepPhase.WAKING
    is_watched = spec.sleep_after_seconds or spec.autoscaling or spec.access.is_guarded
    if is_waking or not (is_watched or phase_of(history) is Phase.CANARY):
        return None
    return next((f"the operator cannot read the counters of the pod {pod.name}" for pod in routers.silent), None)


def _unlabelled(placements: Mapping[str, Placement], workload: Workload) -> Iterator[tuple[Pod, str | None]]:
    nodes = {
        (part.release.revision.name, name): node
        for placement in placements.values()
        for part in placement.parts
        for name, node in part.nodes.items()
    }
    for pod in workload.placed:
        if GPU_CLASS_LABEL not in pod.metadata.labels and (node := nodes.get((pod.revision or "", pod.node))):
            only = node.engines[0].gpu_class if len(node.engines) == 1 else None
            yield pod, only or node.agent.pod_classes.get(f"{pod.metadata.namespace}/{pod.name}")
