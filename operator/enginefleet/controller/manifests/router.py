"""Builds a model's router: HAProxy's Deployment, and the headless Services that list the Triton pods.

The configuration is part of the pod template. The routes are not: the operator writes them into an annotation of each
running pod, which the kubelet turns into a file within a second. So no change of pods, weights or shares restarts a
router.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import GROUP, RELEASE_LABEL, fingerprint
from enginefleet.api.protocols import OPENAI, PORTS
from enginefleet.api.schema import Json
from enginefleet.api.spec.access import Access
from enginefleet.api.spec.pod import PodSettings, Resources
from enginefleet.api.spec.router import WORK_SECONDS
from enginefleet.controller.manifests import haproxy
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    check_labels,
    outside_mesh,
    owned_metadata,
    pod_labels,
    pod_spec,
    secrets_label,
    selector,
)
from enginefleet.controller.manifests.routing import Routing
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.controller.views.router import ADMIN_PORT
from enginefleet.kube.kinds import DEPLOYMENT, DISRUPTION_BUDGET, SERVICE
from enginefleet.serving.drain import AGENT_PORT

ROUTES_ANNOTATION = f"{GROUP}/{haproxy.ROUTES_FILE}"
FITTED_ANNOTATION = f"{GROUP}/resources-fitted"
"""Marks a Deployment whose pods' resources the operator chose."""
KUBELET_PORT = 8405
DEFAULT_RESOURCES = Resources(requests={"cpu": "100m", "memory": "64Mi"}, limits={"memory": "512Mi"})
_MOUNTS = {"config": haproxy.DIRECTORY, "tokens": "/etc/tokens", "scratch": "/run/router", "tls": "/etc/tls"}


@dataclass(frozen=True)
class RouterSize:
    replicas: int
    resources: Resources = DEFAULT_RESOURCES
    max_unavailable: int = 0
    """How many may stop before their successors are ready."""


def name(model: InferenceModel) -> str:
    """Returns the router's name. Its hash avoids a clash with the objects of a model that is named NAME-router."""
    return f"{model.short_name}-router-{fingerprint(model.name, 6)}"


def service_name(model: InferenceModel, release: str = "") -> str:
    return f"{model.short_name}-pods-{fingerprint([model.name, release, ''], 10)}"


def is_router_object(model: InferenceModel, object_name: str) -> bool:
    """Whether this names the router's Deployment, its budget, one of its pods, or the Service that it looks up."""
    return object_name.startswith(name(model)) or object_name == service_name(model)


def objects(
    model: InferenceModel,
    size: RouterSize,
    routing: Routing,
    pod: PodSettings,
    settings: Settings,
    narrowing: Mapping[str, str] = {},
) -> list[Desired]:
    """Builds all of the router's objects. `narrowing` is passed to `services`."""
    metadata = owned_metadata(model, Role.ROUTER, name(model), pod.pod_labels or {})
    own_pods = {"matchLabels": selector(model, Role.ROUTER)}
    budget = {"selector": own_pods, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    rolling = {"maxSurge": "100%", "maxUnavailable": size.max_unavailable}
    deployment = {
        "replicas": size.replicas,
        "revisionHistoryLimit": 0,
        "selector": own_pods,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rolling},
        "template": _pod_template(model, size, routing, pod, settings),
    }
    fitted = {} if model.spec.router_settings.resources else {"annotations": {FITTED_ANNOTATION: "true"}}
    return [
        *services(model, routing, pod, narrowing),
        Desired(DISRUPTION_BUDGET, DISRUPTION_BUDGET.manifest(metadata, spec=budget)),
        Desired(DEPLOYMENT, DEPLOYMENT.manifest(metadata | fitted, spec=deployment)),
    ]


def services(
    model: InferenceModel, routing: Routing, pod: PodSettings, narrowing: Mapping[str, str] = {}
) -> list[Desired]:
    """Builds the headless Services of the Triton pods. `narrowing` holds further labels for all of their selectors.

    Routers look the first one up, for pods that the routes lack. The others make a canary known to a service mesh.
    """
    established = routing.established_release
    others = [route.release for route in routing.routes if established not in (None, route.release)]
    releases = {service_name(model): established} | {service_name(model, release): release for release in others}
    return [
        _headless(model, pod, own_name, ({RELEASE_LABEL: release} if release else {}) | dict(narrowing))
        for own_name, release in releases.items()
    ]


def _headless(model: InferenceModel, pod: PodSettings, own_name: str, narrowing: Mapping[str, str]) -> Desired:
    spec = {
        "clusterIP": "None",
        "selector": selector(model, Role.SERVER) | dict(narrowing),
        # Named so that a service mesh leaves the protocols alone, and no monitor takes a port for metrics.
        "ports": [{"name": f"tcp-{port}", "port": port} for port in (*PORTS.values(), AGENT_PORT)],
    }
    metadata = owned_metadata(model, Role.ROUTER, own_name, pod.pod_labels or {})
    return Desired(SERVICE, SERVICE.manifest(metadata, spec=spec))


