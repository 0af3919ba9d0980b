"""`tuning` and `precision: auto` in the toy cluster: who searches, and how a result arrives or is withdrawn."""

import pytest

from enginefleet.api.names import RETRY_ANNOTATION, REVISION_LABEL
from enginefleet.api.tuning import TuningState
from enginefleet.controller.decide.tuning.adoption import POSTPONEMENT
from enginefleet.controller.manifests.router import ROUTES_ANNOTATION
from enginefleet.controller.metrics import samples_of
from enginefleet.kube import kinds
from tests.unit.controller.toy import kubernetes
from tests.unit.controller.toy.agents import WRONG_ANSWERS
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.toy.tuning import SEARCH_SECONDS, winner
from tests.unit.controller.world import A100, L4, TRANSIENT, TWO_RUNTIMES, V100

SMALL, LARGE = L4.gpu_class, A100.gpu_class
TUNED = {"tuning": {"enabled": True}}
AUTO = {"build": {"precision": "auto"}, "validation": {"samplesUri": "https://models.test/samples.npz"}}


def fleet(nodes=None, results=None, **options):
    cluster = Cluster(nodes or {"a": [A100] * 3, "b": [L4] * 3}, **options)
    cluster.agents.tuning.results = {SMALL: winner(batch=16), LARGE: winner(batch=64)} if results is None else results
    return cluster


def states(cluster):
    return {record.name: record.state for record in cluster.status().tuning or []}


def batches(cluster):
    return {name: setting.max_batch_size for name, setting in cluster.status().history.deployed.revision.tuned.items()}


def settle(cluster, seconds=900):
    def is_settled():
        status = cluster.status()
        is_seen = (
            status.state == "Ready" and not status.history.roll and status.target_release == status.serving_release
        )
        return is_seen and all(record.is_settled for record in status.tuning or [])

    cluster.run(1)
    cluster.until(is_settled, seconds)
    cluster.run(30)
    assert is_settled()
    return cluster


def tuned(cluster=None, **spec):
    cluster = cluster or fleet()
    cluster.edit(**TUNED | spec)
    return settle(cluster)


def start_search(cluster, **spec):
    cluster.edit(**TUNED | spec)
    cluster.until(lambda: len(cluster.agents.tuning.trials) >= 3)
    cluster.fewest_serving["m"] = len(cluster.serving())
    return cluster


def test_the_ordinary_engine_serves_first_and_all_results_arrive_in_one_rollout():
    cluster = start_search(fleet(), replicas=2, **AUTO)
    assert (cluster.status().state, batches(cluster), len(cluster.serving())) == ("Ready", {}, 2)
    settle(cluster)
    assert (states(cluster), batches(cluster)) == ({SMALL: "Tuned", LARGE: "Tuned"}, {SMALL: 16, LARGE: 64})
    assert [record.changes for record in cluster.status().releases] == [["tuned settings"], ["first release"]]
    assert (cluster.fewest_serving["m"], cluster.alerts(), len(cluster.agents.tuning.calibrated)) == (2, set(), 1)
    assert len(cluster.events("SearchEnded")) == 2
    jobs = [job for node in cluster.api.all(kinds.GPU_NODE) for job in node["spec"]["revisions"]]
    assert not any(job.get("searches") or job.get("calibrate") or job.get("calibration") for job in jobs)


def test_a_search_that_finds_nothing_replaces_no_pod():
    cluster = start_search(fleet(results={}))
    pods = cluster.serving()
    settle(cluster)
    assert (set(states(cluster).values()), cluster.serving()) == ({"Unchanged"}, pods)


