"""No pod starts on a time-sliced GPU where it would take a running one's memory. `SharingCluster` checks each step."""

import pytest

from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.kube import kinds
from tests.unit.controller.toy.agents import agent_name
from tests.unit.controller.toy.gpus import SLICE
from tests.unit.controller.toy.sharing import GPU, SharingCluster


def sliced(gpus, **sizes):
    """The models do not ask for sharing, and the plugin offers slices under the usual name. None has a pod yet."""
    cluster = SharingCluster("time-slicing", {"n": [GPU] * gpus}, resource=DEFAULT_GPU_RESOURCE)
    for name, mib in sizes.items():
        cluster.add(name, mib, sharing=None, replicas=0)
    cluster.run(30)
    return cluster


def start(cluster, *names):
    for name in names:
        cluster.edit(name, replicas=1)
    cluster.run(60)
    return sorted(name for name in names if cluster.serving(name))


@pytest.mark.parametrize("gpus", [1, 2])
def test_of_pods_that_start_at_the_same_moment_only_those_that_fit_run(gpus):
    sizes = {f"m{index}": 10000 for index in range(6)}
    cluster = sliced(gpus, **sizes)
    started = start(cluster, *sizes)
    assert len(started) == 2 * gpus
    assert {cluster.reason(name) for name in sizes.keys() - started} == {"Unschedulable"}
    version = cluster.api.version
    cluster.run(100)
    assert cluster.api.version == version


def test_a_pod_that_gets_the_full_gpu_of_its_node_is_replaced_until_it_gets_the_other():
    cluster = sliced(2, large=20000, small=1000, m=10000)
    start(cluster, "large", "small")
    first = set()
    cluster.after_each_change = lambda: first.update(pod["metadata"]["name"] for pod in cluster.pods())
    for _ in range(4):
        assert start(cluster, "m") == ["m"]
        assert sorted(cluster.layout().values()) == [["large"], ["m", "small"]]
        cluster.edit(replicas=0)
        cluster.run(10)
    assert len(first) > 4


@pytest.mark.parametrize(("mib", "started"), [(12000, 2), (12001, 1)])
def test_pods_leave_the_driver_what_it_keeps(mib, started):
    assert len(start(sliced(1, a=12000, b=mib), "a", "b")) == started


def test_memory_is_free_only_once_a_stopping_pod_has_gone():
    cluster = sliced(1, old=15000, new=15000)
    start(cluster, "old")
    cluster.api.drain_seconds = 90
    cluster.delete("old")
    assert start(cluster, "new") == []
    cluster.run(60)
    assert cluster.serving("new")


def test_a_waiting_pod_does_not_start_while_the_device_plugin_restarts():
    cluster = sliced(1, a=15000, b=15000)
    for name in "ab":
        cluster.edit(name, replicas=1)
    cluster.run(1)
    node = cluster.api.get(kinds.NODE, "", "n")
    cluster.api.change(kinds.NODE, node, {"status": {"allocatable": {DEFAULT_GPU_RESOURCE: "0"}}})
    cluster.run(20)
    cluster.api.change(kinds.NODE, node, {"status": node["status"]})
    cluster.run(20)
    assert [*map(len, cluster.layout().values())] == [1]


def test_a_node_that_was_time_sliced_is_shared_through_dra_afterward():
    cluster = SharingCluster("dra", {"n": [GPU]})
    cluster.api.change(kinds.NODE, cluster.api.get(kinds.NODE, "", "n"), {"status": {"allocatable": {SLICE: "0"}}})
    earlier = {"revisions": [], "retain": [], "timeSliced": True}
    cluster.api.change(kinds.GPU_NODE, cluster.api.get(kinds.GPU_NODE, "", "n"), {"spec": earlier})
    cluster.add("m", 1000)
    cluster.run(30)
    assert [gpu.models for gpu in cluster.status().shared_gpus] == [["m"]]


def test_an_admission_holds_only_for_the_gpu_that_it_was_made_for(monkeypatch):
    cluster = sliced(2, a=15000, b=15000, small=1000)
    start(cluster, "a", "small")
    (full,) = (uuid for uuid, models in cluster.layout().items() if models == ["a"])
    (other,) = cluster.layout().keys() - {full}
    with monkeypatch.context() as patch:
        patch.setattr(cluster.gpus._random, "choice", lambda _uuids: full)
        cluster.edit("b", replicas=1)
        cluster.settle()
    gpu_node, name = cluster.api.get(kinds.GPU_NODE, "", "n"), cluster.pods("b")[0]["metadata"]["name"]
    mistaken = {"namespace": "team", "name": name, "revision": "", "gpus": [other], "memoryMiB": 15000}
    cluster.api.change(kinds.GPU_NODE, gpu_node, {"spec": {"admitted": [*gpu_node["spec"]["admitted"], mistaken]}})
    cluster.run(60)
    assert sorted(cluster.layout().values()) == [["a"], ["b", "small"]]


def test_a_pod_from_before_the_node_was_sliced_keeps_its_memory():
    cluster = sliced(1, old=15000)
    start(cluster, "old")
    cluster.gpus.slices["n"] = SLICE, 24
    node = cluster.api.get(kinds.NODE, "", "n")
    cluster.api.change(kinds.NODE, node, {"status": {"allocatable": {DEFAULT_GPU_RESOURCE: "0", SLICE: "24"}}})
    cluster.add("new", 1000, sharing={"memoryMiB": 15000}, acceleratorSelector={"resourceName": SLICE})
    cluster.run(90)
    assert [*cluster.layout().values()] == [["old"]]


def test_admissions_outlast_the_operator():
    cluster = sliced(1, a=15000, b=15000)
    start(cluster, "a")
    cluster.restart_operator(models_first=False)
    assert start(cluster, "b") == []
    assert cluster.serving("a")


def test_what_another_teams_pod_uses_is_left_to_it():
    cluster = sliced(1, fits=15000, larger=16000)
    cluster.add_rival()
    cluster.run(5)
    assert start(cluster, "larger") == []
    assert cluster.reason("larger") == "Unschedulable"
    assert start(cluster, "fits") == ["fits"]


def test_where_the_agent_cannot_tell_a_pods_gpu_it_counts_on_all(monkeypatch):
    cluster = sliced(2, a=10000, b=10000, c=10000)
    monkeypatch.setattr(cluster.gpus, "use", lambda _node: {})
    cluster.run(1)
    assert len(start(cluster, "a", "b", "c")) == 2


def test_no_pod_goes_to_a_node_whose_agent_could_not_admit_it():
    cluster = sliced(1, m=1000)
    cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "system", agent_name("n", "default")))
    start(cluster, "m")
    assert not cluster.pods()[0]["spec"].get("nodeName")
    cluster.start_agent("n")
    cluster.run(10)
    assert cluster.serving()


def test_with_dra_a_pod_that_does_not_share_has_its_gpu_alone():
    cluster = SharingCluster("dra", {"n": [GPU] * 2})
    for name in ("a", "b", "c"):
        cluster.add(name, 1000, sharing=None)
    cluster.add("small", 600)
    cluster.run(90)
    assert sorted(map(len, cluster.layout().values())) == [1, 1]
