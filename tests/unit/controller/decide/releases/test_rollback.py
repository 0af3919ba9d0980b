"""`enginefleet rollback` and `promote`, while sources vanish and nodes come and go."""

import json
import random

import pytest
import yaml

from enginefleet.api import names
from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.model_status import LiveSettings
from enginefleet.cli.spec_edits import apply_patch
from enginefleet.controller.decide.releases.specs import RELEASE_FIELDS
from enginefleet.kube import kinds
from tests.unit.controller.toy.api import merged
from tests.unit.controller.toy.origin import digest_of
from tests.unit.controller.world import A100, L4, TWO_RUNTIMES, V100

V1, V2 = "https://models.test/v1.onnx", "https://models.test/v2.onnx"
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def goes_back_for_free(cluster, release, *arguments):
    cluster.forget_work()
    cluster.command("rollback", *arguments)
    assert cluster.settled() == release
    assert (cluster.origin.downloads, cluster.agents.compiled) == ([], [])


def drop_from_caches(cluster, release):
    keys = set(cluster.status().history.release_specs[release].sources.values())
    for node in cluster.api.all(kinds.GPU_NODE):
        sources = [key for key in node["status"]["runtimes"]["default"]["sources"] if key not in keys]
        cluster.api.change(kinds.GPU_NODE, node, {"status": {"runtimes": {"default": {"sources": sources}}}})
    cluster.restart_operator()
    cluster.run(1)
    cluster.forget_work()


def canary(cluster, version="v2", **spec):
    cluster.propose(version, canaryTrafficPercent=10, **spec)
    cluster.until(lambda: cluster.status().state == "Canary")
    return cluster.status().canary.release


@pytest.mark.parametrize("source", ["gone", "overwritten", "refetched"])
def test_the_previous_release_needs_no_source(cluster, source):
    first = cluster.ship("v1", replicas=2, rollout={"minReadySeconds": 1, "drainSeconds": 9})
    if source == "refetched":
        cluster.ship("v2", uri=V1, annotations={names.REFETCH_ANNOTATION: "1"})
    else:
        cluster.ship("v2", build={"precision": "fp16", "shareGpu": False}, rollout={"drainSeconds": 7})
        cluster.origin.remove(V1) if source == "gone" else cluster.origin.put(V1, "other")
    goes_back_for_free(cluster, first)
    assert [outcome for _, outcome in cluster.outcomes()] == ["Serving", "Replaced", "Replaced"]
    spec = ModelSpec.model_validate(cluster.model["spec"])
    assert (spec.replicas, spec.rollout.min_ready_seconds, spec.build.share_gpu) == (2, 1, source == "refetched")


def test_a_second_rollback_undoes_the_first(cluster):
    first, second = cluster.ship("v1"), cluster.ship("v2")
    for uri in (V1, V2):
        cluster.origin.remove(uri)
    for release in (first, second, first):
        goes_back_for_free(cluster, release)


def test_the_samples_come_back_with_their_release(cluster):
    for name in ("a", "b"):
        cluster.origin.put(f"https://models.test/{name}.npz", name)
    first = cluster.ship("v1", validation={"samplesUri": "https://models.test/a.npz"})
    cluster.ship("v1", validation={"samplesUri": "https://models.test/b.npz"})
    cluster.origin.remove("https://models.test/a.npz")
    goes_back_for_free(cluster, first)


def add_nodes(cluster, count):
    for number in range(count):
        cluster.add_node(f"late-{number}", [A100])
    cluster.serve(replicas=2 + count)


def test_nodes_that_joined_since_copy_the_engine(cluster):
    first = cluster.ship("v1", replicas=2)
    cluster.ship("v2")
    cluster.origin.remove(V1)
    add_nodes(cluster, 12)
    goes_back_for_free(cluster, first)
    assert len(cluster.serving()) == 14


