"""Stands in for Prometheus and its adapter: it serves the routers' requests in flight as an external metric."""

import base64
import json
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from statistics import fmean

import requests

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import Fleet, Json
from e2e.harness.routers import total
from enginefleet.kube import kinds
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server

METRIC = "requests_in_flight"
_GROUP, _VERSION, _SERVICE = "external.metrics.k8s.io", "v1beta1", "metrics-adapter"
_ROOT = f"/apis/{_GROUP}/{_VERSION}"
_SAMPLES_A_SECOND = 4


class _Adapter(Server):
    def __init__(self, host: str, tls: PrivateAuthority, value: Callable[[], float]) -> None:
        super().__init__(host, tls=tls)
        self._value = value

    def answer(self, request: Request) -> Reply:
        if request.path == _ROOT:
            resource = {"name": METRIC, "namespaced": True, "kind": "ExternalMetricValueList", "verbs": ["get"]}
            body = {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": f"{_GROUP}/{_VERSION}"}
            body["resources"] = [resource]
        elif request.path.startswith(_ROOT) and request.path.endswith(f"/{METRIC}"):
            now = datetime.now(UTC).isoformat()
            item = {"metricName": METRIC, "timestamp": now, "value": f"{round(1000 * self._value())}m"}
            body = {"apiVersion": f"{_GROUP}/{_VERSION}", "kind": "ExternalMetricValueList", "items": [item]}
        else:
            return Reply(404)
        return Reply(200, json.dumps(body).encode(), {"Content-Type": "application/json"})


@contextmanager
def serving(fleet: Fleet, routers: list[Json]) -> Iterator[None]:
    """Registers the adapter with the API server's aggregation layer. The metric is the mean of the last second."""
    authority = PrivateAuthority(f"{_SERVICE}.{fleet.namespace}.svc")
    with ExitStack() as stack:
        value = stack.enter_context(_scraping(routers))
        adapter = stack.enter_context(_Adapter(fleet.cluster.host_address, authority, value))
        objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": _registration(fleet, adapter, authority)})
        fleet.kubectl("create", "--validate=false", "--filename=-", input=objects)
        stack.callback(fleet.kubectl, "delete", "--filename=-", input=objects)
        path = f"{_ROOT}/namespaces/{fleet.namespace}/{METRIC}"
        wait_until("the external metric", lambda: fleet.kubectl("get", f"--raw={path}"))
        yield


@contextmanager
def _scraping(routers: list[Json]) -> Iterator[Callable[[], float]]:
    def scrape() -> float:
        return sum(total(router, "requests_in_flight", "queued_requests", "held_requests") for router in routers)

    samples, stop = deque([scrape()], _SAMPLES_A_SECOND), threading.Event()

    def keep_scraping() -> None:
        while not stop.wait(1 / _SAMPLES_A_SECOND):
            try:
                samples.append(scrape())
            except requests.RequestException as error:
                print(f"A router could not be scraped: {error}", flush=True)

    (scraper := threading.Thread(target=keep_scraping)).start()
    try:
        yield lambda: fmean(samples.copy())
        assert scraper.is_alive(), "the scraping ended early"
    finally:
        stop.set()
        scraper.join()


def _registration(fleet: Fleet, adapter: Server, authority: PrivateAuthority) -> list[Json]:
    """The adapter is no pod, so its Service has no selector."""
    return [
        kinds.SERVICE.manifest({"name": _SERVICE}, spec={"ports": [{"name": "https", "port": 443}]}),
        kinds.Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices").manifest(
            {"name": _SERVICE, "labels": {"kubernetes.io/service-name": _SERVICE}},
            addressType="IPv4",
            endpoints=[{"addresses": [adapter.host], "conditions": {"ready": True}}],
            ports=[{"name": "https", "port": adapter.port}],
        ),
        kinds.Kind("apiregistration.k8s.io/v1", "APIService", "apiservices").manifest(
            {"name": f"{_VERSION}.{_GROUP}"},
            spec={
                "group": _GROUP,
                "version": _VERSION,
                "service": {"namespace": fleet.namespace, "name": _SERVICE},
                "caBundle": base64.b64encode(authority.pem.encode()).decode(),
                "groupPriorityMinimum": 100,
                "versionPriority": 100,
            },
        ),
    ]
