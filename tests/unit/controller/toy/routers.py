"""What the router pods do with the routes that they are given, and what they count, as a test dictates."""

from enginefleet.controller.manifests.router import ROUTES_ANNOTATION
from enginefleet.controller.reconcile import router_client
from enginefleet.controller.views.router import ReleaseCounters, RouterCounters
from tests.unit.controller.toy.kubernetes import condition
from tests.unit.controller.toy.traffic import Traffic


def routes_of(router):
    return [line.split() for line in router["metadata"]["annotations"].get(ROUTES_ANNOTATION, "").splitlines()]


class Routers:
    current = None
    """The routers of the cluster that was created last."""

    def __init__(self, api):
        self.api, self.are_reachable, self.errors, self.used_at, self.is_held = api, True, {}, None, False
        self.traffic = Traffic(api)
        Routers.current = self

    def pods_behind(self, router):
        groups = (words for words in routes_of(router) if words[0] == "group" and words[3] != "none")
        addresses = {address for words in groups for address in words[6:]}
        pods = self.api.pods_by("namespace", router["metadata"]["namespace"])
        return [pod for pod in pods if pod["status"].get("podIP") in addresses and condition(pod, "Ready")]

    def read(self, address):
        router = next(iter(self.api.pods_by("address", address)), None)
        if not (router and self.are_reachable):
            return None
        routes, pods = routes_of(router), self.pods_behind(router)
        self.is_held = self.is_held and not pods
        self.used_at = self.api.now if self.is_held else self.used_at
        kinds_of_line = [words[0] for words in routes]
        return RouterCounters(
            routing=routes[0][1] if routes else "",
            pods=len(pods),
            sequence_pods=kinds_of_line.count("sequence_pod") if "sequence_idle_seconds" in kinds_of_line else None,
            held=self.is_held,
            idle_seconds=self.api.now - (self.used_at or 0),
            was_used=self.used_at is not None,
            load=self.traffic.report(router, routes),
            releases={
                words[1]: ReleaseCounters(requests=1000, errors=self.errors.get(words[1], 0))
                for words in routes
                if words[0] == "group" and words[3] != "none" and words[6:]
            },
        )


def stand_in(monkeypatch):
    monkeypatch.setattr(router_client, "read", lambda address: Routers.current and Routers.current.read(address))
