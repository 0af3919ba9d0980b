"""Builds the pods that request a GPU and leave it idle. Holders reserve it, and placeholders trigger an autoscaler."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from enginefleet.api.gpunode import Reservation
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import (
    CLASS_LABEL_PREFIX,
    HOLDER_CONTAINER,
    NAMESPACE_LABEL,
    PLACEHOLDER_CONTAINER,
    READY_LABEL_PREFIX,
    ROLE_LABEL,
    fingerprint,
    holder_prefix,
)
from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import (
    Affinity,
    NodeAffinity,
    NodeSelector,
    NodeSelectorRequirement,
    NodeSelectorTerm,
    PodSettings,
    Toleration,
)
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    also_requiring,
    pod_spec,
    selector,
)
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import GpuNodeView, Role
from enginefleet.kube.kinds import DEPLOYMENT, GPU_NODE, POD
from enginefleet.kube.quantity import Amounts, amounts, format_quantity

INSTANCE_TYPE_LABEL = "node.kubernetes.io/instance-type"

_MAX_HOLDERS = 64
# A tight CPU limit would throttle the container's start for seconds.
_SLEEPER_LIMITS = amounts({"cpu": "1", "memory": "32Mi"})
_NO_TRITON_POD = {
    "requiredDuringSchedulingIgnoredDuringExecution": [
        {
            "labelSelector": {"matchLabels": {ROLE_LABEL: Role.SERVER.value}},
            "namespaceSelector": {},
            "topologyKey": "kubernetes.io/hostname",
        }
    ]
}


@dataclass(frozen=True)
class PlaceholderShape:
    requests: Amounts = field(default_factory=dict)
    """The Triton pod's requests, since Karpenter creates the smallest node that fits."""
    avoided_classes: Sequence[str] = ()
    avoided_nodes: Sequence[str] = ()
    instance_types: Sequence[str] = ()
    """The only kinds of node that are wanted. An autoscaler knows this label of a node that it has yet to create."""
    is_for_share: bool = False
    """Whether the pod would share a GPU. A full GPU still has free slices, so only a node with no Triton pod helps."""


def build_holders(node: GpuNodeView, runtime: str, reservation: Reservation, settings: Settings) -> list[Desired]:
    """Builds the holder pods that reserve GPUs while an agent compiles."""
    names = (f"{holder_prefix(node.name, runtime)}{index}" for index in range(min(reservation.count, _MAX_HOLDERS)))
    metadata = {"namespace": settings.namespace, "labels": {ROLE_LABEL: Role.HOLDER.value}}
    return [_holder(metadata | {"name": name}, node, reservation.resource, 1, settings) for name in names]


def handover_holders(release: Release, node: str, snapshot: ModelSnapshot) -> list[Desired]:
    """Builds the holder pod that keeps an old pod's GPUs for its replacement, unless the node has gone."""
    if not (gpu_node := snapshot.fleet.gpu_nodes.get(node)):
        return []
    metadata = _on_behalf_of(snapshot.model, Role.HOLDER, snapshot.settings)
    metadata["name"] += f"-{fingerprint(node, 6)}"
    return [_holder(metadata, gpu_node, release.gpu_resource, release.revision.gpus_per_pod, snapshot.settings)]


