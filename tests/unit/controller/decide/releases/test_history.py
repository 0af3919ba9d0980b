"""What `enginefleet history` says of each release."""

import json

from enginefleet.api.names import REFETCH_ANNOTATION
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import fate
from tests.unit.controller.toy.origin import digest_of
from tests.unit.controller.world import A100

FAILS = {"validation": {"maxRelativeError": 0.5}}


def test_a_release_has_its_time_source_changes_outcome_and_speed(cluster):
    cluster.agents.pass_seconds[A100.gpu_class] = 0.004
    first = cluster.ship("v1")
    second = cluster.ship("v2", build={"precision": "fp16"}, env=[{"name": "KEY", "value": "hunter2"}])
    new, old = cluster.json("history")["releases"]
    assert (new["name"], new["outcome"], old["name"], old["outcome"]) == (second, "Serving", first, "Replaced")
    assert (old["storageUri"], old["digest"]) == ("https://models.test/v1.onnx", digest_of("v1"))
    assert new["changes"] == ["files", "build.precision: default -> fp16", "env", "storageUri"]
    assert old["changes"] == ["first release"]
    assert old["time"] < new["time"]
    assert old["requestsPerSecond"] == {A100.gpu_class: 250}
    text = cluster.command("history")
    assert all(words in text for words in (first, "Replaced", "250/s", digest_of("v1")[:12], "on nodes"))
    assert "hunter2" not in text
    assert cluster.releases_reached() == {second}


def test_each_way_to_end_has_its_word(cluster):
    cluster.ship("v1", rollout={"minReadySeconds": 1, "progressDeadlineSeconds": 20})
    cluster.propose("wrong", **FAILS)
    cluster.run(30)
    cluster.propose("crashes", validation=None, **fate("crash"))
    cluster.run(60)
    cluster.propose("narrow", env=None, build={"maxBatchSize": 2})
    cluster.run(30)
    assert cluster.status().releases[0].outcome == "Held"
    cluster.propose("canary", build=None, canaryTrafficPercent=10)
    cluster.until(lambda: cluster.status().state == "Canary")
    assert cluster.status().releases[0].outcome == "Canary"
    assert cluster.status().releases[0].name == cluster.status().canary.release
    cluster.ship("v1")
    records = cluster.status().releases
    assert [record.outcome for record in records] == ["Withdrawn", "Abandoned", "RolledBack", "Failed", "Serving"]
    assert [records[1].reason, records[3].reason] == ["InterfaceChanged", "AccuracyLoss"]
    assert records[2].reason


def test_a_canary_that_is_past_the_limit_keeps_its_difference(cluster):
    first = cluster.ship("v1")
    cluster.agents.difference = {"relativeError": 0.001, "localError": 0.32, "localExample": "a score"}
    cluster.propose("v2", canaryTrafficPercent=10, rollout={"maxCanaryDifference": 0.1})
    cluster.until(lambda: cluster.reason() == "CanaryDiffers")
    assert "has no canary" in cluster.command("promote", fails=True)
    cluster.command("rollback")
    assert cluster.settled() == first
    record = cluster.status().releases[0]
    assert (record.outcome, record.reason, record.canary_difference) == ("Withdrawn", "CanaryDiffers", 0.32)
    assert "differs by 0.32" in cluster.command("history")


def test_a_change_that_is_no_field_is_named(cluster):
    cluster.ship("v1")
    cluster.origin.put("https://models.test/v1.onnx", "retrained")
    cluster.edit(annotations={REFETCH_ANNOTATION: "1"})
    cluster.run(1)
    cluster.settled()
    cluster.edit(annotations={"enginefleet.dev/rebuild": "1"})
    cluster.run(1)
    assert [record.changes for record in cluster.status().releases] == [["rebuild"], ["files"], ["first release"]]


def test_failed_edits_push_out_neither_the_serving_release_nor_the_one_before(cluster):
    first, second = cluster.ship("v1"), cluster.ship("v2")
    for number in range(14):
        cluster.propose(f"wrong-{number}", **FAILS)
        cluster.run(10)
    status = cluster.status()
    assert len(status.releases) == 10
    assert cluster.outcomes()[-2:] == [(second, "Serving"), (first, "Replaced")]
    assert status.history.release_specs.keys() == {first, second}


def test_large_specs_are_kept_only_as_far_as_they_fit(cluster):
    names = [cluster.ship(f"v{number}", podAnnotations={"note": str(number) * 50_000}) for number in range(4)]
    assert cluster.status().history.release_specs.keys() == set(names[-2:])
    assert "too large to keep" in cluster.command("rollback", "--to", names[0], fails=True)


def test_a_password_or_signature_does_not_outlast_its_place_in_the_spec(cluster):
    cluster.ship("v1", uri="https://me:hunter2@models.test/v1.onnx?signature=abcdef")
    cluster.ship("v2")
    assert cluster.status().releases[1].storage_uri == "https://models.test/v1.onnx"
    assert not any(secret in json.dumps(cluster.model) for secret in ("hunter2", "abcdef"))


def test_a_release_from_before_the_list_is_listed_and_cannot_be_gone_back_to(cluster):
    first = cluster.ship("v1")
    cluster.propose("v2", canaryTrafficPercent=10)
    forgotten = {"releases": None, "history": {"releaseSpecs": None}}
    cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"status": forgotten})
    cluster.restart_operator()
    cluster.until(lambda: cluster.status().state == "Canary")
    assert cluster.outcomes()[1] == (first, "Serving")
    assert first in cluster.command("history")
    assert f"digest: {digest_of('v1')}" in cluster.command("rollback", fails=True)


def test_the_list_is_the_same_after_a_restart_and_writes_nothing_at_rest(cluster):
    cluster.ship("v1")
    cluster.ship("v2")
    before = cluster.model
    cluster.restart_operator()
    cluster.run(600)
    assert cluster.model == before
