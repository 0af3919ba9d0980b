"""A model that wakes and finds no room takes it from the longest-idle model of its namespace that may sleep."""

import pytest

from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.toy.sharing import GPU, MECHANISMS, SharingCluster

HOUR = {"sleepAfterSeconds": 3600}


def put_to_sleep(cluster):
    cluster.edit(sleepAfterSeconds=40)
    cluster.until(lambda: cluster.status().state == "Sleeping" and not cluster.pods())
    cluster.run(10)


def use_in_turn(cluster, *names):
    cluster.run(90)
    for name in names:
        cluster.request(name)
        cluster.run(15)


def asleep(cluster, *names):
    return [name for name in names if cluster.status(name).state == "Sleeping"]


def whole_gpus(count):
    cluster = Cluster({f"n{index}": [GPU] for index in range(count)})
    put_to_sleep(cluster)
    return cluster


def test_the_longest_idle_model_gives_up_its_gpu_to_the_waking_one_and_not_to_a_rival():
    cluster, names = whole_gpus(5), ["a", "b", "c", "d", "e"]
    for name in names:
        cluster.edit(name, **HOUR)
    use_in_turn(cluster, "d", "e", "a", "b", "c")
    cluster.add_rival()
    cluster.request()
    cluster.until(cluster.serving, 30)
    assert asleep(cluster, *names) == ["d"]
    assert "the model is idle, and gives up its GPUs to m, which is waking" in cluster.events("Sleeping")


def test_a_request_since_the_operator_last_looked_spares_a_model():
    cluster = whole_gpus(2)
    for name in "ab":
        cluster.edit(name, **HOUR)
    use_in_turn(cluster, "a", "b")
    cluster.run(100)
    cluster.request("a")
    cluster.request()
    cluster.until(cluster.serving, 30)
    assert asleep(cluster, "a", "b") == ["b"]


def test_no_gpu_is_taken_from_another_namespace_a_model_that_never_sleeps_or_one_in_use():
    cluster = whole_gpus(3)
    cluster.edit("stranger", "others", **HOUR)
    cluster.edit("always")
    cluster.edit("used", **HOUR)
    cluster.traffic.keep_steady("used", 1)
    cluster.run(100)
    cluster.request()
    cluster.run(100)
    assert not cluster.serving()
    assert asleep(cluster, "stranger", "always", "used") == []


def test_two_models_that_wake_together_each_get_a_gpu():
    cluster = whole_gpus(2)
    cluster.edit("twin", sleepAfterSeconds=40)
    cluster.run(120)
    for name in "ab":
        cluster.edit(name, **HOUR)
    use_in_turn(cluster, "a", "b")
    assert asleep(cluster, "m", "twin", "a", "b") == ["m", "twin"]
    cluster.request()
    cluster.request("twin")
    cluster.until(lambda: cluster.serving() and cluster.serving("twin"), 35)


def test_a_full_quota_is_freed_too():
    cluster = whole_gpus(4)
    for name in "ab":
        cluster.edit(name, **HOUR)
    use_in_turn(cluster, "b", "a")
    cluster.set_quota(2)
    cluster.request()
    cluster.until(cluster.serving, 60)
    assert asleep(cluster, "a", "b") == ["b"]


@pytest.mark.parametrize("mechanism", MECHANISMS)
@pytest.mark.parametrize(("mib", "expected"), [(3000, []), (8000, ["b"]), (14000, ["b", "c"])])
def test_on_a_shared_gpu_as_few_models_sleep_as_free_the_memory(mechanism, mib, expected):
    cluster = SharingCluster(mechanism, {"n": [GPU]})
    cluster.add("m", mib)
    put_to_sleep(cluster)
    for name, size in {"tiny": 600, "a": 6000, "b": 7000, "c": 7000}.items():
        cluster.add(name, size, **HOUR)
    use_in_turn(cluster, "tiny", "b", "c", "a")
    cluster.request()
    cluster.until(cluster.serving, 30)
    assert asleep(cluster, "tiny", "a", "b", "c") == expected
