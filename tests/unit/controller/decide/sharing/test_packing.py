"""Where the pods of models that share GPUs go, by each mechanism."""

import pytest

from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.toy.sharing import GPU, MECHANISMS, USABLE_MIB, SharingCluster

by_each_mechanism = pytest.mark.parametrize("mechanism", MECHANISMS)


def nodes(count, gpus=1):
    return {f"n{index}": [GPU] * gpus for index in range(count)}


def serving(mechanism, hardware, **sizes):
    cluster = SharingCluster(mechanism, hardware)
    for name, mib in sizes.items():
        cluster.add(name, mib)
    cluster.until_stable(*sizes)
    return cluster


@by_each_mechanism
def test_models_that_come_together_fill_one_gpu_before_the_next(mechanism):
    cluster = serving(mechanism, nodes(4), **{f"m{index}": 3500 for index in range(12)})
    assert sorted(cluster.reserved_mib().values()) == [21000, 21000]


@by_each_mechanism
def test_a_full_node_is_no_spare_and_a_model_that_no_node_can_verify_says_so(mechanism):
    cluster = serving(mechanism, nodes(2), large=23000)
    cluster.add("m", 2000)
    cluster.until_stable("m")
    assert [entry.state for entry in cluster.status().gpu_classes] == ["Ready"]
    cluster.add("late", 22500)
    cluster.run(60)
    assert cluster.status("late").waiting.reason == "WaitingForGpuMemory"
    version = cluster.api.version
    cluster.run(100)
    assert cluster.api.version == version
    cluster.delete("m")
    cluster.until_stable("late")


def test_with_dra_the_other_gpus_of_a_node_stay_whole():
    cluster = serving("dra", nodes(2, gpus=2), a=2000, b=2000, c=2000)
    assert [*cluster.layout().values()] == [["a", "b", "c"]]


@by_each_mechanism
def test_a_model_that_no_gpu_has_room_for_says_so_and_starts_when_one_has(mechanism):
    cluster = SharingCluster(mechanism, nodes(1))
    cluster.add("late", 9000, replicas=0)
    cluster.add("large", 16000)
    cluster.until_stable("large")
    cluster.edit("late", replicas=1)
    cluster.run(30)
    failure = cluster.status("late").last_failure_info
    assert failure.reason == "Unschedulable"
    assert failure.message.startswith("no shared GPU has room for a pod of 9000 MiB")
    cluster.delete("large")
    cluster.run(20)
    assert cluster.serving("late")


@by_each_mechanism
def test_the_spec_overrides_the_measured_memory_and_a_lower_figure_is_a_warning(mechanism):
    cluster = SharingCluster(mechanism, nodes(2))
    cluster.add("generous", 1000, sharing={"memoryMiB": 20000})
    cluster.add("tight", 6000, sharing={"memoryMiB": 5000})
    cluster.until_stable("generous", "tight")
    assert sorted(cluster.reserved_mib().values()) == [5000, 20000]
    assert [warning.reason for warning in cluster.status("tight").warnings] == ["SharingBelowMeasured"]
    assert not cluster.status("generous").warnings


@by_each_mechanism
def test_a_figure_beyond_any_gpu_starts_no_pod(mechanism):
    cluster = SharingCluster(mechanism, nodes(2))
    cluster.add("m", 1000, sharing={"memoryMiB": 90000})
    cluster.run(60)
    assert cluster.status().last_failure_info.message.startswith("no shared GPU has room for a pod of 90000 MiB")


@by_each_mechanism
def test_a_successor_starts_beside_its_predecessor(mechanism):
    cluster = serving(mechanism, nodes(3), m=5000, other=5000)
    before, pods = cluster.layout(), cluster.serving("other")
    cluster.edit(build={"precision": "fp16"})
    cluster.until(lambda: len(cluster.serving()) == 2)
    assert cluster.layout() == {uuid: ["m", "m", "other"] for uuid in before}
    cluster.until(lambda: cluster.status().state == "Ready" and not cluster.status().history.roll)
    assert cluster.fewest_serving == {"m": 1, "other": 1}
    assert cluster.serving("other") == pods


@by_each_mechanism
def test_a_successor_with_no_room_waits_for_downtime_and_then_gets_its_predecessors_memory(mechanism):
    cluster = SharingCluster(mechanism, nodes(1))
    cluster.add("rival", 10000, replicas=0)
    cluster.add("m", 10000)
    cluster.add("other", 10000)
    cluster.until_stable("m", "other")
    cluster.edit("rival", replicas=1)
    cluster.run(5)
    cluster.edit(**fate("fine"))
    cluster.run(60)
    assert cluster.reason() == "WaitingForDowntime"
    assert cluster.fewest_serving["m"] == 1
    cluster.edit(rollout={"allowDowntime": True})
    cluster.until_stable("m")
    assert [*cluster.layout().values()] == [["m", "other"]]


