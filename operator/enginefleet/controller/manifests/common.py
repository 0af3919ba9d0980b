"""The labels, metadata and pod fields that all of the operator's objects share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import (
    API_VERSION,
    DEFAULT_GPU_RESOURCE,
    GROUP,
    MODEL_LABEL,
    MODEL_UID_LABEL,
    REVISION_LABEL,
    ROLE_LABEL,
    UNPRIVILEGED_ID,
    fingerprint,
)
from enginefleet.api.schema import Json, Schema
from enginefleet.api.spec.pod import (
    NodeAffinity,
    NodeSelector,
    NodeSelectorRequirement,
    NodeSelectorTerm,
    PodSettings,
    Toleration,
)
from enginefleet.controller.snapshot import ObjectKey
from enginefleet.controller.views import Role
from enginefleet.kube.kinds import INFERENCE_MODEL, Kind

TOKENS_LABEL, TLS_LABEL = f"{GROUP}/tokens", f"{GROUP}/tls"
SECRETS_LABEL = f"{GROUP}/secrets"
GPU_TOLERATION = Toleration(key=DEFAULT_GPU_RESOURCE, operator="Exists")

# With _POD_SECURITY, all that the `restricted` Pod Security Standard asks for.
CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_POD_SECURITY = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
_OUR_USER = {"runAsUser": UNPRIVILEGED_ID, "runAsGroup": UNPRIVILEGED_ID}
_UNMESHED_PORTS = ("traffic.sidecar.istio.io/excludeInboundPorts", "config.linkerd.io/skip-inbound-ports")


class OnDrift(Enum):
    """What to do when the live object differs from the desired one."""

    APPLY = auto()
    APPLY_EXACTLY = auto()
    """Like APPLY, but a field that was added to the spec is drift too, since it can widen a selector."""
    REPLACE = auto()
    REPLACE_IF_EDITED = auto()
    """Only a change of the desired object counts, since the API server drops fields whose feature gate is off."""
    LEAVE = auto()
    SCALE = auto()
    """Only a Deployment's replicas and annotations are set. It keeps its pod template."""


@dataclass(frozen=True)
class Desired:
    """An object that should exist."""

    kind: Kind
    body: Json
    on_drift: OnDrift = OnDrift.APPLY

    @property
    def key(self) -> ObjectKey:
        return self.kind, self.body["metadata"].get("namespace", ""), self.body["metadata"]["name"]

    @property
    def role(self) -> str | None:
        labels: Mapping[str, str] = self.body["metadata"]["labels"]
        return labels.get(ROLE_LABEL)


def selector(model: InferenceModel, role: Role) -> dict[str, str]:
    return {MODEL_LABEL: model.short_name, ROLE_LABEL: role.value}


def pod_labels(model: InferenceModel, role: Role) -> dict[str, str]:
    return selector(model, role) | {MODEL_UID_LABEL: model.metadata.uid}


def check_labels(model: InferenceModel) -> dict[str, str]:
    """Returns the labels of routers that demand the spec's tokens and TLS. The Service selects by them."""
    access = model.spec.access
    secrets = {TOKENS_LABEL: access.token_secret_name, TLS_LABEL: access.tls_secret_name}
    return {label: "required" for label, secret in secrets.items() if secret}


def secrets_label(model: InferenceModel) -> dict[str, str]:
    """Returns the label that tells routers with the spec's Secrets from those with earlier ones."""
    access = model.spec.access
    return {SECRETS_LABEL: fingerprint([access.token_secret_name, access.tls_secret_name])} if access.is_guarded else {}


def owned_metadata(model: InferenceModel, role: Role, name: str, labels: Mapping[str, str] = {}) -> Json:
    owner = {"apiVersion": API_VERSION, "kind": INFERENCE_MODEL.name, "name": model.name, "uid": model.metadata.uid}
    return {
        "name": name,
        "namespace": model.namespace,
        "labels": {**labels, **selector(model, role), "app.kubernetes.io/managed-by": "enginefleet"},
        "ownerReferences": [owner | {"controller": True}],
    }


def revision_metadata(model: InferenceModel, release: Release) -> Json:
    name = release.revision.name
    return owned_metadata(model, Role.SERVER, name, (release.pod.pod_labels or {}) | {REVISION_LABEL: name})


def pod_spec(settings: PodSettings, *, assigned_ids: bool = False, **fields: object) -> Json:
    """Builds a pod spec from `fields` and those that all of a model's pods share. Empty fields are left out."""
    spec = {
        "securityContext": _POD_SECURITY | ({} if assigned_ids else _OUR_USER),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "serviceAccountName": settings.service_account_name,
        "imagePullSecrets": settings.image_pull_secrets,
        "tolerations": [GPU_TOLERATION, *(settings.tolerations or [])],
    }
    return {name: plain(value) for name, value in (spec | fields).items() if value not in (None, [], {}, "")}


def outside_mesh(annotations: Mapping[str, str], *ports: int) -> dict[str, str]:
    """Adds annotations that keep these ports out of a mesh, which may refuse the operator, agents and Prometheus."""
    numbers = [str(port) for port in ports]
    return {**annotations, **{key: ",".join(filter(None, [annotations.get(key), *numbers])) for key in _UNMESHED_PORTS}}


def plain(value: object) -> object:
    """Returns the value with each API type converted to JSON."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.to_json() if isinstance(value, Schema) else value


def also_requiring(affinity: NodeAffinity | None, *requirements: NodeSelectorRequirement) -> NodeAffinity:
    """Returns the affinity with these requirements added to each of its terms, since terms are alternatives."""
    affinity = affinity or NodeAffinity()
    terms = affinity.required.node_selector_terms if affinity.required else [NodeSelectorTerm()]
    terms = [term.replace(match_expressions=[*(term.match_expressions or []), *requirements]) for term in terms]
    return affinity.replace(required=NodeSelector(node_selector_terms=terms))


def literal(text: str) -> str:
    """Escapes text for a variable or an argument, in which Kubernetes would expand $(NAME)."""
    return text.replace("$", "$$")
