"""Whether a model's requests go through its routers, or straight to its pods."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History
from enginefleet.api.names import GPU_CLASS_LABEL, RELEASE_LABEL
from enginefleet.api.problem import Stage
from enginefleet.api.spec.router import MAX_ROUTED_PODS
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.pod_problems import pod_problem
from enginefleet.controller.decide.common.scheduling_gates import gate_wait
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.traffic.router_size import router_size
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.decide.traffic.routes import are_in_force, route_annotations, routing_of
from enginefleet.controller.decide.traffic.sequences import choose_sequence_pod
from enginefleet.controller.manifests.router import RouterSize
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Routing
from enginefleet.controller.views import Pod

_ASK_AGAIN = timedelta(seconds=1)
_PATIENCE_WITH_ROUTERS = timedelta(seconds=20)
_WITHOUT_ROUTER = "the Service leads straight to the Triton pods"


@dataclass(frozen=True)
class TrafficPlan:
    routing: Routing | None = None
    """None once the last router pod has gone."""
    routers: RouterSize | None = None
    """None where the model has no router Deployment."""
    through_router: bool = False
    only_pods_with: Mapping[str, str] = field(default_factory=dict)
    """The labels by which the model's Service is narrowed."""
    wait: ModelWait | None = None
    is_settled: bool = True
    """Whether requests reach the pods that the spec means."""
    unlabelled: Sequence[tuple[Pod, str | None]] = ()
    """Triton pods that lack the label of their GPU class, each with that class once it is known."""
    sequence_labels: Sequence[tuple[Pod, Mapping[str, str]]] = ()
    """The labels to set on the pods that become, or stop being, the sequence pod."""
    route_annotations: Sequence[tuple[Pod, Mapping[str, str | None]]] = ()
    """The annotations to set on router pods."""
    doorbells: frozenset[str] = frozenset()
    """The addresses of the routers at which a request may come for the sleeping model."""


def plan_traffic(
    history: History, placements: Mapping[str, Placement], routers: Routers, workload: Workload
) -> TrafficPlan:
    """The Service leads to the routers from the start, so that no client keeps a connection to a Triton pod.

    It leads to the Triton pods while no router works, and before the routers go.
    """
    spec, unlabelled = workload.model.spec, list(_unlabelled(placements, workload))
    routing = routing_of(history, placements, {pod.name: found for pod, found in unlabelled}, workload)
    annotations = list(route_annotations(routing, routers))
    is_needed = bool(history.canary_percent is not None or spec.sleep_after_seconds or routing.sequences)
    is_too_large = spec.replicas > MAX_ROUTED_PODS
    if not (history.deployed and (is_needed or (spec.router_settings.enabled and not is_too_large))):
        size = router_size(routers, workload, is_essential=False) if routers.are_in_front else None
        too_large = f"{_WITHOUT_ROUTER}, since the router takes {MAX_ROUTED_PODS} replicas at most"
        return TrafficPlan(
            routing=routing if routers.are_in_front or routers.pods else None,
            routers=size,
            through_router=routers.are_in_front and bool(spec.replicas) and not workload.available,
            wait=ModelWait(WaitReason.ROUTER, too_large) if is_too_large and spec.router_settings.enabled else None,
            is_settled=not routers.are_in_front,
            route_annotations=annotations,
        )

    size = router_size(routers, workload, is_essential=is_needed or spec.router is not None)
    obstacle = None if routers.ready else _why_none_starts(routers, size, workload)
    is_awaited = routers.are_in_front and not (routers.ready or obstacle or _has_served_a_while(workload))
    through_router = bool(routers.ready) or is_awaited or not workload.available
    succession = choose_sequence_pod(history, routing, routers, workload)
    why = _why_unsettled(routing, routers, workload, obstacle)
    trouble = why or _why_deaf(history, routers, workload.model) or succession.why_vacant
    trouble = trouble if through_router else f"{_WITHOUT_ROUTER}, since {trouble}"
    return TrafficPlan(
        routing=routing,
        routers=size,
        through_router=through_router,
        only_pods_with={} if through_router else _narrowing(routing),
        wait=ModelWait(WaitReason.ROUTER, trouble) if trouble else None,
        is_settled=not (why and spec.replicas) if through_router else history.canary_percent is None,
        unlabelled=unlabelled,
        sequence_labels=succession.labels,
        route_annotations=annotations,
        doorbells=frozenset(pod.ip for pod in routers.pods if pod.ip and history.is_asleep),
    )


def is_unrouted(routers: Routers, workload: Workload) -> bool:
    """Whether clients would connect to the pods of a release that was deployed now."""
    spec = workload.model.spec
    has_fallen_back = bool(workload.available) and not routers.are_in_front
    return has_fallen_back or not spec.router_settings.enabled or spec.replicas > MAX_ROUTED_PODS


def _narrowing(routing: Routing) -> Mapping[str, str]:
    """A Service can neither keep a sequence on its pod, nor keep a canary to its share."""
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
    if _was_ready(workload.model, routing) or not workload.available:
        return None
    if routers.are_in_front and are_in_force(routing, routers):
        return None
    workload.context.run_again_in(_ASK_AGAIN)
    return "the routers have yet to take up the latest routes" + (f": {routers.refusal}" if routers.refusal else "")


def _was_ready(model: InferenceModel, routing: Routing) -> bool:
    """A model becomes ready once its routers know its pods. It stays so as the routes change, but for a new share."""
    ready = model.status.condition("Ready")
    has_share = routing.canary_percent is None or model.status.observed_generation == model.metadata.generation
    return ready is not None and ready.status == "True" and has_share


def _has_served_a_while(workload: Workload) -> bool:
    since = min((pod.ready_at for pod in workload.available if pod.ready_at), default=None)
    return since is not None and workload.context.has_passed(_PATIENCE_WITH_ROUTERS, since)


def _why_deaf(history: History, routers: Routers, model: InferenceModel) -> str | None:
    """Sleep and a canary's verdict depend on the counters."""
    is_waking = history.sleep and history.sleep.woken_at
    if is_waking or not (model.spec.sleep_after_seconds or history.canary_percent is not None):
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
