"""Load on shared GPUs: busy models are kept apart, and autoscaling sees what its neighbours take."""

import pytest

from tests.unit.controller.toy.cluster import fate
from tests.unit.controller.toy.sharing import GPU, MECHANISMS, SharingCluster

by_each_mechanism = pytest.mark.parametrize("mechanism", MECHANISMS)


def together(mechanism, hardware, *names, **spec):
    cluster = SharingCluster(mechanism, hardware)
    for name in names:
        cluster.add(name, 2000, **spec)
    cluster.until_stable(*names)
    assert len(cluster.layout()) == 1
    return cluster


@pytest.mark.parametrize(
    ("mechanism", "hardware"),
    [*((each, {"a": [GPU], "b": [GPU], "c": [GPU]}) for each in MECHANISMS), ("dra", {"a": [GPU] * 3})],
)
def test_one_of_two_models_that_become_busy_moves_and_neither_loses_a_replica(mechanism, hardware):
    cluster = together(mechanism, hardware, "m", "other", "idle")
    cluster.set_load("m", 0.6)
    cluster.set_load("other", 0.6)
    cluster.run(900)
    assert sorted(len({*models} - {"idle"}) for models in cluster.layout().values()) == [1, 1]
    assert cluster.fewest_serving == {"m": 1, "other": 1, "idle": 1}
    (message,) = cluster.events("Moved")
    assert "moves, since its GPU's load is" in message


@by_each_mechanism
def test_models_come_together_again_once_they_have_been_quiet_for_ten_minutes(mechanism):
    cluster = together(mechanism, {"a": [GPU], "b": [GPU]}, "m", "other")
    for load, seconds, gpus in ((0.6, 900, 2), (0.1, 500, 2), (0.1, 400, 1), (0.1, 2000, 1)):
        cluster.set_load("m", load)
        cluster.set_load("other", load)
        cluster.run(seconds)
        assert len(cluster.layout()) == gpus
    assert len(cluster.events("Moved")) == 2
    assert cluster.fewest_serving == {"m": 1, "other": 1}


@by_each_mechanism
@pytest.mark.parametrize(("spec", "gpus"), [({}, 1), ({"suspend": True}, 2)])
def test_a_gpu_is_emptied_only_if_all_its_pods_can_leave(mechanism, spec, gpus):
    cluster = SharingCluster(mechanism, {"a": [GPU], "b": [GPU]})
    for name, mib in {"stays": 12000, "goes": 11500, "m": 2000, "other": 2000}.items():
        cluster.add(name, mib)
        cluster.until_stable(name)
    cluster.delete("goes")
    cluster.edit(**spec)
    cluster.run(1500)
    assert len(cluster.layout()) == gpus
    assert len(cluster.events("Moved")) == 2 * (gpus == 1)


def test_a_time_sliced_node_with_two_gpus_is_emptied_as_a_whole():
    cluster = SharingCluster("time-slicing", {"a": [GPU] * 2})
    for name in ("large", "m"):
        cluster.add(name, 9000 if name == "large" else 2000)
        cluster.until_stable(name)
    cluster.add_node("b", [GPU] * 2)
    for name in ("busy", "other"):
        cluster.add(name, 1000, load=0.1, nodeSelector={"host": "b"})
    cluster.run(2500)
    assert {pod["spec"]["nodeName"] for name in ("large", "m") for pod in cluster.pods(name)} == {"b"}
    assert len(cluster.events("Moved")) == 2


@by_each_mechanism
def test_nothing_moves_for_one_busy_model_or_where_no_gpu_is_better(mechanism):
    cluster = together(mechanism, {"a": [GPU], "b": [GPU]}, "m", "other")
    cluster.set_load("m", 1)
    cluster.run(200)
    cluster.cordon(next(name for name in "ab" if name != cluster.pods()[0]["spec"]["nodeName"]))
    cluster.set_load("other", 0.5)
    cluster.run(200)
    assert cluster.events("Moved") == []


@by_each_mechanism
def test_a_new_model_avoids_a_busy_gpu(mechanism):
    cluster = together(mechanism, {"a": [GPU], "b": [GPU]}, "busy", load=0.85)
    cluster.run(60)
    cluster.add("m", 2000)
    cluster.until_stable("m")
    assert len(cluster.layout()) == 2


@pytest.mark.parametrize("edit", [fate("fine"), {"replicas": 0}, {"suspend": True}, {"replicas": 2}])
def test_an_edit_during_a_move_leaves_the_pods_that_the_spec_asks_for(edit):
    cluster = together("time-slicing", {"a": [GPU], "b": [GPU], "c": [GPU]}, "m", "other")
    cluster.edit("other", suspend=True)
    cluster.set_load("m", 0.5)
    cluster.set_load("other", 0.5)
    cluster.until(lambda: cluster.status().history.is_moving)
    cluster.run(8)
    cluster.edit(**edit)
    cluster.run(400)
    assert len(cluster.pods()) == len(cluster.serving()) == edit.get("replicas", 1)
    assert cluster.fewest_serving["m"] == min(edit.get("replicas", 1), 1)


@by_each_mechanism
def test_an_autoscaled_model_adds_a_pod_elsewhere_when_its_neighbour_works(mechanism):
    cluster = SharingCluster(mechanism, {"a": [GPU], "b": [GPU]})
    cluster.add("m", 2000, load=0.5, autoscaling={"maxReplicas": 4, "targetLatencyMs": 50})
    cluster.add("other", 2000)
    cluster.until_stable("m", "other")
    cluster.run(60)
    alone = cluster.status().capacity.capacity_per_second
    assert [*cluster.layout().values()] == [["m", "other"]]

    cluster.edit("other", suspend=True)  # so that it does not move
    cluster.set_load("other", 0.3)
    cluster.run(90)
    assert 0.6 * alone < cluster.status().capacity.capacity_per_second < 0.75 * alone
    cluster.set_load("other", 0.6)
    cluster.run(900)
    assert ["m"] in cluster.layout().values()
    assert cluster.reason() is None


@by_each_mechanism
def test_autoscaling_puts_no_second_pod_on_one_gpu(mechanism):
    cluster = SharingCluster(mechanism, {"a": [GPU]})
    cluster.add("m", 2000, load=1.5, autoscaling={"maxReplicas": 4, "targetLatencyMs": 50})
    cluster.run(300)
    assert [*cluster.layout().values()] == [["m"]]
    assert cluster.reason() == "NoGpuForLoad"
