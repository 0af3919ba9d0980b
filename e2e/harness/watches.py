"""Every change to pods, statuses or nodes while a scenario runs, since a promise can break between two polls."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode

from e2e.harness.fleet import Fleet, Json, is_serving
from enginefleet.api import names
from enginefleet.api.model_status import ModelStatus
from enginefleet.kube import kinds


@contextmanager
def keeps_serving(fleet: Fleet, name: str, at_least: int) -> Iterator[None]:
    selector = f"{names.MODEL_LABEL}={names.short_name(name)},{names.ROLE_LABEL}=server"
    with _recording(fleet, kinds.POD, fleet.namespace, labelSelector=selector) as moments:
        yield
    counts = [sum(map(is_serving, pods)) for pods in moments]
    assert min(counts) >= at_least, f"pods that served, change by change: {counts}"


@contextmanager
def keeps_node_labels(fleet: Fleet) -> Iterator[None]:
    with _recording(fleet, kinds.NODE) as moments:
        yield
    first = {node["metadata"]["name"]: node["metadata"]["labels"] for node in moments[0]}
    for node in (node["metadata"] for nodes in moments for node in nodes):
        assert not first[node["name"]].items() - node["labels"].items(), f"{node['name']} lost labels"


@contextmanager
def statuses(fleet: Fleet, name: str) -> Iterator[list[ModelStatus]]:
    """The list is filled at the end."""
    seen: list[ModelStatus] = []
    with _recording(fleet, kinds.INFERENCE_MODEL, fleet.namespace, fieldSelector=f"metadata.name={name}") as moments:
        yield seen
    seen += [ModelStatus.model_validate(model["status"]) for (model,) in moments]


@contextmanager
def _recording(fleet: Fleet, kind: kinds.Kind, namespace: str = "", **selector: str) -> Iterator[list[list[Json]]]:
    """At the end, the list holds the selected objects as they were at first, and after each change."""
    path = f"{kind.path(namespace)}?{urlencode(selector)}"
    first = json.loads(fleet.kubectl("get", f"--raw={path}"))
    watch = f"--raw={path}&watch=1&resourceVersion={first['metadata']['resourceVersion']}"
    moments = [first["items"]]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([fleet.cluster.kubectl_script, "get", watch], stdout=log) as watcher:
            try:
                yield moments
                assert watcher.poll() is None, "the watch ended early"
            finally:
                watcher.kill()
        log.seek(0)
        events = [json.loads(line) for line in log if line.endswith("\n")]
    for event in events:
        uid = event["object"]["metadata"]["uid"]
        others = [found for found in moments[-1] if found["metadata"]["uid"] != uid]
        moments.append(others if event["type"] == "DELETED" else [*others, event["object"]])
