from collections import Counter

import pytest

from enginefleet.api.interface import Speed
from enginefleet.api.names import GPU_PRICE_LABEL
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.manifests.idle_pods import INSTANCE_TYPE_LABEL
from enginefleet.kube import kinds
from tests.unit.controller.decide.scaling.fleet import A100, GPUS, H100, L4, PRICES, STEPS, T4, WINDOW, fleet, scaled
from tests.unit.controller.toy.cluster import NAMESPACE, fate
from tests.unit.controller.world import TWO_RUNTIMES, V100


def cost(cluster):
    return sum(PRICES[name] * pods for name, pods in cluster.classes_serving().items())


def at(rate, cluster=None, **spec):
    cluster = scaled(cluster, **spec)
    cluster.load(rate, 4 * WINDOW)
    return cluster


def test_an_idle_model_has_one_pod_on_the_cheapest_gpu():
    cluster = at(0)
    assert cluster.classes_serving() == {T4: 1}
    assert cluster.status().state == "Ready"


def test_without_prices_it_uses_the_fewest_gpus():
    assert at(55, fleet(prices={})).classes_serving().total() == 2


def test_a_steady_load_gets_the_cheapest_mix_and_keeps_it():
    cluster = at(14)
    assert cluster.classes_serving() == {L4: 2}
    steps, version = cluster.events(*STEPS), cluster.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m")["spec"]
    assert cluster.load(14, 10 * WINDOW) > 0.99
    assert cluster.events(*STEPS) == steps
    assert cluster.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m")["spec"] == version


def test_a_burst_is_absorbed_within_seconds_and_the_model_stays_ready():
    cluster, states = at(20), set()
    cluster.after_each_change = lambda: states.add(cluster.status().condition("Ready").status)
    cluster.load(80, 7)
    assert cluster.load(80, 10) > 0.99
    assert states == {"True"}
    assert "requests a second" in cluster.events("ScaledUp")[-1]


def test_it_shrinks_only_after_the_window_and_the_dearest_go_first():
    cluster = at(80)
    cluster.load(14, WINDOW * 3 // 4)
    assert cluster.status().capacity.capacity_per_second > 80 * 0.95  # chance hides a smaller difference
    assert cluster.load(14, 3 * WINDOW) > 0.99
    assert cluster.classes_serving() == {L4: 2}


@pytest.mark.long
def test_capacity_stays_between_bursts_that_come_back_and_goes_after_the_last():
    cluster, on_time = at(2), []
    for _ in range(5):
        on_time.append(cluster.load(60, 8))
        cluster.load(2, 2 * WINDOW)
    assert on_time[0] < 0.9 < min(on_time[2:])
    cluster.load(2, 8 * WINDOW)
    assert cost(cluster) <= PRICES[L4]


def test_it_moves_to_a_cheaper_gpu_that_came_free_new_pod_first():
    cluster = fleet(l4=1, h100=1)
    rival = cluster.add_rival()
    cluster.settle()
    at(3, cluster)
    assert cluster.classes_serving() == {H100: 1}
    cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "rival", rival["metadata"]["name"]))
    assert cluster.load(3, 2 * WINDOW) > 0.99
    assert cluster.classes_serving() == {L4: 1}
    assert cluster.fewest_serving["m"] == 1
    assert len(cluster.events("Moved")) == 1


def test_a_node_label_overrides_the_price_even_on_a_node_that_holds_no_engine():
    cluster = fleet(l4=1)
    for index in range(6):
        cluster.add_node(f"dear-{index}", [GPUS["h100"]])
    at(3, cluster)
    cluster.add_node("spot", [GPUS["h100"]], labels={GPU_PRICE_LABEL: "0.3"})
    cluster.load(3, 2 * WINDOW)
    assert [pod["spec"]["nodeName"] for pod in cluster.pods()] == ["spot"]
    assert cluster.status().capacity.cost_per_hour == 0.3


