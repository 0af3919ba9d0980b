"""Seeded histories of a small, full cluster that three models share.

After every step, pods run only where their engine is verified, only the right weights serve, no change has cost more
than one replica, and every failure and wait is reported.
"""

import os
import random
from datetime import datetime
from types import MappingProxyType

import pytest

from enginefleet.api.names import (
    DEFAULT_GPU_RESOURCE,
    MODEL_UID_LABEL,
    READY_LABEL_PREFIX,
    RETRY_ANNOTATION,
    REVISION_LABEL,
)
from enginefleet.api.waits import WaitReason
from enginefleet.kube import kinds
from tests.unit.controller.right_weights import RightWeights
from tests.unit.controller.toy.agents import WRONG_ANSWERS
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.toy.kubernetes import is_ready
from tests.unit.controller.toy.sharing import GPU, MECHANISMS, SharingCluster
from tests.unit.controller.toy.tuning import winner
from tests.unit.controller.world import A100, L4, TOO_OLD, TWO_RUNTIMES, V100

MODELS = {"m": "team", "sibling": "team", "stranger": "others"}
LONG_SEEDS = [1, *range(3, int(os.environ.get("PROMISE_SEEDS", "9")))]
SEEDS = [0, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in LONG_SEEDS)]
STEPS = 25
EDITS = [
    {"build": {"precision": "fp16"}},
    {"build": None, "validation": None, "podLabels": None, "resources": None, "acceleratorSelector": None},
    {"validation": {"maxRelativeError": 1e-9}},
    {"podLabels": {"team": "ML Platform"}},
    {"resources": {"requests": {"memory": "900Gi"}}},
    {"acceleratorSelector": {"products": ["L4"]}},
    {"rollout": {"allowDowntime": True}},
    {"placement": {"spareNodes": 0}},
    {"placement": {"everywhere": True}},
    {"suspend": False},
]


