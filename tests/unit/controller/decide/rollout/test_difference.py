"""A canary gets no request before its difference is known, and none if that is past the limit."""

import math

import pytest

from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.controller.metrics import samples_of
from enginefleet.kube import kinds
from tests.unit.controller.toy.agents import agent_name
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, L4, SETTINGS, TWO_RUNTIMES, V100, alike

RETRAINED = {"storageUri": "https://models.test/retrained.onnx", "canaryTrafficPercent": 20}
WILD = {"relativeError": 18100.0, "output": "y", "example": "-6324 in place of -0.35 at [0, 2]", "realSamples": True}


def limit(value):
    return {"rollout": {"maxCanaryDifference": value}}


def serving(nodes=None, settings=SETTINGS, **spec):
    cluster = Cluster(nodes or alike(3), settings).serve(replicas=2, rollout={"minReadySeconds": 5}, **spec)
    cluster.origin.put(RETRAINED["storageUri"], "retrained")
    cluster.old, cluster.reached = cluster.serving(), set()
    cluster.after_each_change = lambda: cluster.reached.update(cluster.releases_reached())
    return cluster


def reaches(cluster, state, seconds=120):
    cluster.run(1)
    cluster.until(lambda: cluster.status().state == state, seconds)
    return cluster.status()


def compares(cluster):
    """Starts a canary whose comparison does not end, and returns the node that runs it."""
    cluster.agents.difference = None
    cluster.edit(**RETRAINED)
    cluster.until(lambda: cluster.agents.compared, 60)
    return cluster.agents.compared[0]


def orders(cluster):
    jobs = (job for node in cluster.api.all(kinds.GPU_NODE) for job in node["spec"]["revisions"])
    return [job["comparison"] for job in jobs if "comparison" in job]


def exported(cluster):
    return [value for name, _, value in samples_of(cluster.cache.index) if name == "model_canary_difference"]


def assert_untouched(cluster):
    assert {pod["metadata"]["name"] for pod in cluster.pods()} == cluster.old
    assert cluster.reached == {cluster.status().serving_release}


def test_the_status_has_the_difference_before_the_canary_has_a_pod():
    cluster = serving()
    compares(cluster)
    cluster.run(60)
    status = cluster.status()
    assert (status.state, status.waiting.reason, status.canary) == ("RollingOut", "ComparingCanary", None)
    assert status.condition("Reconciling")
    assert_untouched(cluster)

    def has_no_pod_without_it():
        assert len(cluster.pods()) == 2 or cluster.status().canary.difference

    cluster.agents.difference, cluster.after_each_change = WILD, has_no_pod_without_it
    status = reaches(cluster, "Canary")
    difference = status.canary.difference
    assert (difference.release, difference.baseline) == (status.canary.release, status.serving_release)
    assert [difference.relative_error] == exported(cluster) == [18100]
    assert "-6324 in place of -0.35" in cluster.events("Canary")[0]
    cluster.edit(canaryTrafficPercent=50)
    cluster.restart_operator()
    cluster.run(60)
    assert len(cluster.agents.compared) == 1
    assert orders(cluster) == []
    cluster.after_each_change = lambda: None
    cluster.serve(canaryTrafficPercent=None)
    assert exported(cluster) == []


