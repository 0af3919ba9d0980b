"""Find the old pod that keeps a successor out, by its GPU, its memory, an affinity rule or a quota."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.scheduling_gates import full_queue, queue_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.fit import could_ever_fit, fits, is_within
from enginefleet.controller.lookups import QuotasOf
from enginefleet.controller.manifests.serving import pod_template
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Node, Pod
from enginefleet.controller.views.policy import Quota
from enginefleet.kube.kinds import CLAIM

_VERDICT_STANDS = timedelta(seconds=2)
NODES_ASKED_AT_ONCE, _MOST_NODES_ASKED = 8, 32
_OUT_OF_DEVICES = "cannot allocate all claims"  # Kubernetes' own words


@dataclass(frozen=True)
class Successor:
    """A pod of one release that is wanted, and is not let in."""

    placement: Placement
    pod: Pod
    """Without a name where it has not been created, and is only what it would be."""
    quota_refusal: str | None = None
    queue_quota: Quota | None = None
    """Where it is Kueue's quota, not the namespace's, that is used up."""


def find_successor(
    placement: Placement, own: Workload, wanted: int, snapshot: ModelSnapshot, *, is_withheld: bool
) -> Successor | None:
    if waiting := next((pod for pod in own.pending if is_unschedulable(pod, own.context, _VERDICT_STANDS)), None):
        return Successor(placement, waiting)
    for pod in own.pending:
        if quota := full_queue(pod, snapshot, own.context):
            return Successor(placement, pod, f"the ClusterQueue {quota.name} is full", quota)
    refusal = own.refusal if own.is_over_quota else None
    if own.pending or len(own.live) >= wanted or not (refusal or is_withheld):
        return None
    template = pod_template(own.model, placement.release)
    metadata = template["metadata"] | {"name": "", "namespace": own.model.namespace}
    return Successor(placement, Pod.parse(template | {"metadata": metadata}), refusal)


def room_is_coming(successor: Successor, workload: Workload, snapshot: ModelSnapshot) -> bool:
    """Whether it has a place, or is about to be offered one, that the scheduler's verdict does not know of."""
    if successor.quota_refusal:
        return False
    pod, placement, context = successor.pod, successor.placement, workload.context
    if placement.last_verified and not context.has_passed(_VERDICT_STANDS, min(placement.last_verified, context.now)):
        return True
    reserved = (node for node in placement.open_nodes if node.agent.reservation)
    if any(node.free_slots and could_ever_fit(pod, node.node) for node in [*placement.working_nodes, *reserved]):
        return True
    likely = [
        node.node for node in placement.usable_nodes.values() if node.free_slots or node.name == pod.nominated_node
    ]
    likely = [] if placement.release.dra else likely[:NODES_ASKED_AT_ONCE]
    return True in [fits(pod, node, [], snapshot.fleet, context) for node in likely]


def in_the_way(successor: Successor, old: Sequence[Pod], workload: Workload, snapshot: ModelSnapshot) -> Pod | None:
    """The first of `old` that keeps it out, and without which it gets in."""
    if successor.quota_refusal:
        return _over_quota(successor, old, workload, snapshot)
    if not _has_its_volume(successor, snapshot):
        return None
    # The scheduler's count of devices is not in the pods, so there its word has to do.
    lacks_device = _OUT_OF_DEVICES in (successor.pod.unschedulable or "")
    for pod, node in _on_usable_nodes(successor, old):
        fits_without = fits(successor.pod, node, [pod.metadata.uid], snapshot.fleet, workload.context)
        if fits_without and (lacks_device or not fits(successor.pod, node, [], snapshot.fleet, workload.context)):
            return pod
        if len(workload.context.pending_lookups) >= NODES_ASKED_AT_ONCE:
            break
    return None


def refusing_quotas(successor: Successor, workload: Workload) -> list[Quota]:
    if successor.queue_quota:
        return [successor.queue_quota]
    found = workload.context.look_up(QuotasOf(workload.model.namespace, successor.quota_refusal)) or []
    return [quota for quota in found if not quota.is_scoped or f" {quota.name}," in (successor.quota_refusal or "")]


def _over_quota(successor: Successor, old: Sequence[Pod], workload: Workload, snapshot: ModelSnapshot) -> Pod | None:
    quotas = refusing_quotas(successor, workload)
    with_node = {pod.name: node for pod, node in _on_usable_nodes(successor, old)}
    elsewhere = any(
        node.free_slots and could_ever_fit(successor.pod, node.node) for node in successor.placement.open_nodes
    )
    for pod in old:
        if successor.queue_quota and queue_of(pod) != queue_of(successor.pod):
            continue
        # What the template leaves out, a LimitRange would fill in as it did for the old pod.
        own, other = successor.pod.demands, pod.demands
        demands = replace(own, requests={**other.requests, **own.requests}, limits={**other.limits, **own.limits})
        if is_within(quotas, demands) or not is_within(quotas, demands, leaving=other):
            continue
        node = with_node.get(pod.name)
        if (
            elsewhere
            or not pod.node
            or (node and fits(successor.pod, node, [pod.metadata.uid], snapshot.fleet, workload.context))
        ):
            return pod
    return None


def _on_usable_nodes(successor: Successor, pods: Sequence[Pod]) -> list[tuple[Pod, Node]]:
    nodes = successor.placement.usable_nodes
    found = [(pod, nodes[pod.node].node) for pod in pods if pod.node in nodes]
    return [(pod, node) for pod, node in found if could_ever_fit(successor.pod, node)][:_MOST_NODES_ASKED]


def _has_its_volume(successor: Successor, snapshot: ModelSnapshot) -> bool:
    claim = snapshot.owned(CLAIM).get(successor.placement.release.revision.name)
    return claim is not None and claim.phase == "Bound" and not claim.metadata.deletion_timestamp
