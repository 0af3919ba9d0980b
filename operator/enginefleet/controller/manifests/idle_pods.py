"""Pods that ask for a GPU and do nothing with it: holders keep it, placeholders wake autoscalers."""

from collections.abc import Sequence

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
from enginefleet.api.pod import (
    Affinity,
    NodeAffinity,
    NodeTerm,
    NodeTerms,
    PodSettings,
    Requirement,
    Toleration,
)
from enginefleet.api.schema import Json
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    also_requiring,
    pod_spec,
    selector,
)
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.kube.kinds import DEPLOYMENT, POD

_MOST_HOLDERS = 64


def build_holders(node: str, runtime: str, reservation: Reservation, settings: Settings) -> list[Desired]:
    names = (f"{holder_prefix(node, runtime)}{index}" for index in range(min(reservation.count, _MOST_HOLDERS)))
    metadata = {"namespace": settings.namespace, "labels": {ROLE_LABEL: Role.HOLDER.value}}
    return [_holder(metadata | {"name": name}, node, reservation.resource, 1, settings) for name in names]


def handover_holder(model: InferenceModel, release: Release, node: str, settings: Settings) -> Desired:
    metadata = _on_behalf_of(model, Role.HOLDER, settings)
    metadata["name"] += f"-{fingerprint(node, 6)}"
    return _holder(metadata, node, release.gpu_resource, release.revision.gpus_per_pod, settings)


def placeholders(
    model: InferenceModel,
    release: Release,
    count: int,
    avoided_classes: Sequence[str],
    avoided_nodes: Sequence[str],
    settings: Settings,
) -> Desired:
    """No autoscaler makes a node for a pod that needs a ready label, so these ask for a node without one."""
    absent = [READY_LABEL_PREFIX + part.revision.name for part in release.parts]
    absent += [CLASS_LABEL_PREFIX + name for name in avoided_classes]
    requirements = [Requirement(key=label, operator="DoesNotExist") for label in absent]
    nodes = also_requiring((release.pod.affinity or Affinity()).node_affinity, *requirements)
    if nodes.required and avoided_nodes:
        elsewhere = [Requirement(key="metadata.name", operator="NotIn", values=[name]) for name in avoided_nodes]
        terms = [
            t.replace(match_fields=[*(t.match_fields or []), *elsewhere]) for t in nodes.required.node_selector_terms
        ]
        nodes = nodes.replace(required=NodeTerms(node_selector_terms=terms))
    metadata = _on_behalf_of(model, Role.PLACEHOLDER, settings)
    pod = pod_spec(
        PodSettings(image_pull_secrets=settings.image_pull_secrets, tolerations=release.pod.tolerations),
        assigned_ids=settings.assigned_user_ids,
        nodeSelector=release.pod.node_selector,
        affinity=Affinity(node_affinity=nodes),
        priorityClassName=settings.placeholder_priority_class,  # low, so that any real pod preempts them
        terminationGracePeriodSeconds=0,
        containers=[_sleeper(PLACEHOLDER_CONTAINER, release.gpu_resource, release.revision.gpus_per_pod, settings)],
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
    """In the operator's namespace, where they use up none of the tenant's quota."""
    return {
        "name": f"enginefleet-{role}-{fingerprint([model.namespace, model.short_name], 12)}",
        "namespace": settings.namespace,
        "labels": selector(model, role) | {NAMESPACE_LABEL: model.namespace},
    }


def _holder(metadata: Json, node: str, resource: str, gpus: int, settings: Settings) -> Desired:
    # Through the scheduler, not by nodeName, so that a holder never races a real pod for the same GPU.
    here = NodeTerm(match_fields=[Requirement(key="metadata.name", operator="In", values=[node])])
    spec = pod_spec(
        PodSettings(image_pull_secrets=settings.image_pull_secrets, tolerations=[Toleration(operator="Exists")]),
        assigned_ids=settings.assigned_user_ids,
        affinity=Affinity(node_affinity=NodeAffinity(required=NodeTerms(node_selector_terms=[here]))),
        terminationGracePeriodSeconds=0,
        containers=[_sleeper(HOLDER_CONTAINER, resource, gpus, settings)],
    )
    return Desired(POD, POD.manifest(metadata, spec=spec), OnDrift.LEAVE)


def _sleeper(name: str, resource: str, gpus: int, settings: Settings) -> Json:
    return {
        "name": name,
        "image": settings.image,
        "command": ["sleep", "infinity"],
        # A tight CPU limit would throttle the container's start for seconds.
        "resources": {"requests": {"cpu": "1m"}, "limits": {"cpu": "1", "memory": "32Mi", resource: str(gpus)}},
        "securityContext": CONTAINER_SECURITY,
    }