@pytest.mark.parametrize("spare_nodes", [0, 2])
@pytest.mark.parametrize("successor", [A100, L4], ids=["same class", "new class"])
def test_the_previous_release_outlives_every_node_that_served_it(make_cluster, successor, spare_nodes):
    cluster = make_cluster({"node-0": [A100, A100]})
    first = cluster.ship("v1", placement={"spareNodes": spare_nodes})
    cluster.ship("v2")
    cluster.origin.remove(V1)
    for number in (1, 2):
        cluster.add_node(f"node-{number}", [successor] * 2)
        cluster.cordon(f"node-{number - 1}")
        cluster.api.delete(kinds.POD, "team", cluster.pods()[0]["metadata"]["name"])
        cluster.run(5)
        cluster.restart_operator()
        cluster.run(90)
        cluster.remove_node(f"node-{number - 1}")
        cluster.settled()
    (job,) = cluster.api.get(kinds.GPU_NODE, "", "node-2")["spec"]["revisions"]
    assert job["revision"]["name"] == cluster.status().serving_revision
    goes_back_for_free(cluster, first)


def test_a_release_for_other_gpus_stays_on_them_without_a_label(make_cluster):
    cluster = make_cluster({"a100": [A100], "l4": [L4]})
    first = cluster.ship("v1", acceleratorSelector={"products": ["L4"]})
    cluster.ship("v2", acceleratorSelector={"products": ["A100"]})
    cluster.origin.remove(V1)
    cluster.restart_operator()
    cluster.run(60)
    assert not any(names.READY_LABEL_PREFIX in key for key in cluster.get(kinds.NODE, "", "l4")["metadata"]["labels"])
    goes_back_for_free(cluster, first)


def test_each_runtime_keeps_its_part(make_cluster):
    cluster = make_cluster({"new": [A100] * 2, "old": [V100] * 2}, TWO_RUNTIMES)
    first = cluster.ship("v1", replicas=3, fallbackRuntimes=["old"])
    cluster.ship("v2")
    cluster.origin.remove(V1)
    goes_back_for_free(cluster, first)


