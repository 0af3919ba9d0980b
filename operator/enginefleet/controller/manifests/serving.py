"""Builds a model's Triton Deployment and its disruption budget.

A change to the pod template needs a new `TEMPLATE_VERSION`, so that an upgrade rolls it out by the ordinary rules.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from enginefleet.api.capacity import GpuGroup
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import (
    CLASS_LABEL_PREFIX,
    FULL_LABEL_PREFIX,
    GPU_GROUP_LABEL,
    GPU_PRICE_LABEL,
    GROUP,
    MODEL_UID_LABEL,
    PROTOCOL_LABEL,
    READY_LABEL_PREFIX,
    RELEASE_LABEL,
    REVISION_LABEL,
    SHARING_GATE,
    SHARING_LABEL,
    SM_LABEL,
    fingerprint,
)
from enginefleet.api.protocols import TRITON, ServingProtocol, protocol_named
from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import (
    Affinity,
    EnvVar,
    NodeSelectorRequirement,
    NodeSelectorTerm,
    PreferredSchedulingTerm,
    Resources,
)
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    also_requiring,
    owned_metadata,
    plain,
    pod_labels,
    pod_spec,
    selector,
)
from enginefleet.controller.manifests.gpu_claims import template_name
from enginefleet.controller.manifests.probes import server_probes
from enginefleet.controller.manifests.tracing import tracing_flags, tracing_variables
from enginefleet.controller.views import Role
from enginefleet.formats import FORMATS
from enginefleet.kube.kinds import DEPLOYMENT, DISRUPTION_BUDGET
from enginefleet.serving.drain import DRAIN_SIGNAL, UID_VARIABLE
from enginefleet.serving.launcher import LAUNCHER_FILE

TEMPLATE_VERSION = 5
"""The version of the Deployment and its pod template."""

_SUFFIX = re.compile("(?:(-[0-9a-f]{10})(?:-[0-9a-f]{5})?)?")  # of the release, and of the chosen GPUs
_MOUNT_PATH = "/engines"
_EMPTY_DIRS: dict[str, tuple[str, Json]] = {"shm": ("/dev/shm", {"medium": "Memory"}), "tmp": ("/tmp", {})}
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


@dataclass(frozen=True)
class GpuChoice:
    """The GPUs that a Deployment's pods must run on: those of a group, or any but some classes."""

    group: GpuGroup
    avoided_classes: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return fingerprint([self.group.classes, self.group.price_label, self.avoided_classes], 5)

    def requirements(self) -> Iterator[NodeSelectorRequirement]:
        for name in self.avoided_classes:
            yield NodeSelectorRequirement(key=CLASS_LABEL_PREFIX + name, operator="DoesNotExist")
        for name in self.group.classes:
            yield NodeSelectorRequirement(key=CLASS_LABEL_PREFIX + name, operator="In", values=["true"])
        if len(self.group.classes) == 1:
            yield NodeSelectorRequirement(key=SM_LABEL, operator="NotIn", values=["mixed"])
        if self.group.price_label:
            yield NodeSelectorRequirement(key=GPU_PRICE_LABEL, operator="In", values=[self.group.price_label])
        elif self.group.classes:
            yield NodeSelectorRequirement(key=GPU_PRICE_LABEL, operator="DoesNotExist")


def group_label(group: GpuGroup) -> str:
    """Returns the value of `GPU_GROUP_LABEL` on the pods that must run in the group."""
    return GpuChoice(group).id