@pytest.mark.parametrize(("price", "reasons"), [("0.3", []), ("9", ["Moved"])])
def test_a_new_price_for_a_node_in_use_is_no_loss_of_capacity(price, reasons):
    cluster = at(3, fleet(l4=1, h100=1))
    before, node = cluster.events(*STEPS), cluster.api.get(kinds.NODE, "", "l4")
    cluster.api.change(kinds.NODE, node, {"metadata": {"labels": {GPU_PRICE_LABEL: price}}})
    cluster.load(3, 2 * WINDOW)
    steps = [(reason, step) for reason in STEPS for step in cluster.events(reason) if step not in before]
    assert [reason for reason, _ in steps] == reasons
    assert all("cost from 9 to 7" in step for _, step in steps)


def test_a_saving_of_a_few_percent_moves_nothing():
    cluster = at(3, fleet(l4=1))
    cluster.add_node("spot", [GPUS["l4"]], labels={GPU_PRICE_LABEL: "0.77"})
    cluster.load(3, 3 * WINDOW)
    assert not cluster.events("Moved")


def test_a_label_that_is_no_price_is_named_and_ignored():
    cluster = fleet(l4=1)
    cluster.add_node("odd", [GPUS["h100"]], labels={GPU_PRICE_LABEL: "cheap"})
    assert at(3, cluster).classes_serving() == {L4: 1}
    assert [warning.reason for warning in cluster.status().warnings] == ["InvalidGpuPrice"]


def test_a_free_gpu_that_no_pod_fits_beside_is_given_up():
    cluster = at(3, fleet(h100=1))
    cluster.add_node("small", [GPUS["l4"]], memory="100Mi")
    assert cluster.load(3, WINDOW + 10) > 0.99
    assert cluster.classes_serving() == {H100: 1}
    assert len(cluster.pods()) == 1
    assert cluster.status().state == "Ready"


def test_a_class_that_is_too_slow_when_idle_is_not_chosen():
    cluster = at(0.5, autoscaling={"targetLatencyMs": 150})
    assert T4 not in cluster.classes_serving()
    why = {entry.name: entry.not_chosen for entry in cluster.status().capacity.classes if entry.not_chosen}
    assert why == {T4: "an idle pod takes 200 ms, and the target is 150 ms"}


def test_a_pod_that_waits_for_a_gpu_stays_off_the_classes_that_are_too_slow():
    cluster = at(60, fleet(t4=4, h100=1), autoscaling={"targetLatencyMs": 150})
    assert cluster.classes_serving() == {H100: 1}
    assert cluster.reason() == "NoGpuForLoad"
    assert cluster.status().placeholders
    cluster.add_node("new", [GPUS["h100"]] * 4)
    cluster.load(60, 2 * WINDOW)
    assert set(cluster.classes_serving()) == {H100}
    assert cluster.load(60, WINDOW) > 0.99
    assert cluster.reason() is None


def test_a_model_that_is_too_slow_everywhere_serves_on_the_fastest_gpu_and_says_so():
    cluster = at(5)
    cluster.edit(autoscaling={"targetLatencyMs": 10})
    cluster.load(5, WINDOW)
    assert cluster.classes_serving() == {H100: 1}
    assert cluster.alerts() == {("model_failure", "TooSlowForTarget")}
    assert cluster.status().condition("Ready").status == "True"


@pytest.mark.long
def test_at_max_replicas_it_moves_to_the_fastest_gpus_and_then_says_so():
    cluster, most = at(5, autoscaling={"maxReplicas": 2}), [0]
    cluster.after_each_change = lambda: most.append(len(cluster.pods()))
    cluster.load(120, 3 * WINDOW)
    assert cluster.classes_serving() == {H100: 2}
    assert max(most) == 3
    assert cluster.reason() == "MaxReplicasReached"
    cluster.load(5, 4 * WINDOW)
    assert cluster.reason() is None


def test_a_burst_that_the_queue_absorbs_raises_no_failure():
    cluster = at(5, fleet(l4=1))
    cluster.load(35, 1)
    cluster.load(2, WINDOW)
    assert not cluster.events("NoGpuForLoad")


