"""Finds the old pod that keeps a new one from being scheduled, by its GPU, its memory, an affinity rule or a quota."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.scheduling_gates import full_queue, queue_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.scheduling import could_ever_fit
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.making_room.fit import fits, is_within
from enginefleet.controller.lookups import QuotasOf
from enginefleet.controller.manifests.serving import pod_template
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Node, Pod
from enginefleet.controller.views.policy import Quota
from enginefleet.kube.kinds import CLAIM

_UNSCHEDULABLE_GRACE = timedelta(seconds=2)
NODE_LOOKUPS_AT_ONCE, _MAX_NODES_CHECKED = 8, 32
_OUT_OF_DEVICES = "cannot allocate all claims"  # Kubernetes' own words


@dataclass(frozen=True)
class Successor:
    """A pod that a release should have, and that the scheduler or a quota does not admit."""

    placement: Placement
    pod: Pod
    """The pending pod, or a nameless one made from the template if it has not been created."""
    quota_refusal: str | None = None
    """The message of the quota that refuses the pod."""
    queue_quota: Quota | None = None
    """The ClusterQueue's quota, if that is what is used up and not the namespace's."""


def find_successor(
    placement: Placement, own: Workload, wanted: int, snapshot: ModelSnapshot, *, is_withheld: bool
) -> Successor | None:
    """Returns the release's next pod, if it is blocked. `is_withheld` means that the operator has not asked for it."""
    if waiting := next((pod for pod in own.pending if is_unschedulable(pod, own.context, _UNSCHEDULABLE_GRACE)), None):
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
    """Whether a node has room for the pod, or soon will, that the scheduler did not see at its last attempt."""
    if successor.quota_refusal:
        return False
    pod, placement, context = successor.pod, successor.placement, workload.context
    if placement.last_verified and not context.has_passed(
        _UNSCHEDULABLE_GRACE, min(placement.last_verified, context.now)
    ):
        return True
    reserved = (node for node in placement.open_nodes if node.agent.reservation)
    if any(node.free_slots and could_ever_fit(pod, node.node) for node in [*placement.working_nodes, *reserved]):
        return True
    likely = [
        node.node for node in placement.usable_nodes.values() if node.free_slots or node.name == pod.nominated_node
    ]
    likely = [] if placement.release.dra else likely[:NODE_LOOKUPS_AT_ONCE]
    return True in [fits(pod, node, [], snapshot.fleet, context) for node in likely]


def blocking_pod(successor: Successor, old: Sequence[Pod], workload: Workload, snapshot: ModelSnapshot) -> Pod | None:
    """Returns the first pod of `old` that blocks the successor, and without which it would be admitted."""
    if successor.quota_refusal:
        return _blocking_by_quota(successor, old, workload, snapshot)
    if not _has_bound_pvc(successor, snapshot):
        return None
    # With DRA a pod's requests do not show its GPUs, so the scheduler's message has to be trusted.
    lacks_device = _OUT_OF_DEVICES in (successor.pod.unschedulable or "")
    for pod, node in _on_usable_nodes(successor, old):
        fits_without = fits(successor.pod, node, [pod.metadata.uid], snapshot.fleet, workload.context)
        if fits_without and (lacks_device or not fits(successor.pod, node, [], snapshot.fleet, workload.context)):
            return pod
        if len(workload.context.pending_lookups) >= NODE_LOOKUPS_AT_ONCE:
            break
    return None


def refusing_quotas(successor: Successor, workload: Workload) -> list[Quota]:
    """Returns the quotas that apply to the successor. A scoped one counts only if the refusal names it."""
    if successor.queue_quota:
        return [successor.queue_quota]
    found = workload.context.look_up(QuotasOf(workload.model.namespace, successor.quota_refusal)) or []
    return [quota for quota in found if not quota.is_scoped or f" {quota.name}," in (successor.quota_refusal or "")]


def _blocking_by_quota(
    successor: Successor, old: Sequence[Pod], workload: Workload, snapshot: ModelSnapshot
) -> Pod | None:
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
    return [(pod, node) for pod, node in found if could_ever_fit(successor.pod, node)][:_MAX_NODES_CHECKED]


def _has_bound_pvc(successor: Successor, snapshot: ModelSnapshot) -> bool:
    pvc = snapshot.owned(CLAIM).get(successor.placement.release.revision.name)
    return pvc is not None and pvc.phase == "Bound" and not pvc.metadata.deletion_timestamp
