"""Reads the state of a cluster, and writes nothing."""

from datetime import UTC, datetime
from http import HTTPStatus
from importlib.metadata import version

from enginefleet.api.crd.definitions import is_current
from enginefleet.api.names import GROUP, ROLE_LABEL
from enginefleet.api.schema import Json
from enginefleet.cli.doctor.cluster_state import ClusterState, Installation, PrometheusState
from enginefleet.cli.installed_operator import OPERATOR, operator_namespace, operator_settings
from enginefleet.controller.election import LEASE_NAME
from enginefleet.controller.views import GpuNodeView, Node, Pod
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import Kind

_OURS = "app.kubernetes.io/name=enginefleet"
_PROMETHEUS_API = "monitoring.coreos.com/v1"

_NAMESPACE = Kind("v1", "Namespace", "namespaces")
_DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
_RUNTIME_CLASS = Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")
_DEVICE_CLASS = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
_RESOURCE_SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
_CLUSTER_POLICY = Kind("nvidia.com/v1", "ClusterPolicy", "clusterpolicies")
_PROMETHEUS = Kind(_PROMETHEUS_API, "Prometheus", "prometheuses")
_MONITORING = (
    Kind(_PROMETHEUS_API, "PodMonitor", "podmonitors"),
    Kind(_PROMETHEUS_API, "PrometheusRule", "prometheusrules"),
)


def gather(kube: Kube, planned_namespace: str) -> ClusterState:
    kubernetes = kube.document("/version")["gitVersion"]
    groups = frozenset(group["name"] for group in kube.document("/apis")["groups"])
    nodes = list(kube.list(kinds.NODE))
    installed_in = operator_namespace(kube)
    namespace = installed_in or planned_namespace
    crds = (
        kube.get(kinds.DEFINITION, "", f"{kind.plural}.{GROUP}") for kind in (kinds.INFERENCE_MODEL, kinds.GPU_NODE)
    )
    policies = _if_served(kube, _CLUSTER_POLICY) if "nvidia.com" in groups else []
    labels = {_name(raw): raw["metadata"].get("labels", {}) for raw in kube.list(_NAMESPACE)}
    installation = _installation(kube, namespace) if installed_in else None
    would_close = installation and installation.predates_policies
    return ClusterState(
        now=datetime.now(UTC),
        own_version=version("enginefleet"),
        kubernetes=kubernetes,
        namespace=namespace,
        namespace_labels=labels.get(namespace, {}),
        api_groups=groups,
        nodes=[*map(Node.parse, nodes)],
        operating_systems={_name(raw): raw.get("status", {}).get("nodeInfo", {}).get("osImage", "") for raw in nodes},
        gpu_nodes={_name(raw): GpuNodeView.parse(raw) for raw in _if_served(kube, kinds.GPU_NODE)},
        runtime_classes=[*map(_name, kube.list(_RUNTIME_CLASS))],
        device_classes=[*map(_name, _if_served(kube, _DEVICE_CLASS))],
        resource_slices=_if_served(kube, _RESOURCE_SLICE),
        gpu_operator=policies[0].get("spec", {}) if policies else None,
        current_definitions={_name(crd): is_current(crd) for crd in crds if crd},
        installation=installation,
        monitoring=_monitoring(kube, namespace) if "monitoring.coreos.com" in groups else None,
        labels_by_namespace=labels,
        daemon_sets=list(kube.list(_DAEMON_SET)),
        models=_if_served(kube, kinds.INFERENCE_MODEL) if would_close else [],
        network_policies=list(kube.list(kinds.NETWORK_POLICY)) if would_close else [],
    )


def _installation(kube: Kube, namespace: str) -> Installation | None:
    if not (operator := kube.get(kinds.DEPLOYMENT, namespace, OPERATOR)):
        return None
    events = sorted(
        kube.list(kinds.EVENT, namespace, field_selector="reason=FailedCreate"),
        key=lambda event: event.get("lastTimestamp") or "",
    )
    return Installation(
        operator=operator,
        settings=operator_settings(operator),
        lease=kube.get(kinds.LEASE, namespace, LEASE_NAME),
        agent_sets=list(kube.list(_DAEMON_SET, namespace, label_selector=_OURS)),
        pods=[
            pod for raw in kube.list(kinds.POD, namespace, label_selector=ROLE_LABEL) if (pod := Pod.parse(raw)).is_live
        ],
        refusals={event["involvedObject"].get("name", ""): event.get("message", "") for event in events},
    )


def _monitoring(kube: Kube, namespace: str) -> PrometheusState:
    try:
        ours = {kind.name: _if_served(kube, kind, namespace, label_selector=_OURS) for kind in _MONITORING}
        return PrometheusState(_if_served(kube, _PROMETHEUS), ours)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return PrometheusState(refusal=str(error))


def _if_served(kube: Kube, kind: Kind, namespace: str = "", **selectors: str) -> list[Json]:
    """Lists the objects of a kind, or none if the cluster does not have the kind."""
    try:
        return list(kube.list(kind, namespace, **selectors))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return []


def _name(raw: Json) -> str:
    return str(raw["metadata"]["name"])
