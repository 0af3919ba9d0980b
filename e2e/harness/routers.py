"""What the router's scenarios and benchmark share."""

from collections import Counter

import requests
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import Fleet, Json, is_serving
from enginefleet.api import names
from enginefleet.controller.views.router import ADMIN_PORT
from enginefleet.kube import kinds


def all_pods(fleet: Fleet, role: str) -> list[Json]:
    """Stopping ones too."""
    return list(fleet.kube.list(kinds.POD, fleet.namespace, label_selector=f"{names.ROLE_LABEL}={role}"))


def await_pods(fleet: Fleet, role: str, count: int, but: list[Json] | None = None) -> list[Json]:
    """Until there are just so many, all ready, and none of `but`."""
    gone = {pod["metadata"]["uid"] for pod in but or []}

    def have_settled() -> bool:
        pods = all_pods(fleet, role)
        return len(pods) == count and all(is_serving(pod) and pod["metadata"]["uid"] not in gone for pod in pods)

    wait_until(f"{count} {role} pods", have_settled)
    return all_pods(fleet, role)


def _samples(router: Json, *metrics: str) -> list[Sample]:
    text = requests.get(f"http://{router['status']['podIP']}:{ADMIN_PORT}/metrics", timeout=5).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return [sample for sample in samples if sample.name.removeprefix("enginefleet_router_") in metrics]


def total(router: Json, *metrics: str) -> float:
    return sum(sample.value for sample in _samples(router, *metrics))


def by_class(router: Json, metric: str) -> dict[str, float]:
    """One router pod's metric, less the classes for which it is zero."""
    sums: dict[str, float] = {}
    for sample in _samples(router, metric):
        if sample.value:
            sums[sample.labels["gpu_class"]] = sums.get(sample.labels["gpu_class"], 0) + sample.value
    return sums


def by_caller(router: Json, metric: str) -> Counter[str]:
    sums = Counter[str]()
    for sample in _samples(router, metric):
        sums[sample.labels["caller"]] += int(sample.value)
    return sums


def await_steady_speeds(fleet: Fleet, name: str) -> None:
    fleet.wait(
        name,
        lambda status: status.gpu_classes and all(c.speed and c.speed.basis == "Steady" for c in status.gpu_classes),
    )