def test_a_restart_is_not_what_a_rollback_undoes(cluster):
    cluster.ship("v1")
    second = cluster.ship("v2")
    restart = {"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "2026-01-01T01:00:00Z"}}}
    cluster.api.change(kinds.DEPLOYMENT, cluster.deployments()[0], {"spec": {"template": restart}})
    cluster.run(1)
    assert cluster.settled() != second
    assert cluster.status().releases[0].changes == ["restart"]
    cluster.origin.remove(V1)
    cluster.forget_work()
    cluster.command("rollback")
    cluster.settled()
    assert (cluster.status().source.digest, cluster.agents.compiled) == (digest_of("v1"), [])


@pytest.mark.parametrize("edit", ["fails", "is not found", "is not seen yet"])
def test_after_an_edit_that_never_served_it_goes_to_the_release_that_serves(cluster, edit):
    cluster.ship("v1")
    second = cluster.ship("v2")
    cluster.origin.remove("https://models.test/typo.onnx")
    cluster.edit(
        **{"validation": {"maxRelativeError": 0.5}}
        if edit == "fails"
        else {"storageUri": "https://models.test/typo.onnx"}
    )
    if edit != "is not seen yet":
        cluster.run(20)
    pods = cluster.serving()
    goes_back_for_free(cluster, second)
    assert cluster.serving() == pods
    assert "digest" not in cluster.model["spec"]


def test_an_older_release_comes_from_a_nodes_cache(cluster):
    first, _, _ = cluster.ship("v1"), cluster.ship("v2"), cluster.ship("v3")
    cluster.origin.remove(V1)
    add_nodes(cluster, 12)
    cluster.command("rollback", "--to", first)
    assert cluster.settled() == first
    assert cluster.events("SourceNotFound") == []


def test_an_older_release_is_downloaded_once(cluster):
    first, _, _ = cluster.ship("v1"), cluster.ship("v2"), cluster.ship("v3")
    drop_from_caches(cluster, first)
    cluster.origin.seconds[V1] = 20
    assert "its source must still have them" in cluster.command("rollback", "--to", first, "--dry-run")
    cluster.command("rollback", "--to", first)
    assert cluster.settled() == first
    assert cluster.origin.downloads == [V1]
    assert (cluster.pods(role="source"), cluster.status().source_check) == ([], None)


@pytest.mark.parametrize(
    ("source", "words"), [("gone", "SourceNotFound"), ("overwritten", "digest"), ("slow", "did not come in 30 s")]
)
def test_an_older_release_that_cannot_come_back_is_refused_before_anything_changes(cluster, source, words):
    first, _, _ = cluster.ship("v1"), cluster.ship("v2"), cluster.ship("v3")
    drop_from_caches(cluster, first)
    if source == "slow":
        cluster.origin.seconds[V1] = 60
    else:
        cluster.origin.remove(V1) if source == "gone" else cluster.origin.put(V1, "other")
    before, states = cluster.model, set()
    cluster.after_each_change = lambda: states.add(cluster.status().state)
    assert words in cluster.command("rollback", "--to", first, "--timeout", "30", fails=True)
    cluster.run(5)
    assert cluster.model == merged(
        before, {"metadata": {"resourceVersion": cluster.model["metadata"]["resourceVersion"]}}
    )
    assert (states, cluster.pods(role="source")) == ({"Ready"}, [])


def test_a_dry_run_prints_the_patch_that_does_the_same(cluster):
    first = cluster.ship("v1")
    cluster.ship("v2", build={"precision": "fp16"})
    before = cluster.model
    patch = yaml.safe_load(cluster.command("rollback", "--dry-run"))
    assert cluster.json("rollback", "--dry-run")["patch"] == patch
    assert cluster.model == before
    assert patch["spec"] == {"storageUri": V1, "digest": digest_of("v1"), "build": None}
    cluster.merge(kinds.INFERENCE_MODEL, "team", "m", patch)
    cluster.run(1)
    assert cluster.settled() == first


def test_the_digest_of_a_rollback_never_keeps_the_next_model_out_in_silence(cluster):
    first, _ = cluster.ship("v1"), cluster.ship("v2")
    goes_back_for_free(cluster, first)
    cluster.propose("v3")
    cluster.run(5)
    assert (cluster.reason(), cluster.status().condition("Stalled").status) == ("StaleDigest", "True")
    assert cluster.releases_reached() == {first}
    cluster.serve(digest=None)
    assert cluster.status().history.last_good.revision.source_digest == digest_of("v3")
    goes_back_for_free(cluster, first)


def test_kubectl_apply_learns_of_the_fields_that_a_rollback_adds(cluster):
    cluster.ship("v1", env=[{"name": "A"}])
    cluster.ship("v2", env=None, annotations={LAST_APPLIED: json.dumps({"spec": {"storageUri": V2}})})
    cluster.command("rollback")
    applied = json.loads(cluster.model["metadata"]["annotations"][LAST_APPLIED])
    assert applied["spec"] == {"storageUri": V1, "env": [{"name": "A"}], "digest": digest_of("v1")}
    assert list(applied["metadata"]["annotations"]) == [names.ROLLBACK_DIGEST_ANNOTATION]


def test_an_edit_that_comes_in_between_is_not_overwritten(cluster):
    cluster.ship("v1")
    seen = InferenceModel.model_validate(cluster.model)
    cluster.edit(storageUri=V2)
    with pytest.raises(Exception, match="edited meanwhile"):
        apply_patch(cluster, seen, {"spec": {"storageUri": V1}})


def test_a_rollback_gives_a_canary_up_and_keeps_the_share_for_the_next(cluster):
    first = cluster.ship("v1")
    second, pods = canary(cluster), cluster.serving()
    cluster.origin.remove(V1)
    goes_back_for_free(cluster, first)
    assert cluster.serving() < pods
    assert cluster.outcomes() == [(second, "Withdrawn"), (first, "Serving")]
    assert cluster.model["spec"]["canaryTrafficPercent"] == 10
    assert "never served in full: it is Withdrawn" in cluster.command("rollback", "--to", second, fails=True)


def test_the_previous_release_does_not_come_back_as_a_canary(cluster):
    first = cluster.ship("v1")
    cluster.ship("v2")
    cluster.serve(canaryTrafficPercent=10)
    goes_back_for_free(cluster, first)


def test_promote_rolls_the_canary_out(cluster):
    cluster.ship("v1")
    assert "has no canary" in cluster.command("promote", fails=True)
    second = canary(cluster)
    assert cluster.json("promote", "--dry-run")["release"] == second
    cluster.run(30)
    assert cluster.status().state == "Canary"
    cluster.command("promote")
    assert cluster.settled() == second


@pytest.mark.parametrize("suspend", [False, True])
def test_promote_gives_no_untried_edit_all_requests(cluster, suspend):
    cluster.ship("v1")
    canary(cluster)
    cluster.edit(storageUri="https://models.test/v3.onnx", suspend=suspend)
    if suspend:
        cluster.run(5)
    assert "no longer asks for the canary" in cluster.command("promote", fails=True)


def test_a_suspended_model_goes_back_once_it_is_resumed(cluster):
    first, second = cluster.ship("v1"), cluster.ship("v2")
    cluster.origin.remove(V1)
    cluster.edit(suspend=True)
    cluster.run(5)
    assert "is suspended" in cluster.command("rollback")
    cluster.run(60)
    assert cluster.releases_reached() == {second}
    cluster.forget_work()
    cluster.edit(suspend=False)
    cluster.run(1)
    assert (cluster.settled(), cluster.agents.compiled, cluster.origin.downloads) == (first, [], [])


def test_a_sleeping_model_goes_back_and_sleeps_again(cluster):
    first, _ = cluster.ship("v1"), cluster.ship("v2")
    cluster.origin.remove(V1)
    cluster.edit(sleepAfterSeconds=20)
    cluster.until(lambda: cluster.status().state == "Sleeping")
    cluster.command("rollback")
    cluster.until(lambda: cluster.status().serving_release == first and not cluster.pods())


def test_a_missing_secret_is_no_releases_fault_and_the_tokens_stay_on(cluster):
    first, _ = cluster.ship("v1"), cluster.ship("v2")
    cluster.edit(access={"tokenSecretName": "absent"})
    cluster.until(lambda: cluster.reason() == "TokenSecretMissing")
    cluster.command("rollback")
    assert cluster.outcomes()[0] == (first, "RollingOut")
    assert cluster.model["spec"]["access"] == {"tokenSecretName": "absent"}


def test_a_rollback_that_breaks_clients_says_how_to_approve_it(cluster):
    cluster.ship("v1")
    cluster.ship("v2", build={"maxBatchSize": 32})
    assert names.APPROVE_ANNOTATION in cluster.command("rollback", fails=True)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 16))])
