import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from enginefleet.agent.allocation import pod_resources
from enginefleet.agent.allocation.pod_resources import PodResourcesClient
from enginefleet.agent.allocation.podresources_pb2 import AllocatableResourcesResponse, ListPodResourcesResponse
from enginefleet.api.names import HOLDER_CONTAINER, PLACEHOLDER_CONTAINER

SOURCE = Path(__file__).parents[4] / "operator"
GPU, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"
OFFERED = {GPU: ["GPU-a", "GPU-b", "GPU-c"], SHARED: ["GPU-d::0", "GPU-d::1"], "example.com/nic": ["0"]}


def test_the_generated_messages_are_current(tmp_path):
    def protoc(out):
        flags = [f"-I{SOURCE}", f"--python_out={out}", f"--pyi_out={out}"]
        return [sys.executable, "-m", "grpc_tools.protoc", *flags, "enginefleet/agent/allocation/podresources.proto"]

    subprocess.run(protoc(tmp_path), check=True)
    for name in (
        "enginefleet/agent/allocation/podresources_pb2.py",
        "enginefleet/agent/allocation/podresources_pb2.pyi",
    ):
        assert (SOURCE / name).read_text() == (tmp_path / name).read_text(), f"run {' '.join(protoc(SOURCE))}"


class Kubelet:
    def __init__(self, socket):
        self.socket, self.pods, self.offered = socket, [], OFFERED
        answers = {
            "List": lambda *_: ListPodResourcesResponse(pod_resources=self.pods).SerializeToString(),
            "GetAllocatableResources": lambda *_: AllocatableResourcesResponse(
                devices=[{"resource_name": name, "device_ids": ids} for name, ids in self.offered.items()]
            ).SerializeToString(),
        }
        methods = {name: grpc.unary_unary_rpc_method_handler(answer) for name, answer in answers.items()}
        service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
        self.server = grpc.server(ThreadPoolExecutor(1), [service])
        self.server.add_insecure_port(f"unix://{socket}")
        self.server.start()

    def give(self, pod, container, resource, device, namespace="team"):
        devices = [{"resource_name": resource, "device_ids": [device]}]
        self.pods.append({"name": pod, "namespace": namespace, "containers": [{"name": container, "devices": devices}]})

    def claim(self, pod, container, device, driver="gpu.nvidia.com"):
        claims = [{"claim_resources": [{"driver_name": driver, "device_name": device}]}]
        self.pods.append(
            {"name": pod, "namespace": "team", "containers": [{"name": container, "dynamic_resources": claims}]}
        )


@pytest.fixture
def kubelet():
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        kubelet = Kubelet(Path(directory, "kubelet.sock"))
        yield kubelet
        kubelet.server.stop(0).wait()


def test_a_claim_is_read_by_the_kubelets_field_numbers():
    def field(number, *parts):
        return bytes([number << 3 | 2, len(content := b"".join(parts))]) + content

    device = field(4, field(1, field(1, b"cdi")), field(2, b"driver"), field(3, b"pool"), field(4, b"gpu-0"))
    container = field(3, field(1, b"main"), field(5, field(2, b"claim"), field(3, b"team"), device))
    (pod,) = ListPodResourcesResponse.FromString(field(1, container)).pod_resources
    (found,) = pod.containers[0].dynamic_resources[0].claim_resources
    assert (found.driver_name, found.device_name) == ("driver", "gpu-0")


def test_gpus_of_holders_and_placeholders_are_free(kubelet):
    kubelet.give("ours-0", HOLDER_CONTAINER, GPU, "GPU-a")
    kubelet.give("m-1", PLACEHOLDER_CONTAINER, GPU, "GPU-b")
    kubelet.give("trainer", "main", GPU, "GPU-c")
    kubelet.give("notebook", "main", SHARED, "GPU-d::1")
    found = PodResourcesClient(kubelet.socket, "ours-").read()
    assert found.free == {GPU: 2, SHARED: 1}
    assert found.serving == {"GPU-c", "GPU-d"}
    assert found.held == {"GPU-a", "GPU-b"}
    assert found.holder_pods == 1


def test_the_gpu_operators_monitors_claim_every_gpu_and_use_none(kubelet):
    kubelet.claim("exporter", "nvidia-dcgm-exporter-dra", "gpu-0")
    kubelet.claim("engine", "nvidia-dcgm-ctr", "gpu-0")
    kubelet.claim("trainer", "main", "gpu-1")
    resources = PodResourcesClient(kubelet.socket, "ours-")
    resources.identify_gpus({0: "GPU-a", 1: "GPU-b"})
    assert resources.latest.serving == resources.latest.claimed == {"GPU-b"}


def test_a_new_pod_wakes_the_agent(kubelet):
    woken, resources = threading.Event(), PodResourcesClient(kubelet.socket, "ours-")
    resources.follow(woken.set)
    kubelet.give("trainer", "main", GPU, "GPU-c")
    assert woken.wait(30)
    assert resources.latest.free[GPU] == 2
    resources._socket = None  # its thread outlives the test


def test_the_last_answer_outlives_a_short_silence(kubelet, monkeypatch):
    resources = PodResourcesClient(kubelet.socket, "ours-")
    before = resources.read()
    kubelet.server.stop(0).wait()
    assert resources.read() == before is not None
    monkeypatch.setattr(pod_resources, "_GRACE_SECONDS", 0)
    assert resources.read() is None