class RandomHistory:
    """Makes random things happen to a cluster.

    `entitled` is how many pods a model would have serving if only edits had happened to it.
    """

    subjects, hardware = tuple(MODELS), None

    def __init__(self, seed, make_cluster=Cluster, nodes=(), **spec):
        self.random = random.Random(seed)
        choices = [[A100], [A100], [A100, A100], [L4], [L4, A100], [L4, TOO_OLD]]
        self.cluster = make_cluster(
            self.hardware
            or {"a": [A100] * 2, "l": [L4] * 2} | {f"n{i}": self.random.choice(choices) for i in range(3)} | dict(nodes)
        )
        self.cluster.kubernetes.clears_nominations = self.random.random() < 0.5
        for name, namespace in MODELS.items():
            self.create(name, namespace, replicas=self.random.randint(1, 3), rollout={"progressDeadlineSeconds": 60})
        self.cluster.edit(**spec)
        self.cluster.run(45)
        self.edited, self.entitled, self.served, self.log = set(), {}, {}, []
        self.weights, self.earlier_specs = RightWeights(self.cluster), {name: [] for name in MODELS}
        self.cluster.after_each_change = self.check

    def create(self, name, namespace, **spec):
        self.cluster.edit(name, namespace, **spec)

    def new_gpu(self):
        return self.random.choice([A100, L4])

    def events(self):
        often = [self.edit_env] * 5 + [self.edit] * 3 + [self.add_rival] * 2
        often += [self.new_weights] * 4 + [self.revert] * 3 + [self.suspend, self.lose_file, self.recreate]
        return [*often, self.scale, self.change_quota, self.change_nodes, self.lose_pod, self.restart, self.retry]

    def step(self):
        happen = self.random.choice(self.events())
        name, seconds = self.random.choice(self.subjects), self.random.choice([1, 3, 8, 20, 45, 120])
        self.log.append((happen.__name__, name, happen(name), seconds))
        self.cluster.run(seconds)

    def edit_env(self, name):
        return self._edit(name, fate(self.random.choice(["fine", "fine", "crash", "die", "hang"]), len(self.log)))

    def edit(self, name):
        return self._edit(name, self.random.choice(EDITS))

    def new_weights(self, name, **more):
        uri, origin = f"https://models.test/{len(self.log)}.onnx", self.cluster.origin
        self.weights.digests[uri], origin.seconds[uri] = origin.put(uri, uri), self.random.choice([0, 0, 30])
        if is_missing := self.random.random() < 0.25:
            origin.remove(uri)
        return self._edit(name, {"storageUri": uri} | more), is_missing

    def revert(self, name):
        """Restores the previous spec, as `git revert` would."""
        if not self.earlier_specs[name]:
            return None
        model, spec = self._model(name), self.earlier_specs[name].pop()
        metadata = model["metadata"] | {"generation": model["metadata"]["generation"] + 1}
        self.cluster.api.put(kinds.INFERENCE_MODEL, model | {"metadata": metadata, "spec": spec})
        return spec

    def suspend(self, name):
        return self._edit(name, {"suspend": not self._model(name)["spec"].get("suspend")})

    def lose_file(self, name):
        self.cluster.origin.remove(
            uri := self.random.choice([*self.earlier_specs[name], self._model(name)["spec"]])["storageUri"]
        )
        return uri

    def recreate(self, name):
        spec = self._model(name)["spec"] | {"suspend": False}
        self.cluster.delete(name, MODELS[name])
        for record in (self.entitled, self.served):
            record.pop(name, None)
        self.cluster.edit(name, MODELS[name], **spec)
        return self.new_weights(name)

    def scale(self, name):
        self.cluster.edit(name, MODELS[name], replicas=(replicas := self.random.randint(0, 4)))
        return replicas

    def retry(self, name):
        self.entitled.pop(name, None)  # which accepts what was lost
        self.cluster.edit(name, MODELS[name], annotations={RETRY_ANNOTATION: str(len(self.log))})

    def add_rival(self, _):
        rivals = self.cluster.api.list(kinds.POD, "rival")
        if len(rivals) > 2:
            return self.cluster.api.remove(kinds.POD, rivals[0])
        return self.cluster.add_rival(self.random.choice([0, 0, 1000]))["spec"]["priority"]

    def change_quota(self, name):
        gpus = self.cluster.kubernetes.gpus_used(MODELS[name]) + self.random.choice([0, 0, 5])
        self.cluster.set_quota(gpus, MODELS[name])
        return gpus

    def change_nodes(self, _):
        node = self.random.choice(self.cluster.api.all(kinds.NODE))
        name, what = node["metadata"]["name"], self.random.choice(["cordon", "add", "replace"])
        if what == "cordon":
            self.cluster.cordon(name, cordoned=not node["spec"].get("unschedulable"))
        else:
            self.cluster.add_node(f"late{len(self.log)}", [self.new_gpu()])
        if what == "replace":
            self._by_accident(lambda: self.cluster.remove_node(name))
        return what, name

    def lose_pod(self, name):
        for pod in sorted(self.cluster.serving(name))[:1]:
            self._by_accident(lambda pod=pod: self.cluster.api.delete(kinds.POD, MODELS[name], pod))

    def restart(self, _):
        self.cluster.restart_operator(models_first=self.random.random() < 0.5)

    def check(self):
        self._pods_start_only_where_every_gpu_has_their_engine()
        for name, namespace in MODELS.items():
            self._a_change_costs_one_replica_and_others_none(name, self._model(name)["spec"])
            assert not self.weights.wrong_pods(name, namespace), (name, self.log)

    def check_at_rest(self):
        for name in MODELS:
            status, (true,) = (
                self.cluster.status(name),
                [c for c in self.cluster.status(name).conditions if c.status == "True"],
            )
            failure, waiting = status.last_failure_info, status.waiting
            assert true.type == "Ready" or failure or waiting or status.state == "Suspended", self.log
            assert not failure or (failure.remedy and failure.message and self.cluster.alerts(name)), self.log
            if waiting and not failure:
                waited = datetime.fromisoformat(self.cluster.api.stamp()) - waiting.since
                assert waited < WaitReason(waiting.reason).patience, self.log
        assert self.cluster.metrics.errors == 0 or any("ML Platform" in str(entry) for entry in self.log)

    def _model(self, name):
        return self.cluster.api.get(kinds.INFERENCE_MODEL, MODELS[name], name)

    def _edit(self, name, spec):
        self.earlier_specs[name].append(self._model(name)["spec"])
        self.edited.add(name)
        self.cluster.edit(name, MODELS[name], **spec)
        return spec

    def _by_accident(self, act):
        before = {name: self._sound_pods(name) for name in MODELS}
        act()
        for name in self.entitled:
            self.entitled[name] -= before[name] - self._sound_pods(name)
            self.served[name] = self._sound_pods(name)

    def _sound_pods(self, name):
        """Counts the pods that serve and will go on serving."""
        uid = self._model(name)["metadata"]["uid"]
        own = (pod for pod in self.cluster.pods(name) if pod["metadata"]["labels"][MODEL_UID_LABEL] == uid)
        return sum(is_ready(pod) and "'die'" not in str(pod["spec"]) for pod in own)

    def _a_change_costs_one_replica_and_others_none(self, name, spec):
        serving, roll = self._sound_pods(name), self._model(name)["status"]["history"].get("roll")
        # While pods are replaced, the extra one does not count.
        entitled = self.entitled[name] = min(max(self.entitled.get(name, 0), serving - bool(roll)), spec["replicas"])
        assert serving >= entitled - (name in self.edited), (name, serving, entitled, self.log)
        may_go_dark = spec["rollout"].get("allowDowntime") or not spec["replicas"]
        assert serving or may_go_dark or not self.served.get(name), (name, self.log)
        self.served[name] = serving

    def _pods_start_only_where_every_gpu_has_their_engine(self):
        for node in self.cluster.api.all(kinds.NODE):
            name = node["metadata"]["name"]
            reports = self.cluster.api.get(kinds.GPU_NODE, "", name)["status"]["runtimes"]
            engines = [engine for report in reports.values() for engine in report.get("engines", [])]
            verified = {(e["revision"], e["gpuClass"]) for e in engines if e["state"] == "Ready"}
            gpus = reports["default"]["gpus"]
            labels = [
                key.removeprefix(READY_LABEL_PREFIX) for key in node["metadata"]["labels"] if READY_LABEL_PREFIX in key
            ]
            assert all((revision, gpu["gpuClass"]) in verified for revision in labels for gpu in gpus), self.log
            pods = self.cluster.api.list(
                kinds.POD, label_selector=REVISION_LABEL, field_selector=f"spec.nodeName={name},status.phase!=Failed"
            )
            for pod in pods:
                (own,) = (
                    r for r in reports.values() if r["runtime"]["tritonImage"] == pod["spec"]["containers"][0]["image"]
                )
                assert pod["metadata"]["labels"][REVISION_LABEL] in own["interfaces"], self.log


class RoutedHistory(RandomHistory):
    """The model `m` has two runtimes and the router, and goes through canaries and sleep."""

    subjects = ("m", "m", "m", "sibling")

    def __init__(self, seed, monkeypatch):
        super().__init__(
            seed,
            lambda nodes: Cluster(nodes, TWO_RUNTIMES),
            {"v": [V100] * 2},
            fallbackRuntimes=["old"],
            router={"enabled": True, "replicas": 1},
            canaryTrafficPercent=50,
        )

    def events(self):
        return [*super().events(), *[self.steer, self.new_canary] * 3, *[self.request] * 2, self.break_canary]

    def steer(self, _):
        field, values = self.random.choice(
            [("canaryTrafficPercent", [None, 0, 10, 90]), ("sleepAfterSeconds", [None, 60])]
        )
        return self._edit("m", {field: self.random.choice(values)})

    def new_canary(self, _):
        return self.new_weights("m", canaryTrafficPercent=self.random.choice([10, 50]))

    def request(self, _):
        self.cluster.request()

    def break_canary(self, _):
        if (history := self.cluster.status().history).canary_percent:
            self.cluster.routers.errors |= {part.id: 500 for part in history.deployed.parts}

    def check(self):
        if self.cluster.status().history.sleep:
            self.entitled.pop("m", None)
            self.served.pop("m", None)
        super().check()

    def _sound_pods(self, name):
        """A pod that gets no request does not serve."""
        if name != "m" or self.cluster.service_leads_to() != "router":
            return super()._sound_pods(name)
        return sum("'die'" not in str(pod["spec"]) for pod in self.cluster.behind_service())