def test_no_restart_new_node_scale_up_or_pod_setting_repeats_a_search():
    cluster = fleet(results={SMALL: winner("int8")})
    tuned(cluster, **AUTO)
    trials, revision = len(cluster.agents.tuning.trials), cluster.status().serving_revision
    cluster.restart_operator()
    cluster.remove_node("b")
    cluster.run(60)
    cluster.add_node("c", [L4, L4, L4])  # no peer has its engine, so it compiles from the stored recipe
    cluster.edit(annotations={RETRY_ANNOTATION: "1"}, replicas=4, **fate("good", 1))
    settle(cluster)
    assert (cluster.status().serving_revision, cluster.classes_serving()[SMALL] >= 2) == (revision, True)
    assert (len(cluster.agents.tuning.trials), len(cluster.agents.tuning.calibrated)) == (trials, 1)


def test_a_new_class_serves_the_ordinary_engine_and_is_the_only_one_searched():
    cluster = tuned(fleet({"a": [A100, A100]}))
    cluster.add_node("b", [L4])
    settle(cluster)
    assert batches(cluster) == {SMALL: 16, LARGE: 64}
    assert cluster.agents.tuning.trials == [("a", LARGE)] * SEARCH_SECONDS + [("b", SMALL)] * SEARCH_SECONDS


def test_a_search_gives_way_to_a_pod_and_goes_on_elsewhere_from_its_trials():
    cluster = start_search(fleet({"a": [L4, L4]}))
    cluster.add_rival()
    cluster.run(600)
    assert (states(cluster), cluster.status().state, cluster.alerts()) == ({SMALL: "Waiting"}, "Ready", set())
    cluster.add_node("b", [L4])
    settle(cluster)
    nodes = [node for node, _ in cluster.agents.tuning.trials]
    assert (batches(cluster), len(nodes), set(nodes)) == ({SMALL: 16}, SEARCH_SECONDS, {"a", "b"})


def test_a_search_finds_the_one_idle_gpu_of_a_full_cluster_and_its_node_makes_the_engine():
    cluster = fleet({f"n{index}": [L4] for index in range(12)})
    rivals = [cluster.add_rival() for _ in range(11)]
    cluster.serve(**TUNED)
    cluster.run(60)
    assert not cluster.agents.tuning.trials
    pods = (cluster.api.get(kinds.POD, "rival", rival["metadata"]["name"]) for rival in rivals)
    leaving = next(pod for pod in pods if pod["spec"]["nodeName"] not in cluster.holding())
    cluster.api.remove(kinds.POD, leaving)
    settle(cluster)
    assert (batches(cluster), cluster.agents.compiled[-1]) == ({SMALL: 16}, leaving["spec"]["nodeName"])


def test_a_class_without_an_idle_gpu_holds_no_other_back():
    cluster = fleet({"b": [L4]})
    cluster.serve(**TUNED)
    cluster.add_node("a", [A100])
    cluster.until(lambda: states(cluster).get(LARGE) == "Tuned", 120)


def test_a_result_waits_for_a_spare_gpu_even_where_downtime_is_allowed():
    cluster = fleet({"a": [L4, L4], "b": [A100]})
    cluster.serve(rollout={"allowDowntime": True}, acceleratorSelector={"preferredClasses": [SMALL]})
    cluster.cordon("b")
    cluster.agents.tuning.results = {LARGE: winner()}
    rival = cluster.add_rival()
    cluster.edit(**TUNED)
    cluster.run(3600)
    assert (states(cluster)[LARGE], batches(cluster), cluster.fewest_serving["m"]) == ("Found", {}, 1)
    assert (cluster.status().state, cluster.alerts()) == ("Ready", set())
    cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "rival", rival["metadata"]["name"]))
    assert batches(settle(cluster)) == {LARGE: 32}


