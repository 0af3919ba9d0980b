"""Finds a kind of node that a node autoscaler could add, and that would make a model's mix cheaper."""

from collections import defaultdict
from dataclasses import replace

from enginefleet.api.capacity import GpuGroup
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import EligibleNode
from enginefleet.controller.decide.scaling.policy import Choice, Demand, Limits, choose, running_in
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.decide.scaling.state import Scaling
from enginefleet.controller.decide.scaling.supply import group_of_node
from enginefleet.controller.manifests.idle_pods import INSTANCE_TYPE_LABEL


def wanted_instance_types(options: Autoscaling, scaling: Scaling, demand: Demand, own: Workload) -> list[str]:
    """Returns the instance types to ask for one node of, or none.

    That node must pay for itself, so it has the GPUs of one pod, and costs as much as the dearest of its class.
    """
    gpus, supplies, mix = scaling.gpus, dict(scaling.supplies), scaling.mix
    if not (gpus and scaling.record) or demand.peak is None or mix != running_in(supplies):
        return []
    release, by_class = gpus.placement.release, defaultdict[tuple[str, ...], list[EligibleNode]](list)
    for node in gpus.placement.nodes.values():
        by_class[tuple(group_of_node(node).classes)].append(node)
    types: dict[GpuGroup, list[str]] = {}
    for nodes in by_class.values():
        small = [node for node in nodes if node.node.devices(release.gpu_resource) == release.revision.gpus_per_pod]
        group = max(map(group_of_node, nodes), key=gpus.price_of)
        known = sorted({node.node.labels.get(INSTANCE_TYPE_LABEL, "") for node in small} - {""})
        if known and group in supplies and not any(node.free_slots for node in nodes):
            types[group] = known
    last, limits = Choice(mix, scaling.record.sized_for or 0), Limits(options.min_replicas, options.max_replicas, 1)
    for group in sorted(types, key=lambda group: supplies[group].weight):
        choice = choose(last, supplies | {group: replace(supplies[group], free=1)}, demand, limits)
        if choice.mix[group] > mix[group] and pods_within_quota(own, 1):
            return types[group]
    return []
