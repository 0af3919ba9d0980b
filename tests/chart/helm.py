"""Renders the chart with the real Helm."""

import json
import subprocess
from functools import cache
from pathlib import Path

import yaml

from e2e.cluster import toolchain
from enginefleet.api.schema import Json

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/enginefleet"
PRESETS = sorted((CHART / "presets").glob("*.yaml"))
PLATFORM_PRESETS = [path for path in PRESETS if path.stem not in ("time-slicing", "dra-sharing")]
NAMESPACE = "fleet"
IMAGES = ("--set=operator.image=images.test/operator:1", "--set=runtimes.default.builderImage=images.test/builder:1")


class RefusedError(Exception):
    pass


def run(program: str, *arguments: str | Path, stdin: str = "") -> str:
    done = subprocess.run([toolchain.binary(program), *arguments], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RefusedError(done.stdout + done.stderr)
    return done.stdout


@cache
def template(*flags: str, values: str = "{}") -> str:
    return run("helm", "template", "enginefleet", CHART, f"--namespace={NAMESPACE}", *flags, "--values=-", stdin=values)


def render(*flags: str, values: Json | None = None, images: tuple[str, ...] = IMAGES) -> list[Json]:
    text = template(*images, *flags, values=json.dumps(values or {}))
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def find(manifests: list[Json], kind: str, name: str) -> Json:
    (found,) = (manifest for manifest in manifests if (manifest["kind"], manifest["metadata"]["name"]) == (kind, name))
    return found


def agent_pod(manifests: list[Json], runtime: str = "default") -> Json:
    return find(manifests, "DaemonSet", f"enginefleet-agent-{runtime}")["spec"]["template"]


def operator_pod(manifests: list[Json]) -> Json:
    return find(manifests, "Deployment", "enginefleet-operator")["spec"]["template"]


def container(pod: Json) -> Json:
    (only,) = pod["spec"]["containers"]
    return only


def alert_rules(*flags: str) -> Json:
    """The PrometheusRule's spec, which is also a rule file for Prometheus."""
    return find(render("--set=monitoring.enabled=true", *flags), "PrometheusRule", "enginefleet")["spec"]
