"""An upgrade is a rollout. golden.json may change only with `CONVERTER_VERSION` or `TEMPLATE_VERSION`."""

import json
from pathlib import Path

import pytest

from enginefleet.api import revision
from enginefleet.api.gpunode import PROTOCOL_VERSION
from enginefleet.api.names import MODEL_UID_LABEL
from enginefleet.controller.decide.rollout import target
from enginefleet.controller.manifests import common, router, serving
from enginefleet.kube import kinds
from tests.unit.controller.toy.agents import WRONG_ANSWERS
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import A100, World, alike

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
ROUTER = {"enabled": True, "replicas": 1}


def hashes(release):
    return {
        "sourceKey": release.revision.source_key("team"),
        "engineKey": release.revision.engine_key("team", "a100-sm80"),
        "revision": release.revision.name,
        "release": release.id,
    }


def identity(world):
    release = world.plan.placements[0].release
    return hashes(release) | {"podTemplate": serving.pod_template(world.model, release)}


@pytest.mark.parametrize("case", GOLDEN)
def test_hashes_and_pod_templates_stay_as_they_are(case):
    assert identity(World(**GOLDEN[case]["given"])) == GOLDEN[case]["expected"]


@pytest.mark.parametrize("case", GOLDEN)
def test_a_release_that_0_1_0_stored_keeps_its_names(case):
    world = World(**GOLDEN[case]["given"])
    release = world.plan.placements[0].release
    stored = release.revision.replace(conversion=1).named_for(world.model.metadata)
    assert hashes(release.replace(template=1, revision=stored)) == GOLDEN[case]["0.1.0"]


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({"replicas": 9, "build": {"timeoutSeconds": 9, "shareGpu": False, "scope": "Node"}}, []),
        ({"storageUri": "s3://same/bytes.onnx", "rollout": {"allowDowntime": True}}, []),
        ({"env": [{"name": "A"}]}, ["release", "podTemplate"]),
        ({"triton": {"warmup": True}}, ["revision", "release", "podTemplate"]),
        ({"validation": {"maxRelativeError": 0.5}}, ["revision", "release", "podTemplate"]),
        ({"build": {"precision": "fp16"}}, ["engineKey", "revision", "release", "podTemplate"]),
    ],
)
def test_what_each_edit_costs(edit, changed):
    before, after = identity(World()), identity(World(**edit))
    assert [key for key in before if before[key] != after[key]] == changed


@pytest.fixture(params=[1, 2], ids=["0.1.0", "0.2.0"])
def earlier(request, monkeypatch):
    """A cluster as an earlier release left it. Its operator has just been upgraded, and its agents have not."""

    def make(nodes, then=lambda _: None, *, models_first=True, **spec):
        cluster = Cluster(nodes)
        with monkeypatch.context() as old:
            for module, name in ((target, "TEMPLATE_VERSION"), (serving, "TEMPLATE_VERSION")):
                old.setattr(module, name, request.param)
            for module, name in ((target, "CONVERTER_VERSION"), (revision, "CONVERTER_VERSION")):
                old.setattr(module, name, request.param)
            for module in (serving, router):
                old.setattr(module, "pod_labels", common.selector)
            then(cluster.serve(**spec))
        set_protocol(cluster, 0)
        cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", {"status": {"history": {"settings": None}}})
        cluster.agents.compiled.clear()
        cluster.restart_operator(models_first=models_first)
        return cluster

    return make


def set_protocol(cluster, version):
    for node in cluster.api.all(kinds.GPU_NODE):
        cluster.api.change(kinds.GPU_NODE, node, {"status": {"runtimes": {"default": {"protocolVersion": version}}}})


def templates(cluster):
    return [found["spec"]["template"] for found in cluster.deployments()]


@pytest.mark.parametrize("models_first", [True, False])
def test_until_its_agents_are_upgraded_a_model_keeps_all_it_has_and_scales(earlier, models_first):
    cluster = earlier(alike(4), replicas=2, models_first=models_first)
    pods, holding, pod_templates = cluster.serving(), cluster.holding(), templates(cluster)
    cluster.run(400)
    assert cluster.serving() == pods
    assert cluster.holding() == holding
    assert templates(cluster) == pod_templates
    assert cluster.agents.compiled == []
    assert cluster.reason() == "WaitingForAgent"
    for replicas in (0, 3):
        cluster.edit(replicas=replicas)
        cluster.run(20)
        assert len(cluster.behind_service()) == replicas
        assert templates(cluster) == pod_templates


