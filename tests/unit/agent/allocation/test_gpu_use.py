"""A whole agent under a kubelet that shares GPUs: what it reports of them, and the memory that its builds leave."""

import pytest

from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.jobs.benchmark import BenchmarkJob
from enginefleet.api.gpunode import AdmittedPod, GpuUse
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER
from tests.unit.agent.allocation.test_gpu_sharing import GIB, verifies
from tests.unit.agent.allocation.test_pod_resources import GPU, SHARED, kubelet
from tests.unit.agent.builders import assignment
from tests.unit.agent.test_reconciler import NVML_DOWN, node

__all__ = ["kubelet", "node"]

POD, TWIN = "serving-abc-5d9c7b-x7k2p", "serving-abc-5d9c7b-b2c4d"


@pytest.fixture
def start(node, kubelet, monkeypatch):
    """Starts the agent on one GPU of 20 GiB, whose minor number is not its index, with an engine that needs `gib`."""
    monkeypatch.setattr(PodResourcesClient, "follow", lambda self, _: self.read())
    monkeypatch.setattr("enginefleet.agent.allocation.allocator._RESERVE_SECONDS", 0)
    change_card(node, minor=3)

    def start(gib=1, *, dra=False, **fields):
        kubelet.offered = {} if dra else {SHARED: [f"GPU-a::{index}" for index in range(4)]}
        node.restart(pod_resources_socket=kubelet.socket, dra=dra)
        node.subprocesses(verify=verifies(memory_mib=gib << 10))
        node.assign(assignment("serving", sources=[node.offer("one")], **fields))
        node.until("Ready")
        if job := node.agent._job:
            job.join(10)

    return start


def change_card(node, **fields):
    node.answers["nvml"]["gpus"] = [node.answers["nvml"]["gpus"][0] | fields]


def polled(node):
    node.agent._pod_resources.read()
    return node.report()


def admitted(name, gib):
    return AdmittedPod(namespace="team", name=name, revision="serving-1", gpus=["GPU-a"], memory_mib=gib << 10)


def next_build(node, *pods):
    node.assign(*node.spec.revisions, assignment("next", sources=[node.offer("two")]))
    node.spec = node.spec.replace(admitted=list(pods))
    return polled(node).engines[0]


def test_every_time_sliced_gpu_is_reported_and_no_whole_one(node, kubelet, start):
    start()
    kubelet.offered |= {GPU: ["GPU-c"], SHARED: ["GPU-b::0", "GPU-b::1", *kubelet.offered[SHARED]]}
    kubelet.give("trainer", "main", GPU, "GPU-c")
    kubelet.give(POD, "triton", SHARED, "GPU-a::2")
    kubelet.give(TWIN, "triton", SHARED, "GPU-a::0")
    kubelet.give("holder", HOLDER_CONTAINER, SHARED, "GPU-a::1")
    assert list(polled(node).gpu_use.items()) == [
        ("GPU-a", GpuUse(slices=4, taken_slices=3, pods=[f"team/{TWIN}", f"team/{POD}"])),
        ("GPU-b", GpuUse(slices=2)),
    ]


def test_a_gpu_stays_time_sliced_while_its_device_plugin_restarts(node, kubelet, start):
    start()
    kubelet.give(POD, "triton", SHARED, "GPU-a::2")
    kubelet.offered = {}
    assert polled(node).gpu_use == {"GPU-a": GpuUse(slices=1, taken_slices=1, pods=[f"team/{POD}"])}


@pytest.mark.parametrize(
    "stranger",
    [("notebook", "main", "team"), ("their-server", "triton", "team"), (TWIN, "triton", "another-team")],
    ids=["another program", "another Triton", "our name in another namespace"],
)
def test_memory_in_use_is_reported_only_beside_a_stranger(node, kubelet, start, stranger):
    start()
    change_card(node, free_bytes=18 * GIB - 1)
    kubelet.give(POD, "triton", SHARED, "GPU-a::0")
    assert polled(node).gpu_use["GPU-a"].used_mib == 0
    pod, container, namespace = stranger
    kubelet.give(pod, container, SHARED, "GPU-a::1", namespace)
    assert polled(node).gpu_use["GPU-a"].used_mib == 3072
    node.answers["nvml"] = NVML_DOWN
    assert polled(node).gpu_use["GPU-a"].used_mib == 3072


def test_with_dra_a_claimed_gpu_is_reported_and_none_is_counted_as_free(node, kubelet, start):
    start(dra=True)
    assert polled(node).gpu_use == {}
    kubelet.claim(POD, "triton", "gpu-3")
    kubelet.claim("m-1", PLACEHOLDER_CONTAINER, "gpu-3")
    kubelet.claim("trainer", "main", "channel-0", driver="compute-domain.nvidia.com")
    report = polled(node)
    assert report.gpu_use == {"GPU-a": GpuUse(pods=[f"team/{POD}"])}
    assert report.free_gpus is None
    node.restart(report)
    assert node.report().gpu_use == report.gpu_use
    node.answers["nvml"] = NVML_DOWN
    assert polled(node).gpu_use == report.gpu_use


def test_with_dra_no_holder_pod_is_asked_for(node, start, monkeypatch):
    start(dra=True)
    monkeypatch.setattr("enginefleet.agent.allocation.allocator._RESERVE_SECONDS", 20)
    assert next_build(node).state.is_at_work
    assert node.report().reservation is None


@pytest.mark.parametrize("dra", [False, True])
def test_a_build_leaves_the_sum_of_the_pods_memory(node, kubelet, start, dra):
    start(10, dra=dra)
    for index, pod in enumerate((POD, TWIN)):
        kubelet.claim(pod, "triton", "gpu-3") if dra else kubelet.give(pod, "triton", SHARED, f"GPU-a::{index}")
    assert "beside the 20480 MiB that serving pods need" in next_build(node).message


@pytest.mark.parametrize("seen", [(POD, TWIN), (POD,), (), None], ids=["both", "one", "none yet", "no kubelet"])
def test_a_build_leaves_what_the_operator_set_aside(node, kubelet, start, seen):
    start()
    for index, pod in enumerate(seen or ()):
        kubelet.give(pod, "triton", SHARED, f"GPU-a::{index}")
    if seen is None:
        node.restart(pod_resources_socket=None)
    assert "beside the 19456 MiB" in next_build(node, admitted(POD, 12), admitted(TWIN, 7)).message


def test_a_figure_below_the_measured_one_holds_too(node, kubelet, start):
    start(19)
    kubelet.give(POD, "triton", SHARED, "GPU-a::0")
    assert next_build(node, admitted(POD, 2)).state.is_at_work


def test_with_an_unknown_device_claimed_builds_go_by_the_memory_in_use(node, kubelet, start):
    start(19, dra=True)
    change_card(node, free_bytes=15 * GIB)
    kubelet.claim(POD, "triton", "gpu-3-mig-1g5gb-19-0")
    assert next_build(node).reason == "WaitingForGpuMemory"


def test_a_benchmark_stops_for_a_claim_of_an_unknown_device(node, kubelet, start, monkeypatch):
    start(dra=True, steady_speed=True)
    node.subprocesses(verify="sleep 60")
    monkeypatch.setattr("enginefleet.agent.allocation.idle.IDLE_SECONDS", 1e-9)
    polled(node)
    polled(node)  # the first look only finds the GPU idle
    job = node.agent._job
    assert isinstance(job, BenchmarkJob)
    kubelet.claim(POD, "triton", "gpu-3-mig-1g5gb-19-0")
    job.join(10)
    assert job.done
    polled(node)
    polled(node)
    assert node.agent._job is None