@pytest.mark.parametrize(
    ("found", "reason", "figure"),
    [
        (WILD, "CanaryDiffers", [18100]),
        ({"mismatch": "output 'y' has NaN"}, "CanaryDiffers", [math.inf]),
        ({"relativeError": 0.001, "localError": 0.3, "localExample": "output 'y' has 0"}, "CanaryDiffers", [0.3]),
        ({"notCompared": "no request fits"}, "CanaryNotCompared", []),
        ({"relativeError": 0.001, "notCompared": "model.py changed"}, "CanaryNotCompared", [0.001]),
    ],
    ids=["far", "NaN", "locally", "unmeasurable", "in part"],
)
def test_with_a_limit_such_a_canary_takes_no_gpu_and_no_request_and_without_one_it_goes_on(found, reason, figure):
    cluster = serving(alike(2))
    cluster.agents.difference = found
    cluster.edit(**RETRAINED, **limit(0.05))
    status = reaches(cluster, "Degraded")
    cluster.run(900)
    summary = status.history.canary_difference.summary
    assert cluster.status().condition("Stalled").reason == reason
    assert summary in status.last_failure_info.evidence
    assert "maxCanaryDifference" in status.last_failure_info.remedy
    assert [summary in message for message in cluster.events(reason)] == [True]
    assert cluster.alerts() == {("model_failure", reason)}
    assert exported(cluster) == figure
    assert (status.releases[0].outcome, status.releases[0].reason) == ("Withdrawn", reason)
    assert_untouched(cluster)

    cluster.edit(**limit(None))
    assert reaches(cluster, "Canary").canary.difference.summary == summary
    assert len(cluster.agents.compared) == 1
    assert cluster.alerts() == set()


@pytest.mark.parametrize("share", [20, 100, None])
def test_a_lower_limit_withdraws_a_canary_whatever_its_share_becomes_and_a_higher_one_lets_it_go_on(share):
    cluster = serving()
    cluster.agents.difference = {"relativeError": 0.2}
    cluster.edit(**RETRAINED, **limit(0.2))
    canary = reaches(cluster, "Canary").canary.release
    cluster.edit(canaryTrafficPercent=share, **limit(0.1))
    cluster.run(1)
    assert canary not in cluster.releases_reached()
    cluster.run(120)
    assert cluster.status().condition("Stalled").reason == "CanaryDiffers"
    assert cluster.serving() == cluster.old
    cluster.edit(**limit(0.3))
    reaches(cluster, "Canary" if share == 20 else "Ready")
    assert canary in cluster.releases_reached()


def test_a_withdrawn_canary_is_compared_again_on_request_and_forgotten_when_the_spec_goes_back():
    cluster = serving()
    cluster.agents.difference = WILD
    cluster.edit(**RETRAINED, **limit(0))
    reaches(cluster, "Degraded")
    cluster.edit(annotations={RETRY_ANNOTATION: "1"})
    cluster.run(60)
    assert (cluster.reason(), len(cluster.agents.compared)) == ("CanaryDiffers", 2)
    cluster.edit(storageUri="https://models.test/m.onnx")
    reaches(cluster, "Ready")
    assert cluster.alerts() == set()
    assert exported(cluster) == []
    assert_untouched(cluster)


def test_other_pod_settings_and_an_ordinary_rollout_need_no_node():
    cluster = serving()
    cluster.edit(canaryTrafficPercent=20, **fate("fine"), **limit(0))
    assert reaches(cluster, "Canary").canary.difference.relative_error == 0
    cluster.serve(**RETRAINED | {"canaryTrafficPercent": None})
    assert cluster.agents.compared == []


@pytest.mark.parametrize("loss", ["agent", "node", "operator"])
def test_a_comparison_outlives_its_agent_its_node_and_the_operator(loss):
    cluster = serving(alike(4))
    node = compares(cluster)
    if loss == "agent":
        cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "system", agent_name(node, "default")))
    else:
        cluster.remove_node(node) if loss == "node" else cluster.restart_operator()
    cluster.run(5)
    cluster.agents.difference = WILD
    assert reaches(cluster, "Canary").canary.difference.relative_error == 18100
    assert len(set(cluster.agents.compared)) == len(cluster.agents.compared) == (1 if loss == "operator" else 2)


def test_without_a_limit_a_comparison_that_never_ends_is_given_up():
    cluster = serving()
    compares(cluster)
    cluster.run(300)
    cluster.restart_operator()
    assert "no result came in 10 minutes" in reaches(cluster, "Canary", 330).canary.difference.not_compared
    assert orders(cluster) == []