@pytest.mark.parametrize("fault", ["search", "engine"])
def test_a_failure_costs_nothing_and_is_retried_on_request(fault):
    cluster = fleet()
    tuning = cluster.agents.tuning
    if fault == "search":
        tuning.results[SMALL] = {"failed": True, "message": "Triton crashed"}
    else:
        tuning.problems[SMALL] = WRONG_ANSWERS
    settle(start_search(cluster, replicas=2))
    assert (states(cluster), batches(cluster)) == ({SMALL: "Failed", LARGE: "Tuned"}, {LARGE: 64})
    assert (cluster.fewest_serving["m"], cluster.alerts(), cluster.reason()) == (2, set(), None)
    assert [notice.reason for notice in cluster.status().warnings] == ["TuningFailed"]
    assert ("model_tuning_failed", ("team", "m", SMALL, "TuningFailed"), 1) in samples_of(cluster.cache.index)

    tuning.results[SMALL], tuning.problems, tuning.trials = winner(batch=128), {}, []
    cluster.edit(annotations={RETRY_ANNOTATION: "1"})
    settle(cluster)
    assert (batches(cluster), {name for _, name in tuning.trials}) == ({SMALL: 128, LARGE: 64}, {SMALL})


def test_tuned_pods_that_never_get_ready_are_rolled_back_and_leave_the_model_ready(monkeypatch):
    cluster = start_search(fleet({"a": [L4, L4]}))
    pods, ordinary = cluster.serving(), cluster.status().serving_revision
    monkeypatch.setattr(
        kubernetes, "fate", lambda pod: pod["metadata"]["labels"].get(REVISION_LABEL, ordinary) != ordinary and "crash"
    )
    settle(cluster, 3600)
    assert (states(cluster), cluster.serving(), cluster.alerts()) == ({SMALL: "Failed"}, pods, set())


@pytest.mark.parametrize("obstacle", ["memory", "quota"])
def test_a_rollout_that_cannot_go_on_is_called_off_and_tried_again_later(obstacle):
    cluster = start_search(fleet({"a": [L4, L4]}))
    pods = cluster.serving()
    if obstacle == "memory":
        cluster.agents.tuning.problems[SMALL] = TRANSIENT.to_json()
    else:
        cluster.set_quota(1)
    cluster.run(3600)
    (record,) = cluster.status().tuning
    assert (record.state, "called off" in record.message, cluster.serving()) == (TuningState.FOUND, True, pods)
    assert (cluster.status().state, cluster.alerts()) == ("Ready", set())
    cluster.agents.tuning.problems = {}
    cluster.set_quota(2)
    cluster.run(POSTPONEMENT.seconds - 3600)
    assert batches(settle(cluster)) == {SMALL: 16}


def test_a_users_bad_edit_during_the_rollout_is_not_blamed_on_the_setting():
    cluster = start_search(fleet({"a": [L4, L4]}))
    cluster.until(lambda: cluster.status().tuning[0].setting)
    cluster.edit(**fate("crash"))
    cluster.run(3600)
    assert (states(cluster), cluster.status().state, cluster.fewest_serving["m"]) == ({SMALL: "Found"}, "Degraded", 1)
    cluster.edit(env=None)
    assert batches(settle(cluster)) == {SMALL: 16}


def test_turning_it_off_restores_the_ordinary_setting_and_turning_it_on_again_searches_nothing():
    cluster = tuned()
    trials, release = len(cluster.agents.tuning.trials), cluster.status().serving_release
    cluster.edit(tuning={"enabled": False})
    assert (batches(settle(cluster)), states(cluster)) == ({}, {})
    assert (tuned(cluster).status().serving_release, len(cluster.agents.tuning.trials)) == (release, trials)


def test_new_weights_are_searched_anew_and_the_old_ones_come_back_tuned():
    cluster = tuned(fleet({"a": [L4, L4]}))
    release, cluster.agents.tuning.results = cluster.status().serving_release, {SMALL: winner(batch=128)}
    cluster.origin.put("https://models.test/new.onnx", "retrained")
    cluster.edit(storageUri="https://models.test/new.onnx")
    assert batches(settle(cluster)) == {SMALL: 128}
    trials, compiled = len(cluster.agents.tuning.trials), len(cluster.agents.compiled)
    cluster.edit(storageUri="https://models.test/m.onnx")
    assert settle(cluster).status().serving_release == release
    assert (len(cluster.agents.tuning.trials), len(cluster.agents.compiled)) == (trials, compiled)


