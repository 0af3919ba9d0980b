"""Where a model's requests go: through the router or not, and to which releases and GPU classes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from enginefleet.api.model_status import History
from enginefleet.api.names import GPU_CLASS_LABEL
from enginefleet.api.problem import Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.classes import class_statuses
from enginefleet.controller.decide.placement import Placement
from enginefleet.controller.decide.pods import pod_problem
from enginefleet.controller.decide.routers import Routers
from enginefleet.controller.decide.sequences import choose_sequence_pod, sequences_of
from enginefleet.controller.decide.waiting import ModelWait
from enginefleet.controller.decide.workload import Workload
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Route, Routing
from enginefleet.controller.views import Pod

_ASK_AGAIN = timedelta(seconds=2)
_PATIENCE_WITH_UNASKED_ROUTER = timedelta(minutes=1)


@dataclass(frozen=True)
class Traffic:
    routing: Routing | None = None
    """None once the last router pod has gone."""
    has_router: bool = False
    through_router: bool = False
    only_pods_with: Mapping[str, str] = field(default_factory=dict)
    """The labels by which the model's Service is narrowed."""
    wait: ModelWait | None = None
    is_settled: bool = True
    """Whether requests go the way that the spec asks."""
    unlabelled: Sequence[tuple[Pod, str | None]] = ()
    """Triton pods that lack the label of their GPU class, each with that class once it is known."""
    sequence_labels: Sequence[tuple[Pod, Mapping[str, str]]] = ()
    """The labels to set on the pods that become, or stop being, the sequence pod."""
    doorbells: frozenset[str] = frozenset()
    """The addresses of the routers at which a request may come for the sleeping model."""


def plan_traffic(
    history: History, placements: Mapping[str, Placement], routers: Routers, workload: Workload
) -> Traffic:
    """The Service is switched to a router that works, and back before the router goes.

    A stateful model always gets the router. Until that works, its Service leads to the sequence pod alone.
    """
    spec = workload.model.spec
    # The status still knows the interface while no agent reports it.
    sequences = sequences_of([workload.model.status.interface, *(found.interface for found in placements.values())])
    is_asked_for = spec.router_settings.enabled or history.canary_percent is not None
    is_wanted = bool(history.deployed) and (is_asked_for or sequences is not None)
    if not (is_wanted or routers.are_in_front or routers.pods):
        return Traffic()
    routing = Routing(tuple(_routes(history, placements)), spec.replicas, bool(spec.sleep_after_seconds), sequences)
    if not is_wanted:
        holds_requests = routers.are_in_front and bool(spec.replicas) and not workload.available
        return Traffic(routing, routers.are_in_front, holds_requests, is_settled=not routers.are_in_front)

    is_relied_on = bool(history.sleep) or history.canary_percent is not None
    through_router = routers.are_in_front or is_relied_on or bool(routers.ready and routers.counters_of_ready.pods)
    why = _why_unsettled(routing, routers, workload)
    if why and workload.available:
        workload.agenda.run_again_in(_ASK_AGAIN)
    trouble = why or ((is_relied_on or spec.sleep_after_seconds) and _why_deaf(history, routers))
    succession = choose_sequence_pod(history, routing, routers, workload)
    trouble = trouble or succession.why_vacant
    is_done_without = not (is_asked_for or through_router) and _has_served_a_while(workload.of(history.deployed))
    return Traffic(
        routing=routing,
        has_router=True,
        through_router=through_router,
        only_pods_with=SEQUENCE_POD if sequences and not through_router else {},
        wait=ModelWait(WaitReason.ROUTER, trouble) if trouble else None,
        is_settled=not (why and spec.replicas) or is_done_without,
        unlabelled=list(_unlabelled(placements, workload)),
        sequence_labels=succession.labels,
        doorbells=frozenset(pod.ip for pod in routers.pods if pod.ip and history.is_asleep),
    )


def _routes(history: History, placements: Mapping[str, Placement]) -> Iterator[Route]:
    shares = [(history.fallback if history.roll else None, None), (history.deployed, history.canary_percent)]
    for release, percent in shares:
        for part in placements[release.id].parts if release else ():
            classes = (entry for entry in class_statuses(part, ()) if entry.copies.available)
            speeds = {entry.name: entry.speed.requests_per_second if entry.speed else None for entry in classes}
            yield Route(part.release.id, speeds, percent)
    if history.canary_percent is None:  # beside a canary, only the releases that are named get requests
        yield from (Route(release, {}, 0) for release in history.withdrawn)


def _why_unsettled(routing: Routing, routers: Routers, workload: Workload) -> str | None:
    if not routers.ready:
        problems = (pod_problem(pod, workload.agenda, Stage.LOAD) for pod in routers.pods)
        cause = routers.refusal or next((problem.message for problem in problems if problem), None)
        return f"no router pod is ready: {cause}" if cause else "no router pod is ready, or reaches a Triton pod"
    if not routers.are_in_front:
        return _unreachable(routers) or "the router has yet to reach a Triton pod"
    if routing.canary_percent is not None and routers.counters_of_ready.routing != routing.id:
        return _unreachable(routers) or "the router has yet to take up the canary's share"
    if routing.sequences and not routers.silent and routers.counters_of_ready.sequence_pods is None:
        return "the router has yet to learn that a model is stateful"
    return None


def _has_served_a_while(workload: Workload) -> bool:
    since = min((pod.ready_at for pod in workload.available if pod.ready_at), default=None)
    return since is not None and workload.agenda.has_passed(_PATIENCE_WITH_UNASKED_ROUTER, since)


def _why_deaf(history: History, routers: Routers) -> str | None:
    """Sleep and a canary's verdict depend on the counters."""
    is_waking = history.sleep and history.sleep.woken_at
    return None if is_waking else _unreachable(routers)


def _unreachable(routers: Routers) -> str | None:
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
