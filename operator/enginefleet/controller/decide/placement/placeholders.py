"""Decides how many placeholder pods ask an autoscaler for nodes, and which nodes they must stay off."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from enginefleet.api.model_status import History, Release, UnsuitableNodes
from enginefleet.api.names import CLASS_LABEL_PREFIX
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.eligibility import eligible_node, is_local
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.lookups import QuotasOf
from enginefleet.controller.manifests.idle_pods import PlaceholderShape
from enginefleet.controller.manifests.serving import pod_template
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role
from enginefleet.controller.views.demands import Demands
from enginefleet.kube.quantity import Amounts

_AGENT_STARTS_WITHIN = timedelta(minutes=15)
_SIZING = ("cpu", "memory", "ephemeral-storage")
_MAX_USELESS_NODES = 8  # an autoscaler that keeps bringing the wrong nodes is asked for no more


@dataclass(frozen=True)
class Placeholders:
    count: int = 0
    shape: PlaceholderShape = field(default_factory=PlaceholderShape)
    misplaced: UnsuitableNodes | None = None
    stray_pods: Sequence[Pod] = ()
    """The placeholder pods to delete, since their node is already in use or cannot serve the model."""


def plan_placeholders(
    target: Placement | None,
    history: History,
    workload: Workload,
    snapshot: ModelSnapshot,
    too_slow: Sequence[str],
    cheaper_types: Sequence[str],
) -> Placeholders:
    """Asks for nodes for the pods that have none, and otherwise for one node of `cheaper_types`, if there are any."""
    if not target or target.release.dra or not snapshot.settings.placeholder_priority_class:
        return Placeholders()
    if target.release.revision.is_outdated:  # no new node could get its engines
        return Placeholders()
    placed = [pod for pod in snapshot.pods(Role.PLACEHOLDER) if pod.node and pod.is_live]
    known = history.misplaced.nodes if history.misplaced and history.misplaced.release == target.release.id else []
    missed = sorted({*known, *(pod.node for pod in placed if _cannot_serve(pod, target, workload, snapshot))})
    misplaced = UnsuitableNodes(release=target.release.id, nodes=missed[:_MAX_USELESS_NODES]) if missed else None
    useless = {*missed, *(node.name for node in target.open_nodes)}
    displaced = sum(part.replacement.missing_pods(part.nodes) for part in target.parts if part.replacement)
    needed = _unplaced_replicas(target, history, workload) + displaced
    count = max(needed, min(len(cheaper_types), 1)) if len(missed) < _MAX_USELESS_NODES else 0
    if not count:
        return Placeholders(misplaced=misplaced if len(missed) >= _MAX_USELESS_NODES else None)
    classes = sorted({*_unfit_classes(target, snapshot), *too_slow})
    # Karpenter ignores a pod that names a node, so a node is named only if it exists and its class is not avoided.
    labels, nodes = {CLASS_LABEL_PREFIX + name for name in classes}, snapshot.fleet.nodes
    named = [name for name in missed if name in nodes and labels.isdisjoint(nodes[name].labels)]
    is_for_share = any(node.shared for node in target.nodes.values())
    types = () if needed else cheaper_types
    shape = PlaceholderShape(_requests(target.release, workload), classes, named, types, is_for_share)
    return Placeholders(count, shape, misplaced, [pod for pod in placed if pod.node in useless])


def _requests(release: Release, workload: Workload) -> Amounts:
    """Returns a Triton pod's requests. A running pod is preferred, since it includes what admission adds."""
    pods = [pod.demands for pod in workload.of(release).live]
    demands = pods[0] if pods else Demands.parse(pod_template(workload.model, release)["spec"], "")
    return {name: amount for name, amount in demands.requests.items() if name in _SIZING and amount > 0}


def _unplaced_replicas(target: Placement, history: History, workload: Workload) -> int:
    """Returns the number of replicas that only a new node could take."""
    if target.doomed_classes and not target.ready_nodes:
        return 0  # more nodes would only fail the same way
    model, context = workload.model, workload.context
    missing = workload.wanted_replicas - len(workload.placed)
    if history.deployed:
        missing = min(missing, sum(is_unschedulable(pod, context) for pod in workload.pending))
    missing -= sum(
        node.free_slots
        for node in (target.working_nodes if history.deployed else target.nodes.values())
        if node.is_promising
    )
    if missing <= 0 or history.deployed:
        return max(missing, 0)
    # Placeholders run outside the tenant's quota, and must not ask for nodes that the quota would not let the model
    # use.
    if (found := context.look_up(QuotasOf(model.namespace))) is None:
        return min(missing, model.status.placeholders or 0)
    quotas = [quota.room for quota in found if not quota.is_scoped]
    release = target.release
    each = {**_requests(release, workload), release.gpu_resource: 1000 * release.revision.gpus_per_pod}
    allowed = (room[key] // each[name] for room in quotas for name in each if (key := f"requests.{name}") in room)
    return max(min([missing, *allowed]), 0)


def _unfit_classes(target: Placement, snapshot: ModelSnapshot) -> list[str]:
    revision = target.release.revision
    gpus = [pool.sample for pool in snapshot.fleet.pools.values()]
    unselected = {gpu.gpu_class for gpu in gpus if not revision.gpus.admits(gpu.product, gpu.sm)}
    skipped = {
        name for name, engines in target.classes.items() if all(e.skipped and not is_local(e.skipped) for e in engines)
    }
    return sorted(unselected | skipped | target.doomed_classes)


def _cannot_serve(pod: Pod, target: Placement, workload: Workload, snapshot: ModelSnapshot) -> bool:
    agent = snapshot.fleet.agent(pod.node, target.release.revision.runtime_name)
    if not (agent and agent.gpus):
        return workload.context.has_passed(_AGENT_STARTS_WITHIN, pod.scheduled_at or workload.context.now)
    nodes = (eligible_node(snapshot.fleet, pod.node, part) for part in target.release.parts)
    return not any(node and node.wanted and not node.is_faulty for node in nodes)