def disruption_budget(model: InferenceModel, labels: Mapping[str, str]) -> Desired:
    spec = {
        "selector": {"matchLabels": selector(model, Role.SERVER)},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    metadata = owned_metadata(model, Role.SERVER, model.short_name, labels)
    return Desired(DISRUPTION_BUDGET, DISRUPTION_BUDGET.manifest(metadata, spec=spec))


def deployment_name(model: InferenceModel, release: Release, choice: GpuChoice | None = None) -> str:
    """Returns the Deployment's name. One with the first template, which 0.1.0 created, has the model's own name."""
    name = model.short_name if release.template == 1 else f"{model.short_name}-{release.id}"
    return f"{name}-{choice.id}" if choice else name


def part_name(model: InferenceModel, name: str | None) -> str | None:
    """Returns a Deployment's name without its choice of GPUs, or None if it is not the model's."""
    stem = model.short_name
    found = name and name.startswith(stem) and _SUFFIX.fullmatch(name, len(stem))
    return stem + (found[1] or "") if found else None


def deployment(
    model: InferenceModel, release: Release, replicas: int, nudge: str | None, choice: GpuChoice | None = None
) -> Desired:
    """Builds the Deployment. One with an earlier template is only scaled, since a new one would restart its pods."""
    own_pods = selector(model, Role.SERVER) | {RELEASE_LABEL: release.name} | _choice_label(choice)
    own_pods |= {REVISION_LABEL: release.revision.name} if release.name != release.id else {}
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 2,
        "selector": {"matchLabels": own_pods},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": pod_template(model, release, choice),
    }
    labels = (release.pod.pod_labels or {}) | {RELEASE_LABEL: release.name}
    metadata = owned_metadata(model, Role.SERVER, deployment_name(model, release, choice), labels)
    annotations = {"annotations": {f"{GROUP}/try-again": nudge}} if nudge else {}
    on_drift = OnDrift.APPLY if release.template == TEMPLATE_VERSION else OnDrift.SCALE
    return Desired(DEPLOYMENT, DEPLOYMENT.manifest(metadata | annotations, spec=spec), on_drift)


def pod_template(model: InferenceModel, release: Release, choice: GpuChoice | None = None) -> Json:
    pod, revision = release.pod, release.revision.name
    ours = (
        pod_labels(model, Role.SERVER) | {REVISION_LABEL: revision, RELEASE_LABEL: release.name} | _choice_label(choice)
    )
    annotations, protocol = _annotations(release), protocol_named(release.revision.protocol)
    ours |= {} if protocol is TRITON else {PROTOCOL_LABEL: protocol.name}
    ours |= {SHARING_LABEL: str(release.sharing.memory_mib or "measured")} if release.sharing else {}
    return {
        "metadata": {"labels": (pod.pod_labels or {}) | ours} | ({"annotations": annotations} if annotations else {}),
        "spec": pod_spec(
            pod,
            assigned_ids=release.platform.assigned_user_ids,
            nodeSelector=pod.node_selector,
            affinity=_affinity(release, choice),
            runtimeClassName=pod.runtime_class_name,
            priorityClassName=pod.priority_class_name,
            terminationGracePeriodSeconds=release.drain_seconds + protocol.longest_request_seconds + 5,
            resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": template_name(release)}]
            if release.dra
            else None,
            schedulingGates=[{"name": SHARING_GATE}] if release.sharing else None,
            containers=[_server(model, release, protocol)],
            volumes=[
                {"name": "engines", "persistentVolumeClaim": {"claimName": revision, "readOnly": True}},
                *({"name": name, "emptyDir": _EMPTY_DIRS[name][1]} for name in _empty_dirs(release)),
            ],
        ),
    }


def _empty_dirs(release: Release) -> list[str]:
    """Returns the emptyDir volumes' names. Under MPS, ours would hide the /dev/shm that the device plugin mounts."""
    platform = release.platform
    return [name for name in _EMPTY_DIRS if platform.empty_dirs and not (platform.mps and name == "shm")]


def _annotations(release: Release) -> dict[str, str]:
    volumes = _empty_dirs(release)
    return ({_SAFE_TO_EVICT: ",".join(volumes)} if volumes else {}) | (release.pod.pod_annotations or {})


def _choice_label(choice: GpuChoice | None) -> dict[str, str]:
    return {GPU_GROUP_LABEL: choice.id} if choice else {}