def test_whatever_came_before_the_previous_release_is_one_command_away(make_cluster, seed):
    chance, cluster = random.Random(seed), make_cluster({"node-0": [A100] * 3, "node-1": [A100] * 3})
    nodes, good = ["node-0", "node-1"], [cluster.ship("a", replicas=2), cluster.ship("b")]

    def ship(version):
        precision = chance.choice([None, "fp16"])
        good.append(cluster.ship(version, digest=None, canaryTrafficPercent=None, build={"precision": precision}))
        cluster.origin.remove(cluster.model["spec"]["storageUri"])

    def go_back(_):
        goes_back_for_free(cluster, good[-2])
        good.append(good[-2])

    def give_up(version):
        spec = chance.choice([{"canaryTrafficPercent": 20}, {"validation": {"maxRelativeError": 0.5}}])
        cluster.propose(version, digest=None, **spec)
        cluster.run(chance.choice([0, 2, 40]))
        goes_back_for_free(cluster, good[-1])

    def replace_node(name):
        cluster.add_node(name, [A100] * 3)
        nodes.append(name)
        cluster.cordon(old := nodes.pop(0))
        cluster.run(30)
        cluster.remove_node(old)
        cluster.run(5)
        cluster.settled()

    for step in range(12):
        chance.choice([ship, go_back, give_up, replace_node, lambda _: cluster.restart_operator()])(f"step-{step}")
    go_back(None)


def test_refusals_name_their_cause(cluster):
    only = cluster.ship("v1")
    assert "no earlier release" in cluster.command("rollback", fails=True)
    assert f"Its releases are: {only}" in cluster.command("rollback", "--to", "nope", fails=True)
    assert "already asks for" in cluster.command("rollback", "--to", only, fails=True)


def test_each_field_of_a_spec_is_either_restored_or_known_to_act_without_a_release():
    left = ModelSpec.model_fields.keys() - RELEASE_FIELDS.keys() - LiveSettings.model_fields.keys()
    assert left == {"replicas", "suspend", "service", "access", "source_resources"}
