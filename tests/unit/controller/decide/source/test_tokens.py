"""A model's tokens: who can read them, what they outlast, and what a rotation costs."""

import json

import pytest

from enginefleet.api.gpunode import PROTOCOL_VERSION
from enginefleet.api.names import ROTATE_ANNOTATION
from enginefleet.api.schema import Metadata
from enginefleet.api.tokens import legacy_token, owner_of, token_hash
from enginefleet.controller.manifests import source_pod
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.world import World, alike

URI = "https://models.test/m.onnx"
EVERYWHERE = {"placement": {"everywhere": True}, "router": {"enabled": False}}


def jobs(cluster):
    return [job for node in cluster.api.all(kinds.GPU_NODE) for job in node.get("spec", {}).get("revisions", [])]


def tokens(cluster):
    """The transfer token, on which all nodes must agree, and the log token."""
    log = cluster.status().log_token
    ((transfer, log_hash),) = {(job["token"], job["logTokenHash"]) for job in jobs(cluster)}
    assert log_hash == token_hash(log)
    return transfer, log


def rotate(cluster, value):
    cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", {"metadata": {"annotations": {ROTATE_ANNOTATION: value}}})


def legacy(cluster):
    return legacy_token(Metadata.model_validate(cluster.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m")["metadata"]))


def test_the_same_model_never_gets_the_same_tokens():
    worlds = [World(alike(1)) for _ in range(2)]
    found = {token for world in worlds for token in (world.assignment("n000").token, world.status.log_token)}
    assert len(found) == 4
    assert {len(token) for token in found} == {32}


def test_only_gpunodes_hold_the_transfer_token_and_only_the_model_its_log_token():
    cluster, seen = Cluster(alike(2)), {}

    def look():
        for kind in list(cluster.api.objects):
            seen.setdefault(kind, set()).add(json.dumps(cluster.api.all(kind)))

    cluster.after_each_change = look
    transfer, log = tokens(cluster.serve(**EVERYWHERE))

    def kinds_with(text):
        return {kind for kind, states in seen.items() if any(text in state for state in states)}

    assert kinds_with(transfer) == {kinds.GPU_NODE}
    assert kinds_with(log) == {kinds.INFERENCE_MODEL}
    assert kinds_with(token_hash(transfer)) == {kinds.POD}
    assert kinds_with(legacy(cluster)) == set()


@pytest.mark.parametrize("models_first", [True, False])
@pytest.mark.parametrize("validation", [{}, {"maxRelativeError": 0.1}], ids=["serving", "failed"])
def test_a_restart_keeps_them_and_writes_nothing(validation, models_first):
    cluster = Cluster(alike(2))
    cluster.edit(validation=validation, **EVERYWHERE)
    cluster.run(1000)
    version = cluster.api.version
    cluster.restart_operator(models_first=models_first)
    cluster.run(100)
    assert cluster.api.version == version
    assert len(jobs(cluster)) == 2


@pytest.mark.parametrize("suspend", [False, True])
def test_each_rotation_gives_new_tokens_and_costs_nothing_else(suspend):
    cluster = Cluster(alike(3)).serve(**EVERYWHERE)
    cluster.edit(suspend=suspend)
    cluster.run(10)

    def the_rest():
        owners = {job["owner"] for job in jobs(cluster)}
        return cluster.api.all(kinds.POD), [*cluster.agents.compiled], [*cluster.origin.downloads], owners

    before, had = the_rest(), [*tokens(cluster)]
    for value in ("1", "2", "1", None):
        rotate(cluster, value)
        cluster.settle()
        had += tokens(cluster)
    cluster.run(100)
    assert len(set(had)) == 10
    assert the_rest() == before
    assert [event["reason"] for event in cluster.api.all(kinds.EVENT)].count("TokensRotated") == 4


def test_a_restart_in_the_middle_of_a_rotation_brings_no_old_token_back():
    cluster = Cluster(alike(2)).serve(**EVERYWHERE)
    old, not_reached = tokens(cluster), cluster.api.get(kinds.GPU_NODE, "", "n000")
    rotate(cluster, "1")
    cluster.settle()
    new = tokens(cluster)
    cluster.api.watch = lambda *_: None
    cluster.api.put(kinds.GPU_NODE, not_reached)
    cluster.restart_operator()
    cluster.settle()
    assert tokens(cluster) == new != old


@pytest.mark.parametrize("upset", [lambda cluster: rotate(cluster, "1"), Cluster.restart_operator])
@pytest.mark.parametrize("second", [3, 10, 11, 13])
def test_a_download_and_the_copies_from_it_outlast_a_new_token(upset, second):
    cluster = Cluster(alike(6))
    cluster.origin.seconds[URI] = 10
    pods = set()
    cluster.after_each_change = lambda: pods.update(pod["metadata"]["uid"] for pod in cluster.pods(role="source"))
    cluster.edit(**EVERYWHERE)
    cluster.run(second)
    upset(cluster)
    cluster.run(30)
    assert len(pods) == 1
    assert cluster.origin.downloads == [URI]
    assert len(cluster.agents.compiled) == 1
    assert cluster.status().state == "Ready"
    assert len(cluster.holding()) == 6


def test_a_copy_of_a_model_with_its_status_gets_tokens_of_its_own():
    cluster = Cluster(alike(1)).serve(**EVERYWHERE)
    old, stored = tokens(cluster), cluster.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m")
    cluster.api.put(kinds.INFERENCE_MODEL, stored | {"metadata": stored["metadata"] | {"uid": "restored"}})
    cluster.run(60)
    assert set(old).isdisjoint(tokens(cluster))


def test_an_agent_of_an_earlier_release_keeps_its_token_until_it_is_upgraded():
    cluster = Cluster(alike(2)).serve(**EVERYWHERE)

    def with_protocol(version):
        status = {"runtimes": {"default": {"protocolVersion": version}}}
        cluster.api.merge(kinds.GPU_NODE, "", "n000", {"status": status})
        cluster.settle()
        return [(job["token"], job.get("owner")) for job in jobs(cluster)]

    current = (tokens(cluster)[0], owner_of(legacy(cluster)))
    assert with_protocol(0) == [(legacy(cluster), None), current]
    assert with_protocol(PROTOCOL_VERSION) == [current, current]


def test_an_upgrade_ends_a_source_pod_that_takes_the_legacy_token(monkeypatch):
    cluster = Cluster(alike(1))
    cluster.origin.seconds[URI] = 100
    with monkeypatch.context() as earlier:
        earlier.setattr(source_pod, "PROTOCOL_VERSION", 0)
        cluster.edit()
        cluster.run(5)
    (old,) = cluster.pods(role="source")
    cluster.restart_operator()
    cluster.run(5)
    (new,) = cluster.pods(role="source")
    assert new["metadata"]["uid"] != old["metadata"]["uid"]