def _pod_template(
    model: InferenceModel, size: RouterSize, routing: Routing, pod: PodSettings, settings: Settings
) -> Json:
    router = model.spec.router_settings
    items = [
        {"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{GROUP}/{file}']"}}
        for file in (*haproxy.FILES, haproxy.ROUTES_FILE)
    ]
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector(model, Role.ROUTER)},
        "matchLabelKeys": ["pod-template-hash"],
    }
    last_request = routing.protocol.longest_request_seconds
    longest_wait = router.wake_timeout_seconds + router.queue_timeout_seconds
    volumes = {"config": {"downwardAPI": {"items": items}}} | _secret_volumes(model.spec.access)
    labels = pod_labels(model, Role.ROUTER) | check_labels(model) | secrets_label(model)
    annotations = outside_mesh(pod.pod_annotations or {}, ADMIN_PORT, KUBELET_PORT)
    return {
        "metadata": {
            "labels": (pod.pod_labels or {}) | labels,
            "annotations": annotations | {f"{GROUP}/{file}": text for file, text in haproxy.FILES.items()},
        },
        "spec": pod_spec(
            pod,
            assigned_ids=settings.assigned_user_ids,
            priorityClassName=pod.priority_class_name,
            terminationGracePeriodSeconds=model.spec.rollout.drain_seconds + longest_wait + last_request,
            topologySpreadConstraints=[spread],
            containers=[_haproxy(size, _variables(model, routing, settings), volumes, settings)],
            volumes=[{"name": volume} | source for volume, source in volumes.items()],
        ),
    }


def _secret_volumes(access: Access) -> dict[str, Json]:
    """The Secrets are optional, so that a router can report a missing one, and the kubelet empties a deleted one."""
    secrets = {"tokens": access.token_secret_name, "tls": access.tls_secret_name}
    volumes: dict[str, Json] = {
        volume: {"secret": {"secretName": secret, "optional": True}} for volume, secret in secrets.items() if secret
    }
    if access.token_secret_name:  # for the list of its keys
        volumes["scratch"] = {"emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}}
    return volumes


def _variables(model: InferenceModel, routing: Routing, settings: Settings) -> dict[str, str]:
    spec, router = model.spec, model.spec.router_settings
    # From HAProxy 3.1, a connection whose calls wait may buffer 16 kB for each call that it is allowed. Tensors would
    # fill that. Prompts and the steps of sequences do not, and their clients keep many streams open.
    has_many_streams = routing.sequences or routing.has_many_streams
    switches = {
        "MAY_SLEEP": routing.may_sleep,
        "STATEFUL": routing.sequences,
        "OPENAI": routing.protocol is OPENAI,
        "REPOSITORY": routing.has_several_models,
        "ACCESS_LOG": router.access_log,
    }
    return {
        "MODEL": model.name,
        "MODEL_UID": model.metadata.uid,
        "PODS_NAME": f"{service_name(model)}.{model.namespace}.svc.{settings.router.cluster_domain}",
        "HEALTH_PATH": routing.protocol.ready_path,
        "HEALTHY_STATUSES": routing.protocol.healthy_statuses,
        "CALLS_PER_CONNECTION": "1000" if has_many_streams else "100",
        "DRAIN_SECONDS": str(spec.rollout.drain_seconds),
        "HOLD_SECONDS": str(router.wake_timeout_seconds),
        "QUEUE_SECONDS": str(router.queue_timeout_seconds),
        "WORK_SECONDS": str(WORK_SECONDS),
    } | {switch: "1" for switch, is_on in switches.items() if is_on}


def _haproxy(size: RouterSize, variables: Mapping[str, str], volumes: Collection[str], settings: Settings) -> Json:
    """Builds the container. The image's stop signal makes HAProxy finish its requests before it exits."""
    return {
        "name": "haproxy",
        "image": settings.router.image,
        "command": ["haproxy", "-db", "-f", f"{haproxy.DIRECTORY}/{haproxy.CONFIG_FILE}"],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            *({"name": variable, "value": value} for variable, value in variables.items()),
            # The scripts check tokens if TOKENS names a directory, and likewise for TLS.
            *({"name": volume.upper(), "value": _MOUNTS[volume]} for volume in volumes if volume != "config"),
        ],
        "ports": [{"name": port, "containerPort": number} for port, number in (PORTS | {"router": ADMIN_PORT}).items()],
        "resources": size.resources.to_json(),
        "securityContext": CONTAINER_SECURITY,
        "readinessProbe": _get("/ready") | {"periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 5},
        "livenessProbe": _get("/live") | {"periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
        "lifecycle": {"preStop": _get("/drain")},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": volume, "mountPath": _MOUNTS[volume], "readOnly": volume != "scratch"} for volume in volumes
        ],
    }


def _get(path: str) -> Json:
    return {"httpGet": {"path": path, "port": KUBELET_PORT}}