def test_a_gpu_that_its_own_pod_is_about_to_free_is_no_failure():
    cluster = at(20, fleet(l4=1, h100=1))
    before, cluster.api.drain_seconds = len(cluster.events("NoGpuForLoad")), 15
    while H100 in cluster.classes_serving():
        cluster.load(1, 1)
    cluster.load(30, 2 * WINDOW)
    assert len(cluster.events("NoGpuForLoad")) == before
    assert H100 in cluster.classes_serving()


def test_a_quota_is_spent_on_gpus_that_hold_the_load():
    cluster = fleet()
    cluster.set_quota(2)
    at(22, cluster)
    assert cluster.load(22, WINDOW) > 0.99
    cluster.load(200, WINDOW)
    assert cluster.reason() == "NoGpuForLoad"
    assert "the namespace's quota admits no more pods. " in cluster.events("NoGpuForLoad")[-1]


@pytest.mark.parametrize(
    "size", [lambda _: 3, lambda chance: 9 if chance.random() < 0.25 else 1], ids=["all larger", "of mixed sizes"]
)
def test_live_traffic_corrects_the_curve(size):
    cluster = fleet(l4=12)
    cluster.traffic.size = size
    at(12, cluster, autoscaling={"maxReplicas": 12, "targetLatencyMs": 3000})
    assert cluster.load(12, 10 * WINDOW) > 0.99
    assert 2.3 < cluster.status().capacity.slowdown < 4.5
    assert cluster.classes_serving()[L4] <= 8


def test_requests_of_many_rows_share_a_batch_with_fewer_others():
    points = [
        {"inFlight": rows, "latencyMs": ms, "requestsPerSecond": rows / ms * 1000} for rows, ms in ((1, 100), (8, 170))
    ]
    curve = Curve.of(Speed(requestsPerSecond=10, basis="Steady", curve=points, batched=True), streams=False)
    assert curve.with_rows(4).idle_seconds == pytest.approx(0.13)
    assert curve.with_rows(4).max_rate == pytest.approx(2 / 0.17)
    assert curve.with_rows(5).max_rate == pytest.approx(1 / 0.14)


def test_smaller_requests_need_fewer_pods():
    cluster = fleet(l4=8)
    cluster.traffic.size = lambda _: 0.2
    at(30, cluster).load(30, 5 * WINDOW)
    assert cluster.classes_serving() == {L4: 1}


def test_nothing_shrinks_while_the_routers_cannot_be_read():
    cluster = at(80)
    before, cluster.routers.are_reachable = cluster.serving(), False
    cluster.restart_operator()
    cluster.load(0, 5 * WINDOW)
    assert cluster.serving() == before
    assert "cannot read the counters" in cluster.status().waiting.message
    assert cluster.status().capacity.requests_per_second is None
    cluster.routers.are_reachable = True
    cluster.load(0, 2 * WINDOW)
    assert cluster.classes_serving() == {T4: 1}


def test_a_lost_node_is_made_good_while_the_routers_cannot_be_read():
    cluster = at(14)
    cluster.routers.are_reachable = False
    cluster.remove_node("l4")
    cluster.load(14, 15)
    assert cluster.load(14, WINDOW) > 0.99


def test_new_routers_must_see_a_whole_window_before_anything_shrinks():
    cluster = at(80)
    before = cluster.serving()
    for pod in cluster.pods(role="router"):
        cluster.api.remove(kinds.POD, pod)
    cluster.traffic._models.clear()
    cluster.load(0, WINDOW - 1)
    assert cluster.serving() == before


def test_turning_it_on_and_off_restarts_no_pod():
    cluster = fleet().serve(replicas=5)
    before = cluster.serving()
    cluster.edit(autoscaling={"maxReplicas": 8, "targetLatencyMs": 2000, "scaleDownAfterSeconds": WINDOW})
    cluster.load(0, WINDOW - 1)
    assert cluster.serving() == before
    cluster.load(80, 4 * WINDOW)
    before = cluster.serving()
    cluster.edit(autoscaling=None, replicas=2)
    cluster.run(30)
    assert len(cluster.serving()) == 2
    assert cluster.serving() < before
    assert cluster.status().history.scaling is None