@by_each_mechanism
def test_two_successors_that_are_promised_the_same_memory_do_not_keep_each_other_out(mechanism):
    cluster = serving(mechanism, nodes(1), m=10000, other=10000)
    for name in ("m", "other"):
        cluster.edit(name, sharing={"memoryMiB": 13000}, rollout={"allowDowntime": True})
    cluster.run(20)
    assert cluster.serving("m") or cluster.serving("other")


@by_each_mechanism
def test_replicas_go_to_different_gpus_where_there_are_any(mechanism):
    cluster = SharingCluster(mechanism, nodes(2))
    cluster.add("m", 1000, replicas=3)
    cluster.until_stable("m")
    assert sorted(map(len, cluster.layout().values())) == [1, 2]


@by_each_mechanism
def test_sharing_is_turned_on_and_off_by_rollouts(mechanism):
    cluster = serving(mechanism, nodes(2), m=2000, other=2000)
    if mechanism == "time-slicing":
        cluster.add_node("whole", [GPU], slices=1, resource=DEFAULT_GPU_RESOURCE)
    for is_enabled, gpus in ((False, 2), (True, 1)):
        cluster.edit(sharing={"enabled": is_enabled})
        cluster.until(lambda: cluster.status().history.roll)
        cluster.until(lambda: not cluster.status().history.roll)
        assert cluster.fewest_serving == {"m": 1, "other": 1}
        cluster.run(10)
        assert len({pod["spec"]["nodeName"] for name in ("m", "other") for pod in cluster.pods(name)}) == gpus


@by_each_mechanism
def test_a_tenant_sees_only_its_own_models_names(mechanism):
    cluster = SharingCluster(mechanism, nodes(1))
    for name, namespace, load in (("m", "team", 0.1), ("sibling", "team", 0), ("stranger", "others", 0.25)):
        cluster.add(name, 2048, namespace, load)
    cluster.run(150)
    (gpu,) = cluster.status().shared_gpus
    assert (gpu.models, gpu.other_models) == (["m", "sibling"], 1)
    assert (gpu.reserved_mib, gpu.memory_mib, gpu.load_percent) == (6144, USABLE_MIB, 35)
    assert "stranger" not in str(cluster.status())
    summary = cluster.api.get(kinds.GPU_NODE, "", "n0")["status"]["summary"]
    assert summary["shared"] == "3 models 6.0/23.4Gi 35%"
    assert summary["models"] == "others/stranger,team/m,team/sibling"


@by_each_mechanism
def test_models_at_rest_cause_no_writes(mechanism):
    cluster = SharingCluster(mechanism, nodes(2, gpus=2))
    cluster.add("m", 2000, load=0.2)
    cluster.add("other", 2000)
    cluster.run(150)
    version = cluster.api.version
    cluster.run(200)
    assert cluster.api.version == version


def test_a_full_cluster_asks_for_a_node_that_has_no_triton_pod():
    cluster = serving("time-slicing", nodes(1), large=20000, m=3000)
    cluster.edit(replicas=2)
    cluster.run(30)
    (placeholder,) = cluster.pods(role="placeholder")
    assert "podAntiAffinity" in placeholder["spec"]["affinity"]
    cluster.add_node("new", [GPU])
    cluster.until_stable("m")
    assert not cluster.pods(role="placeholder")


def test_sharing_without_a_mechanism_is_refused_and_what_serves_stays():
    cluster = Cluster(nodes(1)).serve()
    cluster.edit(sharing={"enabled": True})
    cluster.run(10)
    assert cluster.reason() == "SharingNotSetUp"
    assert cluster.fewest_serving["m"] == 1


@pytest.mark.parametrize(("mib", "is_advised"), [(700, True), (15000, False)])
def test_the_remedy_for_an_unschedulable_small_model_names_sharing(mib, is_advised):
    cluster = Cluster(nodes(1))
    cluster.agents.memory_mib["m"] = mib
    cluster.edit(replicas=2)
    cluster.run(60)
    failure = cluster.status().last_failure_info
    assert failure.reason == "Unschedulable"
    assert ("sharing.enabled" in failure.remedy) == is_advised
