"""A whole agent beside serving pods: the memory that it leaves them, and the speeds that it measures there."""

import pytest

from enginefleet.agent.allocation.choice import GpuAllocations, GpuContainer
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.jobs import benchmark
from enginefleet.api.interface import CurvePoint, Interface, Measurements, Speed
from enginefleet.engine.task import VerificationResult
from enginefleet.engine.triton.repository import Repository
from tests.unit.agent.builders import assignment
from tests.unit.agent.test_reconciler import node  # noqa: F401

GIB = 1 << 30


def speed(rate, basis):
    curve = [CurvePoint(in_flight=1, latency_ms=1000 / rate, requests_per_second=rate)]
    return Speed(requests_per_second=rate, basis=basis, shape="x 1x4", curve=curve)


def verifies(rate=100, basis="Brief", memory_mib=None):
    measurements = Measurements(speed=speed(rate, basis), memory_mib=memory_mib)
    verified = VerificationResult(
        repository=Repository(), interface=Interface(inputs=[], outputs=[]), measurements=measurements
    )
    return f"echo '{verified.model_dump_json()}' >verified.json"


def builds(instance_bytes):
    return f"""mkdir engine; echo '{{"buildSeconds": 1, "instanceBytes": {instance_bytes}}}' >engine/built.json"""


@pytest.fixture
def shared(node, monkeypatch):  # noqa: F811
    """`give` tells which pod has the node's GPU of 20 GiB. Without one, a holder has it, until `idle`."""

    def give(pod=None, namespace="team", *, idle=False):
        containers = {GpuContainer(namespace, pod, "triton", "GPU-a")} if pod else set()
        found = GpuAllocations({"GPU-a"} if pod else set(), set() if pod or idle else {"GPU-a"}, containers=containers)
        node.agent._pod_resources.latest = found

    monkeypatch.setattr(PodResourcesClient, "read", lambda self: self.latest)
    monkeypatch.setattr("enginefleet.agent.allocation.idle.IDLE_SECONDS", 0)
    node.give = give
    give()
    return node


def beside_a_pod_that_needs(node, gib, **subprocesses):  # noqa: F811
    serving = assignment("serving", sources=[node.offer("one")])
    node.subprocesses(verify=verifies(memory_mib=gib << 10))
    node.assign(serving)
    node.until("Ready")
    node.give("serving-abc-5d9c7b-x7k2p")
    node.subprocesses(**{"verify": verifies()} | subprocesses)
    node.assign(serving, assignment("next", sources=[node.offer("two")]))


def test_no_build_starts_in_memory_that_a_pod_will_need(shared):
    beside_a_pod_that_needs(shared, 19)
    engine = shared.report().engines[0]
    assert engine.reason == "WaitingForGpuMemory"
    assert engine.problem is None
    assert "19456 MiB that serving pods need" in engine.message
    shared.give("serving-abc-5d9c7b-x7k2p", "another-team")
    shared.until("Ready")


def test_without_the_kubelet_a_gpu_in_use_is_taken_to_serve_its_largest_engine(shared):
    beside_a_pod_that_needs(shared, 19)
    shared.agent._pod_resources.latest = None
    (card,) = shared.answers["nvml"]["gpus"]
    shared.answers["nvml"]["gpus"] = [card | {"free_bytes": 15 * GIB}]
    assert shared.report().engines[0].reason == "WaitingForGpuMemory"
    shared.answers["nvml"]["gpus"] = [card]
    shared.until("Ready")


def test_an_engine_that_turns_out_too_large_is_kept_and_not_loaded(shared):
    beside_a_pod_that_needs(shared, 12, build=builds(8 * GIB), verify="exit 1")
    engine = shared.until("Waiting")
    assert engine.reason == "WaitingForGpuMemory"
    assert engine.problem is None
    assert "needs 9216 MiB" in engine.message
    shared.subprocesses(verify=verifies())
    shared.give()
    assert shared.until("Ready").origin == "Cache"


def test_a_build_that_runs_out_of_its_share_waits_and_has_not_failed(shared):
    out_of_memory = "echo '[TRT] [E] Error Code 2: OutOfMemory (Requested size was 105381888 bytes.)'; exit 1"
    beside_a_pod_that_needs(shared, 12, build=out_of_memory)
    engine = shared.until("Waiting")
    assert engine.reason == "WaitingForGpuMemory"
    assert engine.problem is None


def retimed(node):  # noqa: F811
    node.give(idle=True)
    node.report()
    job = node.agent._job
    assert isinstance(job, benchmark.BenchmarkJob)
    return job


def test_a_speed_from_a_busy_gpu_is_marked_and_replaced_once_the_gpu_is_idle(shared):
    beside_a_pod_that_needs(shared, 1)
    before = shared.until("Ready")
    assert before.speed == speed(100, "BusyGpu")
    shared.subprocesses(verify=f"""case "$task" in *'"steady":true'*) {verifies(250, "Steady")};; esac""")
    retimed(shared).join(10)
    after = shared.report().engines[0]
    assert after == before.replace(speed=speed(250, "Steady"))
    assert shared.agent._job is None  # the other model's figure is brief, and it has no router


@pytest.mark.parametrize("rival", ["pod", "build"])
def test_a_benchmark_yields_its_gpu(shared, rival):
    beside_a_pod_that_needs(shared, 1)
    shared.until("Ready")
    shared.subprocesses(verify="sleep 60")
    job = retimed(shared)
    if rival == "pod":
        shared.give("trainer")
    else:
        shared.assign(*shared.spec.revisions, assignment("third", sources=[shared.offer("three")]))
        shared.report()
    job.join(10)
    assert job.done
    assert shared.report().engines[0].speed.basis == "BusyGpu"


def test_a_benchmark_that_fails_withdraws_nothing_and_is_not_repeated(shared):
    beside_a_pod_that_needs(shared, 1)
    before = shared.until("Ready")
    shared.subprocesses(verify="exit 1")
    retimed(shared).join(10)
    assert shared.report().engines[0] == before
    assert shared.agent._job is None


def test_a_mixed_node_tells_each_pods_class(shared):
    shared.give("m-1")
    assert shared.report().pod_classes == {}
    (card,) = shared.answers["nvml"]["gpus"]
    shared.answers["nvml"]["gpus"] = [card, card | {"uuid": "GPU-b", "product": "Tesla T4", "sm": 75}]
    assert shared.report().pod_classes == {"team/m-1": "l4-sm89"}
