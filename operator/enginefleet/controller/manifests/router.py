"""A model's router: HAProxy's Deployment, and the headless Services through which it finds the Triton pods.

The configuration is part of the pod template. A change is then a rolling restart, which loses no request, and which
takes seconds where a mounted ConfigMap takes a minute.
"""

from collections.abc import Mapping

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import GPU_CLASS_LABEL, GROUP, RELEASE_LABEL, fingerprint
from enginefleet.api.pod import PodSettings, Resources
from enginefleet.api.router import Router
from enginefleet.api.schema import Json
from enginefleet.controller.manifests import haproxy
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    owned_metadata,
    pod_labels,
    pod_spec,
    selector,
)
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Routing
from enginefleet.controller.manifests.serving import LONGEST_STREAM_SECONDS, PORTS
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.controller.views.router import ADMIN_PORT
from enginefleet.kube.kinds import DEPLOYMENT, DISRUPTION_BUDGET, SERVICE

DEFAULT_RESOURCES = Resources(requests={"cpu": "100m", "memory": "64Mi"}, limits={"memory": "512Mi"})
_LAST_REQUEST_SECONDS = 30


def name(model: InferenceModel) -> str:
    """The hash keeps it apart from the objects of a model that is named NAME-router."""
    return f"{model.short_name}-router-{fingerprint(model.name, 6)}"


def objects(
    model: InferenceModel, router: Router, routing: Routing, pod: PodSettings, settings: Settings
) -> list[Desired]:
    metadata = owned_metadata(model, Role.ROUTER, name(model), pod.pod_labels or {})
    own_pods = {"matchLabels": selector(model, Role.ROUTER)}
    budget = {"selector": own_pods, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    deployment = {
        "replicas": router.replicas,
        "revisionHistoryLimit": 0,
        "selector": own_pods,
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}},
        "template": _pod_template(model, router, routing, pod, settings),
    }
    return [
        *services(model, routing),
        Desired(DISRUPTION_BUDGET, DISRUPTION_BUDGET.manifest(metadata, spec=budget)),
        Desired(DEPLOYMENT, DEPLOYMENT.manifest(metadata, spec=deployment)),
    ]


def services(model: InferenceModel, routing: Routing) -> list[Desired]:
    """The catch-all comes first, since it may have to let go of a canary."""
    found = []
    for group in reversed(routing.groups):
        narrowing = {RELEASE_LABEL: routing.release_selected_by(group), GPU_CLASS_LABEL: group.gpu_class}
        found.append(_headless(model, haproxy.service_name(model, group), narrowing))
    if routing.sequences:
        found.append(_headless(model, haproxy.sequence_service_name(model), SEQUENCE_POD))
    return found


def _headless(model: InferenceModel, service_name: str, narrowing: Mapping[str, str]) -> Desired:
    spec = {
        "clusterIP": "None",
        "selector": selector(model, Role.SERVER) | {label: value for label, value in narrowing.items() if value},
        # Named so that a service mesh leaves the protocols alone, and no monitor takes a port for metrics.
        "ports": [{"name": f"tcp-{port}", "port": port} for port in PORTS.values()],
    }
    return Desired(SERVICE, SERVICE.manifest(owned_metadata(model, Role.ROUTER, service_name), spec=spec))


def _pod_template(
    model: InferenceModel, router: Router, routing: Routing, pod: PodSettings, settings: Settings
) -> Json:
    files = {
        haproxy.CONFIG_FILE: haproxy.config(model, routing, settings.router.cluster_domain),
        haproxy.SCRIPT_FILE: haproxy.script(model, router, routing),
    }
    items = [{"path": file, "fieldRef": {"fieldPath": f"metadata.annotations['{GROUP}/{file}']"}} for file in files]
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": selector(model, Role.ROUTER)},
        "matchLabelKeys": ["pod-template-hash"],
    }
    last_request = LONGEST_STREAM_SECONDS if model.spec.speaks_openai else _LAST_REQUEST_SECONDS
    longest_stop = model.spec.rollout.drain_seconds + router.wake_timeout_seconds + last_request
    return {
        "metadata": {
            "labels": (pod.pod_labels or {}) | pod_labels(model, Role.ROUTER),
            "annotations": (pod.pod_annotations or {}) | {f"{GROUP}/{file}": text for file, text in files.items()},
        },
        "spec": pod_spec(
            pod,
            assigned_ids=settings.assigned_user_ids,
            priorityClassName=pod.priority_class_name,
            terminationGracePeriodSeconds=longest_stop,
            topologySpreadConstraints=[spread],
            containers=[_haproxy(router, settings)],
            volumes=[{"name": "config", "downwardAPI": {"items": items}}],
        ),
    }


def _haproxy(router: Router, settings: Settings) -> Json:
    """The image's stop signal makes HAProxy finish its requests first."""
    return {
        "name": "haproxy",
        "image": settings.router.image,
        "command": ["haproxy", "-db", "-f", f"{haproxy.DIRECTORY}/{haproxy.CONFIG_FILE}"],
        "env": [{"name": haproxy.ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "ports": [{"name": port, "containerPort": number} for port, number in (PORTS | {"router": ADMIN_PORT}).items()],
        "resources": (router.resources or DEFAULT_RESOURCES).to_json(),
        "securityContext": CONTAINER_SECURITY,
        "readinessProbe": _get("/ready") | {"periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 5},
        "livenessProbe": _get("/live") | {"periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
        "lifecycle": {"preStop": _get("/drain")},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "config", "mountPath": haproxy.DIRECTORY, "readOnly": True}],
    }


def _get(path: str) -> Json:
    return {"httpGet": {"path": path, "port": ADMIN_PORT}}