def _affinity(release: Release, choice: GpuChoice | None) -> Affinity:
    affinity = release.pod.affinity or Affinity()
    ready = NodeSelectorRequirement(key=f"{READY_LABEL_PREFIX}{release.revision.name}", operator="In", values=["true"])
    has_room = NodeSelectorRequirement(key=FULL_LABEL_PREFIX + release.id, operator="DoesNotExist")
    nodes = also_requiring(affinity.node_affinity, ready, has_room, *(choice.requirements() if choice else ()))
    preferred = [
        PreferredSchedulingTerm(
            weight=max(100 >> rank, 1),
            preference=NodeSelectorTerm(
                match_expressions=[NodeSelectorRequirement(key=f"{CLASS_LABEL_PREFIX}{name}", operator="Exists")]
            ),
        )
        for rank, name in enumerate(release.preferred_classes)
    ]
    return affinity.replace(node_affinity=nodes.replace(preferred=[*(nodes.preferred or []), *preferred] or None))


def _server(model: InferenceModel, release: Release, protocol: ServingProtocol) -> Json:
    drain = release.drain_seconds
    # A maximum connection age moves a gRPC client to a live pod within the drain. A router needs none, and a large
    # answer can be cut off when Triton closes the connection.
    ageing = (
        [f"--grpc-max-connection-age={drain * 250}"] if release.ages_connections and "grpc" in protocol.ports else []
    )
    has_several_models = FORMATS[release.revision.format].has_several_models
    ready_path = protocol.ready_path if has_several_models else protocol.model_ready_path.format(model=model.name)
    return {
        "name": "triton",
        "image": release.revision.runtime.triton_image,
        "command": ["python3", "-I", "-S", f"{_MOUNT_PATH}/{LAUNCHER_FILE}"],
        "args": [*ageing, *protocol.flags, *tracing_flags(model, release)],
        "env": plain(_environment(model, release)),
        "ports": [{"name": name, "containerPort": port} for name, port in protocol.ports.items()],
        "resources": _resources(release),
        "securityContext": CONTAINER_SECURITY,
        **server_probes(protocol, ready_path),
        "lifecycle": {
            "preStop": {
                "exec": {"command": ["sh", "-c", f"kill -{DRAIN_SIGNAL.name.removeprefix('SIG')} 1; sleep {drain}"]}
            }
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "engines", "mountPath": _MOUNT_PATH, "readOnly": True},
            *({"name": name, "mountPath": _EMPTY_DIRS[name][0]} for name in _empty_dirs(release)),
        ],
    }


def _environment(model: InferenceModel, release: Release) -> list[EnvVar]:
    """Returns each variable once, since the API server refuses to apply a name twice. The last value wins."""
    ours = [
        EnvVar(name="HOME", value="/tmp"),
        # The launcher listens on the IP family of this address.
        EnvVar(name="POD_IP", value_from={"fieldRef": {"fieldPath": "status.podIP"}}),
        EnvVar(name=UID_VARIABLE, value_from={"fieldRef": {"fieldPath": f"metadata.labels['{MODEL_UID_LABEL}']"}}),
        *tracing_variables(model, release),
    ]
    if not release.platform.empty_dirs:
        ours.append(EnvVar(name="TMPDIR", value="/dev/shm"))
    return list({variable.name: variable for variable in [*ours, *(release.pod.env or [])]}.values())


def _resources(release: Release) -> Json:
    asked, gpu = release.pod.resources or Resources(), release.gpu_resource
    # Whatever the user wrote for the GPU, Triton gets as many as its engine was built for.
    amounts = {
        side: {name: str(amount) for name, amount in values.items() if name != gpu}
        for side, values in asked.to_json().items()
    }
    if release.requests:
        amounts["requests"] = release.requests | amounts.get("requests", {})
    if release.dra:
        return {**amounts, "claims": [{"name": "gpu"}]}
    return amounts | {"limits": amounts.get("limits", {}) | {gpu: str(release.revision.gpus_per_pod)}}
