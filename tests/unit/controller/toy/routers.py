"""What the router pods would count, as a test dictates."""

import re

from enginefleet.api.names import GPU_CLASS_LABEL, RELEASE_LABEL, ROLE_LABEL
from enginefleet.controller import router_counters
from enginefleet.controller.snapshot import ModelKey
from enginefleet.controller.views.router import ReleaseCounters, RouterCounters
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.toy.kubernetes import is_ready


class RoutedCluster(Cluster):
    def __init__(self, monkeypatch, *arguments):
        self.is_reachable, self.errors, self._used_at, self._is_held = True, {}, None, False
        monkeypatch.setattr(router_counters, "read", self._read)
        super().__init__(*arguments)

    def request(self):
        self._used_at, self._is_held = self.api.now, not self.serving()
        self._wake([ModelKey(NAMESPACE, "m")] * self._is_held)  # as a doorbell would
        self.run(1)

    def service_leads_to(self):
        service = self.api.get(kinds.SERVICE, NAMESPACE, "m")
        return service and service["spec"]["selector"][ROLE_LABEL]

    def reached(self):
        """The ready pods that a router finds through its Services."""
        services = self.api.list(kinds.SERVICE, label_selector=f"{ROLE_LABEL} in (router)")
        return [
            pod
            for pod in filter(is_ready, self.pods())
            if any(s["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for s in services)
        ]

    def releases_reached(self):
        return {pod["metadata"]["labels"][RELEASE_LABEL] for pod in self.reached()}

    def classes(self):
        return sorted(pod["metadata"]["labels"].get(GPU_CLASS_LABEL, "") for pod in self.pods())

    def _read(self, _address):
        self._is_held = self._is_held and not self.serving()
        self._used_at = self.api.now if self._is_held else self._used_at
        scripts = " ".join(str(pod["metadata"]["annotations"]) for pod in self.pods(role="router"))
        counters = RouterCounters(
            routing="".join(set(re.findall(r"ROUTING, MAY_SLEEP = \W*\w+\W*(\w+)", scripts))),
            pods=len(self.reached()),
            held=self._is_held,
            idle_seconds=self.api.now - (self._used_at or 0),
            was_used=self._used_at is not None,
            releases={
                name: ReleaseCounters(requests=1000, errors=self.errors.get(name, 0))
                for name in self.releases_reached()
            },
        )
        return counters if self.is_reachable else None
