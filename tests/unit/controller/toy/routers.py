"""What the router pods do with the routes that they are given, and what they count, as a test dictates."""

from enginefleet.api.names import MODEL_LABEL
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

    def __init__(self, api, secrets):
        self.api, self.secrets, self.are_reachable, self.errors = api, secrets, True, {}
        self.requests = 1000
        self._used_at, self._holding = {}, set()
        self.traffic = Traffic(api)
        Routers.current = self

    def note_request(self, model, *, is_held):
        self._used_at[model] = self.api.now
        self._holding = self._holding | {model} if is_held else self._holding - {model}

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
        model = router["metadata"]["labels"][MODEL_LABEL]
        self._holding -= {model} if pods else set()
        if model in self._holding or any(self.traffic.steady_rates(model, 1)):
            self._used_at[model] = self.api.now
        kinds_of_line = [words[0] for words in routes]
        return RouterCounters(
            routing=routes[0][1] if routes else "",
            pods=len(pods),
            sequence_pods=kinds_of_line.count("sequence_pod") if "sequence_idle_seconds" in kinds_of_line else None,
            held=model in self._holding,
            idle_seconds=self.api.now - self._used_at.get(model, 0),
            was_used=model in self._used_at,
            secrets=self.secrets.of(router),
            load=self.traffic.report(router, routes),
            releases={
                words[1]: ReleaseCounters(
                    requests=self.requests, errors=self.errors.get(words[1], 0), buckets={80: 90, 104: 10}
                )
                for words in routes
                if words[0] == "group" and words[3] != "none" and words[6:]
            },
        )


def stand_in(monkeypatch):
    monkeypatch.setattr(router_client, "read", lambda address: Routers.current and Routers.current.read(address))