def test_a_new_latency_limit_keeps_the_setting_until_the_next_result():
    cluster = tuned(fleet({"a": [L4, L4]}))
    cluster.agents.tuning.results = {}
    cluster.edit(autoscaling={"maxReplicas": 1, "targetLatencyMs": 20})
    cluster.until(lambda: states(cluster) == {SMALL: "Searching"})
    assert (cluster.status().tuning[0].limits.max_latency_ms, batches(cluster)) == (20, {SMALL: 16})
    assert (batches(settle(cluster)), states(cluster)) == ({}, {SMALL: "Unchanged"})


def test_suspend_stops_the_search_and_it_goes_on_afterwards():
    cluster = start_search(fleet({"a": [L4, L4]}))
    cluster.edit(suspend=True)
    cluster.run(600)
    assert (states(cluster), len(cluster.agents.tuning.trials) < SEARCH_SECONDS) == ({SMALL: "Waiting"}, True)
    cluster.edit(suspend=False)
    assert (batches(settle(cluster)), len(cluster.agents.tuning.trials)) == ({SMALL: 16}, SEARCH_SECONDS)


def test_a_sleeping_model_is_tuned_and_wakes_with_the_setting():
    cluster = fleet({"a": [L4]})
    cluster.serve(sleepAfterSeconds=60, **TUNED)
    cluster.until(lambda: states(cluster) == {SMALL: "Tuned"} and cluster.status().state == "Sleeping")
    cluster.run(120)
    cluster.request()
    cluster.until(cluster.serving)
    assert batches(cluster) == {SMALL: 16}


def test_the_result_is_a_canary_where_the_spec_asks_for_those():
    cluster = start_search(fleet({"a": [L4, L4]}), canaryTrafficPercent=10)
    cluster.until(lambda: cluster.status().state == "Canary")
    cluster.run(7200)
    assert (states(cluster), cluster.status().state) == ({SMALL: "Found"}, "Canary")
    cluster.edit(canaryTrafficPercent=100)
    assert batches(settle(cluster)) == {SMALL: 16}


def test_a_result_beyond_the_canarys_limit_is_withdrawn():
    cluster = start_search(fleet({"a": [L4, L4]}), canaryTrafficPercent=10, rollout={"maxCanaryDifference": 1e-6})
    assert (states(settle(cluster)), batches(cluster), cluster.alerts()) == ({SMALL: "Failed"}, {}, set())


def test_a_fallback_runtimes_class_is_searched_by_that_runtime():
    cluster = fleet({"a": [L4, L4], "b": [V100]}, {V100.gpu_class: winner()}, settings=TWO_RUNTIMES)
    assert batches(tuned(cluster, fallbackRuntimes=["old"])) == {V100.gpu_class: 32}


def test_turning_it_off_is_not_undone_when_that_rollout_has_to_wait():
    cluster = tuned(fleet({"a": [L4, L4]}, {SMALL: winner("fp16")}), **AUTO)
    cluster.add_rival()
    cluster.edit(tuning={"enabled": False})
    cluster.run(600)
    assert (cluster.status().waiting.reason, cluster.status().tuning[0].setting) == ("WaitingForDowntime", None)


def test_the_routers_and_the_capacity_follow_the_settings():
    cluster = fleet({"a": [A100] * 2, "b": [L4] * 2})
    cluster.agents.tuning.has_curves = True
    tuned(cluster).serve(replicas=4)
    (router, *_) = cluster.pods(role="router")
    groups = [line.split() for line in router["metadata"]["annotations"][ROUTES_ANNOTATION].splitlines()]
    weights, limits = ({words[2]: int(words[at]) for words in groups if words[0] == "group"} for at in (4, 5))
    assert (weights[LARGE] / weights[SMALL], limits[SMALL], limits[LARGE]) == (4, 2 * 2 * 16, 2 * 2 * 64)
    per_pod = {entry.name: entry.capacity_per_second / entry.pods for entry in cluster.status().capacity.classes}
    assert per_pod[LARGE] / per_pod[SMALL] == pytest.approx(4, rel=0.05)
