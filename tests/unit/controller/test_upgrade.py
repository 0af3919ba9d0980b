"""If a pinned value here changes, upgrading the operator rebuilds engines or restarts pods in every cluster."""

import json
from pathlib import Path

import pytest

from enginefleet.api.names import REBUILD_ANNOTATION
from enginefleet.controller.decide import target
from enginefleet.controller.manifests.serving import pod_template
from enginefleet.formats import FORMATS
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, World, alike

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def of_the_first_version(release, model):
    return release.replace(
        template=1, requests={}, revision=release.revision.replace(conversion=1).named_for(model.metadata)
    )


def identity(world, release=None):
    release = release or world.plan.placements[0].release
    return {
        "sourceKey": release.revision.source_key("team"),
        "engineKey": release.revision.engine_key("team", "a100-sm80"),
        "revision": release.revision.name,
        "release": release.id,
        "podTemplate": pod_template(world.model, release),
    }


@pytest.mark.parametrize("case", GOLDEN)
def test_hashes_and_pod_templates_stay_as_they_are(case):
    world = World(**GOLDEN[case]["given"])
    release = of_the_first_version(world.plan.placements[0].release, world.model)
    assert identity(world, release) == GOLDEN[case]["expected"]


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


def upgraded(monkeypatch, nodes, **spec):
    """A model as the first version deployed it, and then today's operator."""
    with monkeypatch.context() as first_version:
        first_version.setattr(target, "TEMPLATE", 1)
        first_version.setattr(FORMATS["onnx"], "conversion", 1)
        cluster = Cluster(nodes).serve(**spec)
    cluster.agents.compiled.clear()
    return cluster


def conversion(cluster):
    return cluster.status().history.deployed.revision.conversion


@pytest.mark.parametrize("models_first", [True, False])
def test_an_upgrade_takes_no_pod_label_or_engine_even_if_nodes_are_planned_first(monkeypatch, models_first):
    cluster = upgraded(monkeypatch, alike(8), replicas=2)
    version = cluster.api.version
    cluster.restart_operator(models_first=models_first)
    cluster.run(100)
    assert (cluster.api.version, len(cluster.holding())) == (version, 8)
    cluster.edit(replicas=3)
    cluster.run(100)
    assert ([found["metadata"]["name"] for found in cluster.deployments()], len(cluster.holding())) == (["m"], 8)


def test_the_next_change_leaves_the_first_deployment_and_compiles_only_if_it_must(monkeypatch):
    cluster = upgraded(monkeypatch, alike(8), replicas=2)
    cluster.restart_operator()
    cluster.edit(triton={"warmup": True})
    cluster.run(200)
    assert (cluster.status().state, cluster.fewest_serving["m"], cluster.agents.compiled) == ("Ready", 2, [])
    assert (cluster.api.get(kinds.DEPLOYMENT, "team", "m"), conversion(cluster), len(cluster.holding())) == (None, 1, 4)


@pytest.mark.parametrize("edit", [{"build": {"precision": "fp16"}}, {"annotations": {REBUILD_ANNOTATION: "1"}}])
def test_the_next_build_gets_the_newest_conversion_once_the_agent_knows_it(monkeypatch, edit):
    cluster = upgraded(monkeypatch, alike(2))
    for node in alike(2):
        cluster.api.merge(kinds.GPU_NODE, "", node, {"status": {"runtimes": {"default": {"features": []}}}})
    cluster.restart_operator()
    cluster.edit(**edit)
    cluster.run(400)
    assert (cluster.agents.compiled, cluster.reason()) == ([], "WaitingForAgent")
    cluster.add_node("upgraded", [A100])
    cluster.run(100)
    assert (cluster.agents.compiled, conversion(cluster)) == (["upgraded"], FORMATS["onnx"].conversion)
    assert conversion(cluster) > 1


def test_a_roll_that_the_upgrade_meets_goes_on_by_the_new_rules(monkeypatch):
    cluster = upgraded(monkeypatch, alike(2), replicas=2)
    good = cluster.status().history.last_good
    new = good.replace(pod=type(good.pod).model_validate(fate("fine")))
    roll = {"since": cluster.api.stamp(), "availableBefore": 2}
    history = {"deployed": new.without_defaults(), "lastGood": good.without_defaults(), "roll": roll}
    cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"spec": fate("fine"), "status": {"history": history}})
    cluster.restart_operator()
    cluster.run(200)
    assert (cluster.status().state, cluster.fewest_serving["m"], conversion(cluster)) == ("Ready", 1, 1)
    assert cluster.status().history.last_good.id == new.replace(template=2).id
