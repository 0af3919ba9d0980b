"""A real Prometheus that scrapes what the chart's PodMonitors select, and evaluates the chart's rules."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml

from e2e.cluster import toolchain
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import CHART, SYSTEM, Fleet, Json
from tests.chart.helm import render

_ADDRESS = "127.0.0.1:9090"  # in the cluster's own network namespace


class Prometheus:
    def query(self, expression: str) -> list[Json]:
        answer = requests.post(f"http://{_ADDRESS}/api/v1/query", {"query": expression}, timeout=10).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    def firing(self, alert: str, **labels: str) -> list[dict[str, str]]:
        matchers = ",".join(f'{k}="{v}"' for k, v in {"alertname": alert, "alertstate": "firing", **labels}.items())
        return [series["metric"] for series in self.query(f"ALERTS{{{matchers}}}")]

    def await_alert(self, alert: str, **labels: str) -> None:
        wait_until(f"{alert} with {labels}", lambda: self.firing(alert, **labels), 60)

    def await_clear(self, alert: str, **labels: str) -> None:
        wait_until(f"{alert} to clear", lambda: not self.firing(alert, **labels), 90)


@contextmanager
def prometheus(fleet: Fleet, directory: Path) -> Iterator[Prometheus]:
    objects = _render_monitoring()
    (rules,) = (found["spec"] for found in objects if found["kind"] == "PrometheusRule")
    (directory / "rules.json").write_text(json.dumps(rules))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [_job(found, fleet.cluster.kubeconfig) for found in objects if found["kind"] == "PodMonitor"],
    }
    (directory / "prometheus.json").write_text(json.dumps(config))
    command = [
        toolchain.binary("prometheus"),
        f"--config.file={directory / 'prometheus.json'}",
        f"--storage.tsdb.path={directory / 'data'}",
        f"--web.listen-address={_ADDRESS}",
    ]
    with (directory / "log").open("w") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            wait_until(f"Prometheus (log: {log.name})", _is_up, 30)
            yield Prometheus()
        finally:
            server.kill()


def _is_up() -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"http://{_ADDRESS}/-/ready", timeout=5).ok
    return False


def _render_monitoring() -> list[Json]:
    alerts = yaml.safe_load((CHART / "values.yaml").read_text())["monitoring"]["alerts"]
    values = ["monitoring.enabled=true", *(f"monitoring.alerts.{name}.for=1s" for name in alerts)]
    return render(f"--set={','.join(values)}")


def _job(monitor: Json, kubeconfig: Path) -> Json:
    """What the Prometheus operator makes of a PodMonitor."""
    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    terms = [f"{key}={value}" for key, value in spec["selector"]["matchLabels"].items()]
    for found in spec["selector"].get("matchExpressions", []):
        terms.append(f"{found['key']} {found['operator'].lower()} ({','.join(found['values'])})")
    selector = ",".join(terms)
    discovery = {"role": "pod", "kubeconfig_file": str(kubeconfig), "selectors": [{"role": "pod", "label": selector}]}
    pod = "__meta_kubernetes_pod"
    own = [
        {"sourceLabels": [f"{pod}_container_port_name"], "regex": endpoint["port"], "action": "keep"},
        {"sourceLabels": ["__meta_kubernetes_namespace"], "targetLabel": "namespace"},
        {"sourceLabels": [f"{pod}_name"], "targetLabel": "pod"},
    ]
    snake_case = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    return {
        "job_name": f"{SYSTEM}/{monitor['metadata']['name']}",
        "metrics_path": endpoint.get("path", "/metrics"),
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {snake_case.get(key, key): value for key, value in rule.items()}
            for rule in own + endpoint.get("relabelings", [])
        ],
    }
