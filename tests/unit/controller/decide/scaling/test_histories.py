"""The promises' seeded histories, with one model that is autoscaled and one that prefers a class."""

import os
from collections import Counter

import pytest

from enginefleet.api.names import GPU_PRICE_LABEL, RELEASE_LABEL
from enginefleet.kube import kinds
from tests.unit.controller.test_promises import MODELS, RandomHistory, RoutedHistory
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, L4, SETTINGS

SEEDS = range(int(os.environ.get("PROMISE_SEEDS", "6")))
STEPS, WINDOW = 18, 16
PRICES = {A100.gpu_class: 4, L4.gpu_class: 0.8}


def priced_cluster(nodes):
    cluster = Cluster(nodes, SETTINGS.replace(gpu_prices=PRICES))
    cluster.agents.pass_seconds |= {A100.gpu_class: 0.05, L4.gpu_class: 0.125}
    return cluster


class ScaledHistory(RoutedHistory):
    """The model `m` is autoscaled under a changing load, and `sibling` prefers a class."""

    def __init__(self, seed):
        options = {"minReplicas": 1, "maxReplicas": 4, "targetLatencyMs": 2000, "scaleDownAfterSeconds": WINDOW}
        nodes = {"more-a": [A100] * 2, "more-l": [L4] * 2}
        RandomHistory.__init__(self, seed, priced_cluster, nodes, autoscaling=options, router={"replicas": 1})
        self.rate, self.allowed, self.specs, self._options = 5, 4, {}, options
        self.prefer("sibling")
        self.cluster.edit("m", replicas=1)

    def events(self):
        often = [self.change_load] * 12 + [self.change_limits, self.change_price, self.blind] * 3
        return [*super().events(), *often, self.prefer, self.restart]

    def step(self):
        happen, name = self.random.choice(self.events()), self.random.choice(self.subjects)
        self.specs = {}
        self.log.append((happen.__name__, name, happen(name), seconds := self.random.choice([1, 3, 8, 20, 45])))
        self.specs = {name: self._model(name)["spec"] for name in MODELS}
        self.cluster.load(self.rate, seconds)

    def change_load(self, _):
        self.rate = self.random.choice([0, 0, 2, 10, 25, 60])
        return self.rate

    def change_limits(self, _):
        least = self.random.randint(1, 2)
        return self._edit(
            "m", {"autoscaling": {"minReplicas": least, "maxReplicas": least + self.random.randint(0, 3)}}
        )

    def change_price(self, _):
        node, price = self.random.choice(self.cluster.api.all(kinds.NODE)), self.random.choice([None, "0.3", "9", "?"])
        self.cluster.api.change(kinds.NODE, node, {"metadata": {"labels": {GPU_PRICE_LABEL: price}}})
        return node["metadata"]["name"], price

    def prefer(self, name):
        classes = [self.random.choice([*PRICES])]
        return self._edit(name, {"acceleratorSelector": {"preferredClasses": classes}})

    def blind(self, _):
        """The load ends while the routers cannot be read. Nothing else happens, so no serving pod may stop."""
        status = self.cluster.status()
        record, serving = status.history.scaling, self.cluster.serving()
        is_still = status.state == "Ready" and not status.history.roll and not status.waiting
        is_still = is_still and record and record.replicas == sum(entry.pods for entry in record.mix) == len(serving)
        self.cluster.routers.are_reachable = False
        self.cluster.load(0, 3 * WINDOW)
        assert not is_still or self._sound_pods("m") >= len(serving) or self._is_doomed(), self.log
        self.cluster.routers.are_reachable = True
        return is_still

    def check(self):
        super().check()
        assert all(self._model(name)["spec"] == spec for name, spec in self.specs.items()), self.log
        self._pods_stay_within_max_replicas()

    def calm_down(self):
        """Ends all trouble, and leaves the cluster with room and a light load."""
        self.specs, api = {}, self.cluster.api
        for kind, namespace in ((kinds.POD, "rival"), (kinds.QUOTA, "")):
            for raw in api.list(kind, namespace):
                api.remove(kind, raw)
        for node in api.all(kinds.NODE):
            self.cluster.cordon(node["metadata"]["name"], cordoned=False)
        self.cluster.add_node("roomy", [L4] * 4)
        sound = dict.fromkeys(["validation", "podLabels", "resources", "canaryTrafficPercent", "sleepAfterSeconds"])
        uri = "https://models.test/last.onnx"
        self.weights.digests[uri] = self.cluster.origin.put(uri, uri)
        for name in ("m", "sibling"):
            self._edit(name, sound | fate("fine") | {"suspend": False, "replicas": 1, "storageUri": uri})
        self.cluster.load(1, 1)
        self.cluster.until(lambda: all(self.cluster.status(name).state == "Ready" for name in ("m", "sibling")), 400)
        self.cluster.load(0, 150)

    def _is_doomed(self):
        return any("'die'" in str(found["spec"]) for found in self.cluster.deployments())

    def _pods_stay_within_max_replicas(self):
        """Each release may have one pod more while it moves. After the limit is lowered, pods may only get fewer."""
        most = self._in_force()["maxReplicas"] + 1
        pods = max(Counter(pod["metadata"]["labels"][RELEASE_LABEL] for pod in self.cluster.pods()).values(), default=0)
        assert pods <= max(most, self.allowed), (pods, most, self.log)
        self.allowed = pods

    def _in_force(self):
        """Returns the limits that count, which for a suspended model are those from before."""
        spec = self._model("m")["spec"]
        if not spec.get("suspend"):
            self._options = spec["autoscaling"]
        return self._options

    def _a_change_costs_one_replica_and_others_none(self, name, spec):
        """An autoscaled model is entitled to `minReplicas`."""
        if name == "m" and spec["replicas"]:
            spec = spec | {"replicas": self._in_force()["minReplicas"]}
        super()._a_change_costs_one_replica_and_others_none(name, spec)


@pytest.mark.long
@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_while_a_model_scales_and_the_cluster_comes_to_rest(seed):
    history = ScaledHistory(seed)
    cluster = history.cluster
    cluster.load(25, 2 * WINDOW)
    history.blind("m")
    for _ in range(STEPS):
        history.step()
        history.check_at_rest()
    history.calm_down()
    version = cluster.api.version
    cluster.run(3 * WINDOW)
    assert cluster.api.version == version, history.log
    for name, pods in (("m", history._in_force()["minReplicas"]), ("sibling", 1)):
        assert len(cluster.pods(name)) == len(cluster.serving(name)) == pods, (name, history.log)
        assert not cluster.pods(name, "placeholder"), (name, history.log)
        assert sum(not found["spec"]["replicas"] for found in cluster.deployments(name)) <= 1, (name, history.log)
