"""Pods that ask for a GPU and do nothing with it: holders for builds, placeholders for autoscalers."""

from enginefleet.api.gpunode import Reservation
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER, ROLE_LABEL, holder_prefix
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
from enginefleet.controller.decide.placement import resource_of
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    owned_metadata,
    pod_spec,
    selector,
)
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import Role
from enginefleet.controller.views import Node
from enginefleet.kube.kinds import DEPLOYMENT, POD

_MOST_HOLDERS = 64


def holders(node: Node, runtime: str, reservation: Reservation, settings: Settings) -> list[Desired]:
    # Through the scheduler, not by nodeName, so that a holder never races a real pod for the same GPU.
    here = NodeTerm(match_fields=[Requirement(key="metadata.name", operator="In", values=[node.name])])
    spec = pod_spec(
        PodSettings(image_pull_secrets=settings.image_pull_secrets, tolerations=[Toleration(operator="Exists")]),
        affinity=Affinity(node_affinity=NodeAffinity(required=NodeTerms(node_selector_terms=[here]))),
        terminationGracePeriodSeconds=0,
        containers=[_sleeper(HOLDER_CONTAINER, reservation.resource, 1, settings)],
    )
    metadata = {"namespace": settings.namespace, "labels": {ROLE_LABEL: Role.HOLDER.value}}
    names = (f"{holder_prefix(node.name, runtime)}{i}" for i in range(min(reservation.count, _MOST_HOLDERS)))
    return [Desired(POD, POD.manifest(metadata | {"name": name}, spec=spec), OnDrift.LEAVE) for name in names]


def placeholders(model: InferenceModel, release: Release, count: int, settings: Settings) -> Desired:
    """No autoscaler makes a node for a pod that needs a ready label, so these ask without one."""
    affinity = release.pod.affinity
    template = {
        "metadata": {"labels": selector(model, Role.PLACEHOLDER)},
        "spec": pod_spec(
            release.pod,
            nodeSelector=release.pod.node_selector,
            affinity=Affinity(node_affinity=affinity.node_affinity) if affinity else None,
            priorityClassName=settings.placeholder_priority_class,  # low, so that any real pod preempts them
            terminationGracePeriodSeconds=0,
            containers=[_sleeper(PLACEHOLDER_CONTAINER, resource_of(release), release.revision.gpus_per_pod, settings)],
        ),
    }
    spec = {
        "replicas": count,
        "selector": {"matchLabels": selector(model, Role.PLACEHOLDER)},
        "template": template,
    }
    metadata = owned_metadata(model, Role.PLACEHOLDER, f"{model.short_name}.placeholder")
    return Desired(DEPLOYMENT, DEPLOYMENT.manifest(metadata, spec=spec))


def _sleeper(name: str, resource: str, gpus: int, settings: Settings) -> Json:
    return {
        "name": name,
        "image": settings.image,
        "command": ["sleep", "infinity"],
        "resources": {"requests": {"cpu": "1m"}, "limits": {"cpu": "100m", "memory": "32Mi", resource: str(gpus)}},
        "securityContext": CONTAINER_SECURITY,
    }
