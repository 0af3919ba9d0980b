"""Checks that a Prometheus would scrape the operator and load its alerts."""

import json
from collections.abc import Iterator, Mapping, Sequence

from enginefleet.api.schema import Json
from enginefleet.api.spec.access import NAMESPACE_NAME_LABEL
from enginefleet.cli.doctor.cluster_state import ClusterState
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel
from enginefleet.controller.settings import MonitoringSettings
from enginefleet.kube.selectors import selects

_FIELDS = {"PodMonitor": "podMonitor", "PrometheusRule": "rule"}
_CHECK = DoctorCheck("monitoring")


def monitoring(cluster: ClusterState) -> Iterator[Finding]:
    found = cluster.monitoring
    if found is None:
        remedy = "Install it, then install or upgrade the chart. docs/alerts.md has the metrics for other systems."
        yield _CHECK.found(FindingLevel.NOTE, "there is no Prometheus operator, so the chart sets up no alerts", remedy)
    elif found.refusal:
        remedy = "Run this as someone who may list prometheuses, podmonitors and prometheusrules."
        yield _CHECK.found(FindingLevel.WARNING, "not checked", remedy, evidence=[found.refusal])
    elif cluster.installation and (missing := [kind for kind in _FIELDS if not found.ours.get(kind)]):
        remedy = "Run `helm upgrade` with monitoring.enabled=true."
        yield _CHECK.found(
            FindingLevel.WARNING, f"the chart has made no {' and no '.join(missing)}, so no alert fires", remedy
        )
    elif not found.servers:
        remedy = "Check that whatever reads PodMonitors and PrometheusRules here reads the chart's."
        yield _CHECK.found(FindingLevel.NOTE, "the Prometheus operator's CRDs exist, but no Prometheus does", remedy)
    else:
        verdicts = [_verdict(cluster, server, found.ours) for server in found.servers]
        yield next((verdict for verdict in verdicts if verdict.level == FindingLevel.OK), verdicts[0])


def _verdict(cluster: ClusterState, server: Json, ours: Mapping[str, Sequence[Json]]) -> Finding:
    """Returns the finding for one Prometheus: the first thing that keeps it from the chart's objects, or ok."""
    metadata, spec = server["metadata"], server.get("spec", {})
    name, level = (
        f"Prometheus {metadata['namespace']}/{metadata['name']}",
        FindingLevel.WARNING if cluster.installation else FindingLevel.NOTE,
    )
    namespace_labels = cluster.namespace_labels or {NAMESPACE_NAME_LABEL: cluster.namespace}
    for kind, stem in _FIELDS.items():
        # Without a namespace selector Prometheus reads only its own namespace. Without a selector it reads nothing.
        namespaces, selector = spec.get(f"{stem}NamespaceSelector"), spec.get(f"{stem}Selector")
        is_own = metadata["namespace"] == cluster.namespace
        if not (is_own if namespaces is None else selects(namespaces, namespace_labels)):
            message = f"{name} reads no {kind} in namespace {cluster.namespace}"
            return _CHECK.found(level, message, f"Widen its {stem}NamespaceSelector, or label the namespace to match.")
        labelled = [found["metadata"].get("labels", {}) for found in ours.get(kind, [])] or [{}]
        if selector is None or not all(selects(selector, labels) for labels in labelled):
            wanted = (selector or {}).get("matchLabels")
            remedy = (
                f"Set the chart's monitoring.labels to {json.dumps(wanted)}."
                if wanted
                else f"Make its {stem}Selector match the chart's monitoring.labels."
            )
            return _CHECK.found(level, f"{name} does not select the chart's {kind}", remedy)
    if not _is_admitted(cluster, server):
        peer = {"namespaceSelector": {"matchLabels": {NAMESPACE_NAME_LABEL: metadata["namespace"]}}}
        message = f"the NetworkPolicies of {cluster.own_version} do not let {name} read any metrics"
        return _CHECK.found(level, message, f"Add `{json.dumps(peer)}` to the chart's monitoring.from.")
    return _CHECK.ok(f"{name} selects the chart's monitors and alerts")


def _is_admitted(cluster: ClusterState, server: Json) -> bool:
    """Whether the NetworkPolicies let this Prometheus in. An ipBlock is taken to, as the pod's address is unknown."""
    settings = cluster.installation.settings if cluster.installation else None
    if settings and not settings.access.network_policies:
        return True
    namespace, name = server["metadata"]["namespace"], server["metadata"]["name"]
    labels = (server.get("spec", {}).get("podMetadata") or {}).get("labels", {}) | {
        "app.kubernetes.io/name": "prometheus",
        "app.kubernetes.io/managed-by": "prometheus-operator",
        **dict.fromkeys(("app.kubernetes.io/instance", "operator.prometheus.io/name", "prometheus"), name),
    }
    of_namespace = cluster.labels_by_namespace.get(namespace, {NAMESPACE_NAME_LABEL: namespace})
    peers = (settings.monitoring if settings else MonitoringSettings()).peers(cluster.namespace)
    return any(
        peer.ip_block
        or (
            peer.namespace_selector
            and selects(peer.namespace_selector.to_json(), of_namespace)
            and selects(peer.pod_selector.to_json() if peer.pod_selector else {}, labels)
        )
        for peer in peers
    )