def test_pods_that_never_served_do_not_outlast_a_lower_limit():
    cluster = fleet()
    cluster.edit(autoscaling={"minReplicas": 3, "maxReplicas": 3, "targetLatencyMs": 2000}, **fate("hang"))
    cluster.run(30)
    assert len(cluster.pods()) == 3
    cluster.edit(autoscaling={"minReplicas": 1, "maxReplicas": 1})
    cluster.run(30)
    assert len(cluster.pods()) == 1


def test_zero_replicas_stop_it():
    cluster = at(14)
    cluster.edit(replicas=0)
    cluster.run(10)
    assert not cluster.pods()


def test_an_hpa_on_the_model_is_named_and_has_no_effect():
    cluster = at(0)
    target = {"apiVersion": "enginefleet.dev/v1alpha1", "kind": "InferenceModel", "name": "m"}
    cluster.api.put(
        kinds.HPA, {"metadata": {"namespace": NAMESPACE, "name": "old"}, "spec": {"scaleTargetRef": target}}
    )
    cluster.edit(replicas=6)
    cluster.run(90)
    (warning,) = cluster.status().warnings
    assert warning.reason == "AutoscalerConflict"
    assert "old" in warning.message
    assert len(cluster.pods()) == 1


@pytest.mark.parametrize("rate", [14, *(pytest.param(rate, marks=pytest.mark.long) for rate in (2, 45, 80))])
def test_a_rollout_holds_the_target_and_ends_as_cheap(rate):
    cluster = at(rate)
    before, was = cluster.serving(), cost(cluster)
    cluster.edit(**fate("fine"))
    assert cluster.load(rate, 8 * WINDOW) > 0.99
    assert not before & cluster.serving()
    assert cost(cluster) <= was * 1.2
    assert cluster.status().state == "Ready"


@pytest.mark.long
def test_a_rollout_of_the_only_fast_pod_starts_slow_ones_first():
    cluster = at(25, fleet(prices={T4: 3, H100: 7}, t4=9, h100=1), autoscaling={"maxReplicas": 10})
    assert cluster.classes_serving() == {H100: 1}
    cluster.edit(**fate("fine"))
    assert cluster.load(25, 10 * WINDOW) > 0.99
    assert cluster.classes_serving() == {H100: 1}


def test_a_rollout_with_every_gpu_taken_stops_one_pod_at_a_time():
    cluster = at(16, fleet(l4=2, t4=1), autoscaling={"minReplicas": 3})
    before = cluster.serving()
    cluster.edit(**fate("fine"))
    cluster.load(10, 6 * WINDOW)
    assert len(cluster.serving() - before) == 3
    assert cluster.fewest_serving["m"] == 2


def test_a_failed_rollout_leaves_the_pods_and_they_still_scale():
    cluster = at(14)
    before = cluster.serving()
    cluster.edit(**fate("crash"))
    assert cluster.load(14, 2 * WINDOW) > 0.99
    assert before <= cluster.serving()
    cluster.load(50, 10)
    assert cluster.load(50, WINDOW) > 0.99


def test_a_canary_gets_capacity_for_its_share_and_the_rest_still_scale():
    cluster = at(14)
    cluster.edit(canaryTrafficPercent=50, **fate("fine"))
    cluster.load(14, WINDOW)
    assert cluster.status().state == "Canary"
    cluster.load(0, 4 * WINDOW)
    assert len(cluster.serving()) == 2
    cluster.load(60, 10)
    assert cluster.load(60, WINDOW) > 0.99
    cluster.edit(canaryTrafficPercent=None)
    assert cluster.load(60, 8 * WINDOW) > 0.99
    assert cluster.status().state == "Ready"


