"""Whether a Prometheus would scrape the operator and load its alerts."""

import json
from collections.abc import Iterator, Mapping, Sequence

from enginefleet.api.schema import Json
from enginefleet.cli.checkup.finding import Check, Finding, Level
from enginefleet.cli.checkup.survey import Survey

_FIELDS = {"PodMonitor": "podMonitor", "PrometheusRule": "rule"}
_CHECK = Check("monitoring")


def monitoring(survey: Survey) -> Iterator[Finding]:
    found = survey.monitoring
    if found is None:
        remedy = "Install it, then install or upgrade the chart. docs/alerts.md has the metrics for other systems."
        yield _CHECK.found(Level.NOTE, "there is no Prometheus operator, so the chart sets up no alerts", remedy)
    elif found.refusal:
        remedy = "Run this as someone who may list prometheuses, podmonitors and prometheusrules."
        yield _CHECK.found(Level.WARNING, "not checked", remedy, evidence=[found.refusal])
    elif survey.installation and (missing := [kind for kind in _FIELDS if not found.ours.get(kind)]):
        remedy = "Run `helm upgrade` with monitoring.enabled=true."
        yield _CHECK.found(
            Level.WARNING, f"the chart has made no {' and no '.join(missing)}, so no alert fires", remedy
        )
    elif not found.servers:
        remedy = "Check that whatever reads PodMonitors and PrometheusRules here reads the chart's."
        yield _CHECK.found(Level.NOTE, "the Prometheus operator's kinds exist, but no Prometheus does", remedy)
    else:
        verdicts = [_verdict(survey, server, found.ours) for server in found.servers]
        yield next((verdict for verdict in verdicts if verdict.level == Level.OK), verdicts[0])


def _verdict(survey: Survey, server: Json, ours: Mapping[str, Sequence[Json]]) -> Finding:
    metadata, spec = server["metadata"], server.get("spec", {})
    name, level = (
        f"Prometheus {metadata['namespace']}/{metadata['name']}",
        Level.WARNING if survey.installation else Level.NOTE,
    )
    namespace_labels = survey.namespace_labels or {"kubernetes.io/metadata.name": survey.namespace}
    for kind, stem in _FIELDS.items():
        # No selector of namespaces means its own alone, and no selector of objects means none.
        namespaces, selector = spec.get(f"{stem}NamespaceSelector"), spec.get(f"{stem}Selector")
        is_own = metadata["namespace"] == survey.namespace
        if not (is_own if namespaces is None else _selects(namespaces, namespace_labels)):
            message = f"{name} reads no {kind} in namespace {survey.namespace}"
            return _CHECK.found(level, message, f"Widen its {stem}NamespaceSelector, or label the namespace to match.")
        labelled = [found["metadata"].get("labels", {}) for found in ours.get(kind, [])] or [{}]
        if selector is None or not all(_selects(selector, labels) for labels in labelled):
            wanted = (selector or {}).get("matchLabels")
            remedy = (
                f"Set the chart's monitoring.labels to {json.dumps(wanted)}."
                if wanted
                else f"Make its {stem}Selector match the chart's monitoring.labels."
            )
            return _CHECK.found(level, f"{name} does not select the chart's {kind}", remedy)
    return _CHECK.ok(f"{name} selects the chart's monitors and alerts")


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(term: Json) -> bool:
        is_listed = labels.get(term["key"]) in term.get("values", [])
        exists = term["key"] in labels
        return {"In": is_listed, "NotIn": not is_listed, "Exists": exists, "DoesNotExist": not exists}.get(
            term["operator"], False
        )

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )
