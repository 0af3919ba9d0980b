"""The one pod that gets a stateful model's single requests."""

import pytest

from enginefleet.api.interface import Interface, ModelInterface
from enginefleet.api.names import MODEL_UID_LABEL, RELEASE_LABEL
from enginefleet.controller.decide.traffic.sequences import sequences_of
from enginefleet.controller.manifests.routing import SEQUENCE_POD, Sequences
from enginefleet.kube import kinds
from tests.unit.controller.toy import agents
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.toy.kubernetes import condition, is_ready
from tests.unit.controller.world import alike

IDLE_SECONDS, LAG_SECONDS = 100, 3


def member(name, backend="tensorrt", **fields):
    return ModelInterface(name=name, backend=backend, versions=[1], inputs=[], outputs=[], **fields)


def repository(*members):
    return Interface(inputs=[], outputs=[], models=list(members))


def test_a_model_is_stateless_if_it_can_reach_no_stateful_one_in_any_release():
    plain = [member("net"), member("kept", "onnxruntime"), member("both", "ensemble", steps=["net", "kept"])]
    callers = [member("code", "python"), member("inner", "ensemble", steps=["net", "sum"])]
    before = repository(*plain, *callers, member("outer", "ensemble", steps=["inner"]), member("sum"))
    after = before.replace(models=[*before.models[:-1], member("sum", sequence_idle_seconds=0.5)])
    assert sequences_of([before, None, repository()]) is None
    assert sequences_of([before, after]) == Sequences(1, ("both", "kept", "net"))


class Stateful(Cluster):
    """A cluster whose routers learn late of a change. It checks that a sequence can never leave a pod and come back."""

    def __init__(self, monkeypatch, nodes):
        self.seen_at, self.left_at = {}, {}
        stateful = repository(member("m", sequence_idle_seconds=IDLE_SECONDS)).to_json()
        monkeypatch.setattr(agents, "_interface", lambda *_: stateful)
        super().__init__(nodes)
        self.after_each_change, read = self._check, self.routers.read
        self.routers.read = lambda address: read(address).replace(sequence_pods=len(self._in_routers()))

    def sequence_pod(self):
        (pod,) = (pod for pod in self.pods() if SEQUENCE_POD.items() <= pod["metadata"]["labels"].items())
        return pod

    def _in_routers(self):
        for pod in filter(is_ready, self.pods()):
            if SEQUENCE_POD.items() <= pod["metadata"]["labels"].items():
                self.seen_at[pod["metadata"]["name"]] = self.api.now
        return {name for name, moment in self.seen_at.items() if moment + LAG_SECONDS > self.api.now}

    def _check(self):
        answering = {pod["metadata"]["name"] for pod in self.api.all(kinds.POD) if condition(pod, "Ready")}
        reached = self._in_routers() & answering
        assert len(reached) <= 1
        if self.api.get(kinds.SERVICE, NAMESPACE, "m") and self.service_leads_to() == "server":
            assert len(self.behind_service()) <= 1
        for name in reached:
            assert self.api.now - self.left_at.pop(name, -IDLE_SECONDS) >= IDLE_SECONDS
            self.left_at = dict.fromkeys(self.seen_at.keys() - {name}, self.api.now) | self.left_at

    def run(self, seconds):
        for _ in range(seconds):
            self._in_routers()
            super().run(1)


def name(pod):
    return pod["metadata"]["name"]


@pytest.mark.parametrize("spec", [{}, pytest.param({"router": {"enabled": False}}, marks=pytest.mark.long)])
def test_a_stateful_model_gets_the_router_and_keeps_its_sequence_pod_until_that_must_go(monkeypatch, spec):
    cluster = Stateful(monkeypatch, alike(5)).serve(replicas=3, **spec)
    first = name(cluster.sequence_pod())
    assert cluster.service_leads_to() == "router"
    cluster.restart_operator()
    assert name(cluster.serve(replicas=4).sequence_pod()) == first

    cluster.serve(router={"enabled": True})
    cluster.edit(canaryTrafficPercent=50, **fate("fine", 1))
    cluster.until(lambda: cluster.status().state == "Canary")
    cluster.api.delete(kinds.POD, NAMESPACE, first)
    cluster.run(LAG_SECONDS + 3)
    assert cluster.sequence_pod()["metadata"]["labels"][RELEASE_LABEL] == cluster.status().history.last_good_before.id

    cluster.serve(canaryTrafficPercent=100)
    assert cluster.sequence_pod()["metadata"]["labels"][RELEASE_LABEL] == cluster.status().history.deployed.id


def test_without_a_working_router_the_model_serves_from_one_pod(monkeypatch):
    cluster = Stateful(monkeypatch, alike(4))
    cluster.kubernetes.router_fate = "no image"
    for edit in range(2):
        cluster.edit(replicas=3, **fate("fine", edit))
        cluster.run(250)
        assert cluster.service_leads_to() == "server"
        assert cluster.behind_service() == [cluster.sequence_pod()]
        assert cluster.status().condition("Ready").status == "True"
        assert cluster.reason() == "WaitingForRouter"
        assert cluster.status().history.roll is None


def test_a_pod_that_was_not_ready_gets_sequences_again_only_once_it_has_forgotten_its_own(monkeypatch):
    cluster = Stateful(monkeypatch, alike(2)).serve(replicas=2)
    first = cluster.sequence_pod()
    cluster.api.merge(kinds.POD, NAMESPACE, name(first), {"status": {"conditions": first["status"]["conditions"][:1]}})
    cluster.run(30)
    second = cluster.sequence_pod()
    assert name(second) != name(first)
    assert len(cluster.serving()) == 2

    cluster.cordon(second["spec"]["nodeName"])
    cluster.api.delete(kinds.POD, NAMESPACE, name(second))
    cluster.run(IDLE_SECONDS)
    assert name(cluster.sequence_pod()) == name(first)


def test_the_sequence_pod_of_a_deleted_model_of_the_same_name_is_not_waited_for(monkeypatch):
    cluster = Stateful(monkeypatch, alike(2)).serve(replicas=2)
    cluster.after_each_change, inherited = lambda: None, name(cluster.sequence_pod())
    (own,) = cluster.serving() - {inherited}
    cluster.api.merge(kinds.POD, NAMESPACE, inherited, {"metadata": {"labels": {MODEL_UID_LABEL: "earlier"}}})
    cluster.run(1)
    assert SEQUENCE_POD.items() <= cluster.api.get(kinds.POD, NAMESPACE, own)["metadata"]["labels"].items()
