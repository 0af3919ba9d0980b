"""Makes room for the pods of a node that Karpenter wants to replace.

Karpenter replaces a node only if its pods fit elsewhere, and no node that it could create has a ready label.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

from enginefleet.api.model_status import History, Release
from enginefleet.api.phases import phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode, eligible_node
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.lookups import BlockedDisruptions
from enginefleet.controller.views import Role

_POOL_LABEL = "karpenter.sh/nodepool"
_EVENT_VALID_FOR = timedelta(minutes=15)  # Karpenter repeats the event for as long as it is true


@dataclass(frozen=True)
class NodeReplacement:
    """A node that Karpenter cannot replace until this model's pods have somewhere else to go."""

    node: str
    own_pods: int
    slots: int
    """The free slots that the release's nodes must have. Every model on the node counts on the same ones."""

    def missing_pods(self, nodes: Mapping[str, EligibleNode]) -> int:
        """Returns how many of the model's pods on the node still have nowhere to go."""
        free = sum(node.free_slots for node in nodes.values() if node.is_promising)
        return max(min(self.slots - free, self.own_pods), 0)

    def awaited(self, nodes: Mapping[str, EligibleNode]) -> set[str]:
        """Returns the nodes to protect, since Karpenter would remove them as empty before it moved a pod there."""
        return {
            name
            for name, node in nodes.items()
            if name != self.node and node.free_slots and node.is_promising and _POOL_LABEL in node.node.labels
        }


def find_replacement(release: Release, history: History, workload: Workload, fleet: Fleet) -> NodeReplacement | None:
    """Returns the node to make room for, if any. Like Karpenter, this takes one node at a time."""
    if phase_of(history).is_rolling_out or not (history.deployed and release in history.deployed.parts):
        return None
    placed = (pod for pod in workload.of(release).placed if pod.node in fleet.nodes)
    pods = [pod for pod in placed if _POOL_LABEL in fleet.nodes[pod.node].labels]
    if not pods:
        return None
    context = workload.context
    named = {
        pod.node
        for message, at in context.look_up(BlockedDisruptions()) or []
        for pod in pods
        if f" {pod.metadata.namespace}/{pod.name} => " in message and not context.has_passed(_EVENT_VALID_FOR, at)
    }
    if not (named and (node := eligible_node(fleet, min(named), release))):
        return None
    gpus = sum(pod.demands.gpus for pod in fleet.pods_on(node.name, Role.SERVER) if pod.is_live)
    slots = math.ceil(gpus / release.revision.gpus_per_pod) + node.free_slots
    return NodeReplacement(node.name, sum(pod.node == node.name for pod in pods), slots)
