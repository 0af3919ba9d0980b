"""Predicts whether a node, or a namespace's quotas, would admit a pod if certain other pods were gone."""

from collections import Counter
from collections.abc import Collection, Sequence

from enginefleet.api.spec.pod import NodeSelectorRequirement
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.placement.scheduling import could_ever_fit, requirement_holds
from enginefleet.controller.decide.placement.shared.admission import shared_node
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.lookups import PodsMatching, PodsOn
from enginefleet.controller.views import Node, Pod, Role
from enginefleet.controller.views.demands import Demands, PodTerm
from enginefleet.controller.views.memory_need import MemoryNeed
from enginefleet.controller.views.policy import Quota


def fits(pod: Pod, node: Node, leaving: Collection[str], fleet: Fleet, context: PlanContext) -> bool | None:
    """Whether the pod's requests, affinity and GPU memory fit the node without the pods whose UIDs are in `leaving`.

    Returns None until the pods that matter have been looked up.
    """
    need, state = MemoryNeed.of_pod(pod), fleet.state_of(node.name)
    shared = shared_node(state, need, leaving) if state else None
    if not could_ever_fit(pod, node) or (shared and not shared.gpus_with_room(need)):
        return False
    on_node = context.look_up(PodsOn(node.name))
    drawn_to = [_selected_in_domain(term, node, fleet, context) for term in pod.demands.attracted_by]
    kept_from = [_selected_in_domain(term, node, fleet, context) for term in pod.demands.repelled_by]
    if on_node is None or None in drawn_to or None in kept_from:
        return None

    def staying(pods: Sequence[Pod] | None) -> list[Pod]:
        others = (other for other in pods or [] if other.metadata.uid not in (*leaving, pod.metadata.uid))
        # A lookup's result may be a moment older than the watch of the operator's own pods.
        return [other for other in others if other.role != Role.SERVER or fleet.has(other)]

    used: Counter[str] = Counter()
    for other in staying(on_node):
        used.update(other.demands.requests)
    return (
        all(used[name] + amount <= node.allocatable[name] for name, amount in pod.demands.requests.items() if amount)
        and all(
            staying(found) or _selects(term, pod)
            for term, found in zip(pod.demands.attracted_by, drawn_to, strict=True)
        )
        and not any(map(staying, kept_from))
        and not any(_selects(term, pod) for other in staying(on_node) for term in other.demands.repelled_by)
    )


def is_within(quotas: Sequence[Quota], pod: Demands, leaving: Demands | None = None) -> bool:
    """Whether the quotas have room for the pod, once the pod `leaving` is gone."""
    asked, freed = pod.charges, leaving.charges if leaving else {}
    return all(
        asked[name] <= room + freed.get(name, 0)
        for quota in quotas
        for name, room in quota.room.items()
        if name in asked
    )


def counts_ended_pods(quotas: Sequence[Quota], pods: Sequence[Pod], pod: Demands) -> bool:
    """Whether a quota that refuses `pod` still counts pods that have ended. `pods` are all that the namespace has."""
    asked, total = pod.charges, sum((Counter(other.demands.charges) for other in pods), Counter[str]())
    return any(
        name in asked and asked[name] > quota.room[name] and used > total[name]
        for quota in quotas
        for name, used in quota.used.items()
    )


def _selected_in_domain(term: PodTerm, node: Node, fleet: Fleet, context: PlanContext) -> list[Pod] | None:
    """Returns the pods that an affinity term selects in the node's topology domain, such as its zone."""
    selector = ",".join(map(_as_label_selector, term.requirements))
    found = [context.look_up(PodsMatching(namespace, selector)) for namespace in term.namespaces or [""]]
    if None in found:
        return None
    domain = node.labels.get(term.topology_key)
    placed = (pod for pods in found for pod in pods or [] if pod.node in fleet.nodes)
    return [
        pod for pod in placed if domain is not None and fleet.nodes[pod.node].labels.get(term.topology_key) == domain
    ]


def _selects(term: PodTerm, pod: Pod) -> bool:
    is_in_scope = not term.namespaces or pod.metadata.namespace in term.namespaces
    return is_in_scope and all(requirement_holds(requirement, pod.metadata.labels) for requirement in term.requirements)


def _as_label_selector(requirement: NodeSelectorRequirement) -> str:
    if requirement.operator in ("In", "NotIn"):
        return f"{requirement.key} {requirement.operator.lower()} ({','.join(requirement.values or [])})"
    return f"{'!' * (requirement.operator == 'DoesNotExist')}{requirement.key}"