def placeholders(
    model: InferenceModel, release: Release, count: int, shape: PlaceholderShape, settings: Settings
) -> Desired:
    """Builds the placeholders' Deployment. It requires no ready label, or no autoscaler would add a node for it."""
    absent = [READY_LABEL_PREFIX + part.revision.name for part in release.parts]
    absent += [CLASS_LABEL_PREFIX + name for name in shape.avoided_classes]
    requirements = [NodeSelectorRequirement(key=label, operator="DoesNotExist") for label in absent]
    if shape.instance_types:
        requirements += [
            NodeSelectorRequirement(key=INSTANCE_TYPE_LABEL, operator="In", values=[*shape.instance_types])
        ]
    nodes = also_requiring((release.pod.affinity or Affinity()).node_affinity, *requirements)
    if nodes.required and shape.avoided_nodes:
        elsewhere = [
            NodeSelectorRequirement(key="metadata.name", operator="NotIn", values=[name])
            for name in shape.avoided_nodes
        ]
        terms = [
            t.replace(match_fields=[*(t.match_fields or []), *elsewhere]) for t in nodes.required.node_selector_terms
        ]
        nodes = nodes.replace(required=NodeSelector(node_selector_terms=terms))
    metadata = _on_behalf_of(model, Role.PLACEHOLDER, settings)
    pod = pod_spec(
        PodSettings(image_pull_secrets=settings.image_pull_secrets, tolerations=release.pod.tolerations),
        assigned_ids=settings.assigned_user_ids,
        nodeSelector=release.pod.node_selector,
        affinity=Affinity(node_affinity=nodes, pod_anti_affinity=_NO_TRITON_POD if shape.is_for_share else None),
        priorityClassName=settings.placeholder_priority_class,  # low, so that any real pod preempts them
        terminationGracePeriodSeconds=0,
        containers=[
            _sleeper(
                PLACEHOLDER_CONTAINER, release.gpu_resource, release.revision.gpus_per_pod, settings, shape.requests
            )
        ],
    )
    spec = {
        "replicas": count,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": metadata["labels"]},
        "strategy": {"type": "Recreate"},
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": pod},
    }
    return Desired(DEPLOYMENT, DEPLOYMENT.manifest(metadata, spec=spec))


def _on_behalf_of(model: InferenceModel, role: Role, settings: Settings) -> Json:
    """Builds metadata in the operator's namespace, where a pod uses none of the tenant's quota."""
    return {
        "name": f"enginefleet-{role}-{fingerprint([model.namespace, model.short_name], 12)}",
        "namespace": settings.namespace,
        "labels": selector(model, role) | {NAMESPACE_LABEL: model.namespace},
    }


def _holder(metadata: Json, node: GpuNodeView, resource: str, gpus: int, settings: Settings) -> Desired:
    # Through the scheduler, not by nodeName, so that a holder never races a real pod for the same GPU.
    here = NodeSelectorTerm(
        match_fields=[NodeSelectorRequirement(key="metadata.name", operator="In", values=[node.name])]
    )
    spec = pod_spec(
        PodSettings(image_pull_secrets=settings.image_pull_secrets, tolerations=[Toleration(operator="Exists")]),
        assigned_ids=settings.assigned_user_ids,
        affinity=Affinity(node_affinity=NodeAffinity(required=NodeSelector(node_selector_terms=[here]))),
        terminationGracePeriodSeconds=0,
        containers=[_sleeper(HOLDER_CONTAINER, resource, gpus, settings, {})],
    )
    # A drain, and the GPU Operator's driver upgrade, stop at a pod that has no controller.
    owner = {"apiVersion": GPU_NODE.api_version, "kind": GPU_NODE.name, "name": node.name, "uid": node.uid}
    owned = metadata | {"ownerReferences": [owner | {"controller": True}]}
    return Desired(POD, POD.manifest(owned, spec=spec), OnDrift.LEAVE)


def _sleeper(name: str, resource: str, gpus: int, settings: Settings, requests: Amounts) -> Json:
    limits = {key: max(amount, requests.get(key, 0)) for key, amount in _SLEEPER_LIMITS.items()}
    sides = {"requests": {"cpu": 1, **requests}, "limits": limits | {resource: 1000 * gpus}}
    return {
        "name": name,
        "image": settings.image,
        "command": ["sleep", "infinity"],
        "resources": {
            side: {key: format_quantity(amount) for key, amount in each.items()} for side, each in sides.items()
        },
        "securityContext": CONTAINER_SECURITY,
    }