def test_with_a_limit_it_raises_an_alert_and_may_still_end():
    cluster = serving()
    cluster.edit(**limit(0.1))
    compares(cluster)
    cluster.run(1000)
    assert cluster.alerts() == {("model_wait_overdue", "ComparingCanary")}
    assert_untouched(cluster)
    cluster.agents.difference = {"relativeError": 0.01}
    reaches(cluster, "Canary")


@pytest.mark.parametrize(
    "edit", [{"suspend": True}, {"storageUri": "https://models.test/m.onnx"}], ids=["suspend", "revert"]
)
def test_an_edit_calls_a_comparison_off(edit):
    cluster = serving()
    compares(cluster)
    cluster.edit(**edit)
    cluster.run(700)
    assert orders(cluster) == []
    assert_untouched(cluster)


def test_a_node_that_never_held_the_serving_release_gets_its_files_from_a_peer():
    cluster = serving({"a": [A100, A100], "l": [L4, L4]}, nodeSelector={"host": "a"})
    cluster.edit(**RETRAINED, nodeSelector={"host": "l"})
    assert reaches(cluster, "Canary").canary.difference.relative_error == 0.001
    assert cluster.agents.compared == ["l"]


def test_the_class_whose_engine_changes_is_compared():
    cluster = serving({"a": [A100, A100], "l": [L4, L4]})
    overrides = [{"selector": {"classes": [L4.gpu_class]}, "precision": "fp16"}]
    cluster.edit(canaryTrafficPercent=20, classOverrides=overrides)
    reaches(cluster, "Canary")
    assert cluster.agents.compared == ["l"]


@pytest.mark.parametrize("gpus", [{"old": [V100] * 3}, {"new": [A100] * 2, "old": [V100] * 2}], ids=["old", "both"])
def test_with_fallback_runtimes_one_agent_compares_its_own_runtimes_revisions(gpus):
    cluster = serving(gpus, TWO_RUNTIMES, fallbackRuntimes=["old"])
    node = compares(cluster)
    assert [order["baseline"]["runtimeName"] for order in orders(cluster)] == ["old" if node == "old" else "default"]
    cluster.agents.difference = WILD
    assert reaches(cluster, "Canary").canary.difference.relative_error == 18100


def test_a_sleeping_model_is_not_woken_for_a_canary_that_is_withdrawn():
    cluster = serving(sleepAfterSeconds=60)
    reaches(cluster, "Sleeping")
    cluster.run(60)
    cluster.agents.difference = WILD
    cluster.edit(**RETRAINED, **limit(1))
    reaches(cluster, "Degraded")
    assert cluster.pods() == []
    cluster.request()
    cluster.until(lambda: len(cluster.serving()) == 2, 60)
    assert len(cluster.reached) == 1


def test_both_releases_are_shown_side_by_side_with_a_write_at_most_every_15_seconds():
    cluster = serving()
    cluster.edit(**RETRAINED)
    status = reaches(cluster, "Canary")
    cluster.routers.errors[status.canary.release] = 3
    seen = set()
    for _ in range(60):
        cluster.routers.requests += 10
        cluster.run(1)
        seen.add(cluster.status().canary.releases[1].requests)
    assert 4 <= len(seen) <= 5
    cluster.run(20)
    latency = {"p50Ms": 1.02, "p99Ms": 8.19}  # and the counts of two routers
    assert [row.to_json() for row in cluster.status().canary.releases] == [
        {"release": status.serving_release, "pods": 2, "trafficPercent": 80, "requests": 3200, "errors": 0, **latency},
        {"release": status.canary.release, "pods": 1, "trafficPercent": 20, "requests": 3200, "errors": 6, **latency},
    ]
    version = cluster.api.version
    cluster.run(120)
    assert cluster.api.version == version

    cluster.routers.are_reachable = False
    cluster.run(20)
    assert [row.requests for row in cluster.status().canary.releases] == [None, None]