def test_it_sleeps_and_wakes_to_the_load():
    cluster = at(80, sleepAfterSeconds=30)
    cluster.load(0, 60)
    assert not cluster.pods()
    assert cluster.status().state == "Sleeping"
    cluster.load(1, 20)
    assert cluster.status().state == "Ready"
    assert cost(cluster) <= PRICES[L4]


def test_a_suspended_model_scales_by_its_earlier_settings():
    cluster = at(3)
    cluster.edit(suspend=True, autoscaling={"maxReplicas": 1})
    cluster.load(60, 10)
    assert cluster.load(60, WINDOW) > 0.99


def test_a_class_of_a_fallback_runtime_is_chosen_by_its_price():
    cluster = fleet(PRICES | {V100.gpu_class: 0.1}, TWO_RUNTIMES, a100=2)
    cluster.add_node("old", [V100])
    cluster.agents.pass_seconds[V100.gpu_class] = 0.1
    assert at(3, cluster, fallbackRuntimes=["old"]).classes_serving() == {V100.gpu_class: 1}
    cluster.load(23, 4 * WINDOW)
    assert cluster.classes_serving() == {V100.gpu_class: 1, A100: 1}


def test_a_node_autoscaler_is_asked_for_one_node_that_would_pay():
    cluster = fleet(h100=1)
    cluster.add_node("a-taken", [GPUS["l4"]], labels={INSTANCE_TYPE_LABEL: "g6.xlarge"})
    cluster.cordon("h100")
    cluster.add_rival()
    cluster.settle()
    cluster.cordon("h100", cordoned=False)
    at(3, cluster)
    (placeholder,) = cluster.pods(role="placeholder")
    assert "g6.xlarge" in str(placeholder["spec"]["affinity"])
    cluster.add_node("added", [GPUS["l4"]], labels={INSTANCE_TYPE_LABEL: "g6.xlarge"})
    cluster.load(3, 2 * WINDOW)
    assert cluster.classes_serving() == {L4: 1}
    assert not cluster.pods(role="placeholder")


def test_preferred_classes_come_before_price():
    cluster = at(3, acceleratorSelector={"preferredClasses": [A100]})
    assert cluster.classes_serving() == {A100: 1}
    cluster.load(40, 4 * WINDOW)
    assert cluster.classes_serving()[A100] == 2


def test_the_status_gives_each_classs_load_and_cost():
    capacity = at(14).status().capacity
    (used,) = (entry for entry in capacity.classes if entry.pods)
    assert (used.name, used.pods, used.cost_per_hour) == (L4, 2, 1.6)
    assert used.requests_per_second == pytest.approx(14, rel=0.25)
    assert 16 < used.capacity_per_second < 20
    assert 100 < used.p99_ms < 2000
    assert used.cost_per_million_requests == pytest.approx(1.6 / 3600 / used.requests_per_second * 1e6, rel=0.02)
    assert Counter(entry.price_per_hour for entry in capacity.classes) == Counter(PRICES.values())


def test_an_overloaded_model_does_not_write_its_status_at_every_look():
    cluster, versions = at(5, autoscaling={"maxReplicas": 1}), set()
    cluster.load(60, 3 * WINDOW)
    cluster.after_each_change = lambda: versions.add(str(cluster.status()))
    cluster.load(60, 2 * WINDOW)
    assert cluster.reason() == "MaxReplicasReached"
    assert len(versions) <= 2 * WINDOW / 4 + 3


def test_an_idle_model_writes_nothing():
    cluster = at(0)
    version = cluster.api.version
    cluster.load(0, 3 * WINDOW)
    assert cluster.api.version == version


@pytest.mark.parametrize("quiet", [0, 0.05])
def test_a_model_that_grew_for_a_handful_of_requests_shrinks_again(quiet):
    cluster = fleet(l4=4)
    cluster.agents.pass_seconds[L4] = 2
    at(1, cluster, autoscaling={"targetLatencyMs": 20_000})
    assert len(cluster.pods()) > 1
    cluster.load(quiet, 6 * WINDOW)
    assert len(cluster.pods()) == 1