@pytest.mark.parametrize("router", [None, ROUTER])
@pytest.mark.parametrize(("nodes", "fewest"), [(3, 2), (2, 1)])
def test_an_upgrade_rebuilds_from_the_nodes_own_source_and_rolls_out(earlier, router, nodes, fewest):
    cluster = earlier(alike(nodes), replicas=2, router=router)
    old, reached = cluster.serving(), []
    cluster.origin.remove("https://models.test/m.onnx")
    cluster.after_each_change = lambda: reached.append({pod["metadata"]["name"] for pod in cluster.behind_service()})
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.run(300)
    status = cluster.status()
    assert status.state == "Ready"
    assert len(cluster.agents.compiled) == 1
    assert min(map(len, reached)) == fewest
    assert not status.history.last_good.revision.is_outdated
    assert old & cluster.serving() == set()
    assert all(MODEL_UID_LABEL in found["spec"]["selector"] for found in cluster.api.all(kinds.SERVICE))


def test_an_upgrade_that_starts_as_a_canary_is_compared_with_the_outdated_revision(earlier):
    cluster = earlier(alike(3), replicas=2, canaryTrafficPercent=10, rollout={"maxCanaryDifference": 0.01})
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.until(lambda: cluster.status().state == "Canary", 300)
    assert cluster.status().canary.difference.relative_error == 0.001


def test_an_engine_whose_rebuild_fails_the_accuracy_check_serves_on_with_a_reason_and_an_alert(earlier, monkeypatch):
    cluster = earlier(alike(3), replicas=2)
    pods, advance = cluster.serving(), cluster.agents._advance

    def with_a_stricter_gate(*arguments):
        engine = advance(*arguments)
        is_new = engine["revision"] != cluster.status().serving_revision
        return (
            engine | {"state": "Failed", "problem": WRONG_ANSWERS} if is_new and engine["state"] == "Ready" else engine
        )

    monkeypatch.setattr(cluster.agents, "_advance", with_a_stricter_gate)
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.run(900)
    assert cluster.serving() == pods
    assert cluster.status().state == "Degraded"
    assert cluster.reason() == "AccuracyLoss"
    assert ("model_failure", "ServingFailedEngine") in cluster.alerts()
    cluster.edit(build={"precision": "fp32"})
    cluster.run(30)
    assert ("model_failure", "ServingFailedEngine") not in cluster.alerts()


def test_a_suspended_model_keeps_its_old_engines_and_gets_its_deployment_back(earlier):
    cluster = earlier(alike(2), lambda cluster: cluster.edit(suspend=True), replicas=1)
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.add_node("new", [A100])
    (deployment,) = cluster.deployments()
    cluster.api.remove(kinds.DEPLOYMENT, deployment)
    cluster.edit(replicas=3)
    cluster.run(100)
    assert len(cluster.behind_service()) == 2
    assert cluster.holding() == set(alike(2))
    assert cluster.agents.compiled == []
    assert cluster.status().placeholders == 0
    assert len(cluster.serve(suspend=False).serving()) == 3


def test_a_sleeping_model_is_upgraded_and_wakes_meanwhile(earlier):
    cluster = earlier(alike(2), lambda cluster: cluster.run(100), router=ROUTER, sleepAfterSeconds=60)
    cluster.run(30)
    assert cluster.serving() == set()
    cluster.request()
    cluster.run(5)
    assert len(cluster.behind_service()) == 1
    cluster.run(100)
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.run(300)
    assert cluster.status().state == "Sleeping"
    assert not cluster.status().history.last_good.revision.is_outdated


def test_a_rollout_that_the_upgrade_meets_ends_with_the_new_engines(earlier):
    def begin_a_rollout(cluster):
        good = cluster.status().history.last_good
        new = good.replace(pod=type(good.pod).model_validate(fate("fine")))
        history = {"deployed": new.without_defaults(), "roll": {"since": cluster.api.stamp()}}
        cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"spec": fate("fine"), "status": {"history": history}})

    cluster = earlier(alike(2), begin_a_rollout, replicas=2)
    cluster.run(10)
    set_protocol(cluster, PROTOCOL_VERSION)
    cluster.run(300)
    good = cluster.status().history.last_good
    assert cluster.status().state == "Ready"
    assert cluster.fewest_serving["m"] == 1
    assert not good.revision.is_outdated
    assert good.pod.env[0].value == "fine"