class SharedHistory(RandomHistory):
    """The models share three GPUs that they nearly fill, and their memory and load change.

    `SharingCluster` checks that no GPU's pods need more memory than it has.
    """

    hardware = MappingProxyType({"pair": [GPU] * 2, "single": [GPU]})

    def __init__(self, seed, mechanism):
        super().__init__(seed, lambda nodes: SharingCluster(mechanism, nodes, resource=DEFAULT_GPU_RESOURCE))

    def create(self, name, namespace, **spec):
        self.cluster.add(name, self._size(), namespace, **spec)

    def new_gpu(self):
        return GPU

    def events(self):
        return [*super().events(), *[self.resize, self.share, self.change_load] * 4]

    def resize(self, name):
        self.cluster.agents.memory_mib[name] = (mib := self._size())
        return mib, self.new_weights(name)

    def share(self, name):
        sharing = {"enabled": self.random.random() < 0.7, "memoryMiB": self.random.choice([None, self._size()])}
        return self._edit(name, {"sharing": sharing})

    def change_load(self, name):
        self.cluster.set_load(name, load := self.random.choice([0, 0.4, 0.7, 1.5]))
        return load

    def _size(self):
        return self.random.choice([3000, 7000, 11000, 11000, 14000])


class TunedHistory(RandomHistory):
    """The model `m` is tuned, on a cluster with GPUs to spare. Its searches and their results may fail."""

    subjects = ("m", "m", "sibling")

    def __init__(self, seed):
        super().__init__(seed, nodes={"spare-a": [A100] * 3, "spare-l": [L4] * 3}, tuning={})
        self.new_results("m")

    def events(self):
        return [*super().events(), *[self.new_results, self.edit_tuning] * 3]

    def new_results(self, _):
        tuning, results = self.cluster.agents.tuning, [winner(), winner(batch=64), {"failed": True, "message": "no"}]
        tuning.results = {gpu.gpu_class: self.random.choice(results) for gpu in (A100, L4)}
        tuning.problems = {L4.gpu_class: self.random.choice([None, None, WRONG_ANSWERS])}
        return tuning.results, tuning.problems

    def edit_tuning(self, _):
        return self._edit("m", {"tuning": {"enabled": self.random.random() < 0.8, "maxLatencyMs": len(self.log) + 1}})


def live_through(history):
    for _ in range(STEPS):
        history.step()
        history.check_at_rest()
    history.cluster.run(200)
    history.check_at_rest()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_through_a_random_history(seed, monkeypatch):
    live_through(RoutedHistory(seed, monkeypatch) if seed % 3 == 2 else RandomHistory(seed))


@pytest.mark.long
@pytest.mark.parametrize("seed", LONG_SEEDS)
def test_the_promises_hold_while_a_model_is_tuned(seed):
    live_through(TunedHistory(seed))


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold_on_shared_gpus(seed, mechanism):
    live_through(SharedHistory(seed, mechanism))
