"""The chart's PodMonitors, PrometheusRule and dashboard, and the metrics that they use."""

import json
import re

import pytest
import yaml

from enginefleet.api.names import ROLE_LABEL
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.metrics import GAUGES, Metrics
from enginefleet.controller.views import Role
from enginefleet.serving.openai_faults import _COUNTER
from tests.chart.dashboard import DASHBOARD, queries
from tests.chart.helm import ROOT, alert_rules, container, find, operator_pod, render, run
from tests.unit.controller.world import SETTINGS

APIS = tuple(f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule"))
ALL_KINDS = [*["PodMonitor"] * 4, "PrometheusRule"]
RUNBOOK = ROOT / "docs/alerts.md"
EXPORTED = {family.name + "_total" * (family.type == "counter") for family in Metrics(ClusterCache(SETTINGS)).collect()}
# tests/router checks these against a running router.
OF_ROUTER = set(re.findall(r"`(enginefleet_router_\w+)`", RUNBOOK.read_text()))


def rules(*flags):
    return {rule["alert"]: rule for group in alert_rules(*flags)["groups"] for rule in group["rules"]}


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        ((), []),
        (APIS, ALL_KINDS),
        (APIS[1:], ["PrometheusRule"]),
        (("--set=monitoring.enabled=true",), ALL_KINDS),
        (("--set=monitoring.enabled=false", *APIS), []),
    ],
)
def test_kinds_follow_the_cluster(flags, kinds):
    assert sorted(m["kind"] for m in render(*flags) if m["apiVersion"].startswith("monitoring.")) == kinds


def test_operator_is_scraped_with_its_own_labels():
    manifests = render(*APIS)
    monitor, pod = find(manifests, "PodMonitor", "enginefleet-operator")["spec"], operator_pod(manifests)
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert endpoint["port"] in [port["name"] for port in container(pod)["ports"]]
    assert endpoint["honorLabels"]


@pytest.mark.parametrize(("name", "role"), [("triton", Role.SERVER), ("router", Role.ROUTER)])
def test_a_models_pods_are_scraped_in_every_namespace(name, role):
    monitor = find(render(*APIS), "PodMonitor", f"enginefleet-{name}")["spec"]
    assert monitor["selector"]["matchLabels"] == {ROLE_LABEL: role.value}
    assert monitor["namespaceSelector"] == {"any": True}


def test_extra_labels():
    manifests = render(*APIS, "--set=monitoring.labels.release=stack")
    assert sorted(m["kind"] for m in manifests if m["metadata"]["labels"].get("release") == "stack") == ALL_KINDS


def test_alerts_are_tuned_one_by_one():
    tuned = rules(
        "--set=monitoring.alerts.GPUUnusable.enabled=false,monitoring.alerts.AgentSilent.for=3s",
        "--set=monitoring.alerts.AgentSilent.severity=page,monitoring.alerts.EngineBuildStuck.afterSeconds=7",
        "--set=monitoring.alertLabels.team=ml,monitoring.runbookUrl=https://docs.test/alerts",
    )
    assert rules().keys() - tuned.keys() == {"GPUUnusable"}
    assert tuned["AgentSilent"]["for"] == "3s"
    assert tuned["AgentSilent"]["labels"] == {"severity": "page", "team": "ml", "reason": "AgentNotReady"}
    assert tuned["ModelLoadFailed"]["labels"] == {"severity": "critical", "team": "ml"}
    assert tuned["AgentSilent"]["annotations"]["runbook_url"] == "https://docs.test/alerts#agentsilent"
    assert "> 7\n" in tuned["EngineBuildStuck"]["expr"]


def test_the_routers_alerts_take_their_limits_and_do_without_values():
    assert rules("--set=monitoring.alerts.RouterSlowAnswers.aboveSeconds=0.5")["RouterSlowAnswers"]["expr"].endswith(
        "> 0.5"
    )
    assert (
        rules("--set=monitoring.alerts.RouterServerErrors=null")["RouterServerErrors"]
        == rules("--set=monitoring.alerts.RouterServerErrors.severity=warning")["RouterServerErrors"]
    )


def test_dashboard_is_shipped_on_request():
    assert "enginefleet-dashboard" not in [manifest["metadata"]["name"] for manifest in render(*APIS)]
    shipped = find(render("--set=monitoring.dashboard.enabled=true"), "ConfigMap", "enginefleet-dashboard")
    assert json.loads(shipped["data"]["enginefleet.json"]) == json.loads(DASHBOARD.read_bytes())
    assert shipped["metadata"]["labels"]["grafana_dashboard"] == "1"


def test_dashboard_queries_parse():
    everything = queries() + queries("router") + queries("tokens") + queries("openai") + queries("autoscaling")
    recorded = [{"record": f"panel_{index}", "expr": query} for index, query in enumerate(everything)]
    text = yaml.dump({"groups": [{"name": "dashboard", "rules": recorded}]})
    assert f"SUCCESS: {len(recorded)} rules" in run("promtool", "check", "rules", "/dev/stdin", stdin=text)


def test_rules_and_dashboard_use_only_exported_metrics():
    for text in (" ".join(rule["expr"] for rule in rules().values()), DASHBOARD.read_text(encoding="utf-8")):
        used = set(re.findall(r"\benginefleet_\w+", text))
        assert used
        assert {name.removesuffix("_bucket") for name in used} <= EXPORTED | OF_ROUTER | {_COUNTER}
    assert all(name.startswith("nv_inference_") for query in queries() for name in re.findall(r"\bnv_\w+", query))


def test_docs_list_every_metric_with_its_labels():
    rows = re.findall(r"^\| `(enginefleet_\w+)` \|(.*?)\|", RUNBOOK.read_text(), re.MULTILINE)
    exported = dict.fromkeys(EXPORTED, ()) | {f"enginefleet_{name}": labels for name, (labels, _) in GAUGES.items()}
    assert {name: tuple(re.findall(r"\w+", labels)) for name, labels in rows if name not in OF_ROUTER} == exported


def test_every_alert_has_a_runbook_and_its_defaults_listed():
    text = RUNBOOK.read_text()
    assert set(re.findall(r"^### (\w+)$", text, re.MULTILINE)) == rules().keys()
    reference = (ROOT / "docs/reference/chart-values.md").read_text()
    for name, rule in rules().items():
        assert f"| [{name}](#{name.lower()}) |" in text
        (row,) = (line for line in reference.splitlines() if line.startswith(f"| `monitoring.alerts.{name}` |"))
        assert f'"for": "{rule["for"]}", "severity": "{rule["labels"]["severity"]}"' in row
