"""Who builds, on which GPU, and what is kept."""

import shutil
import sys

import pytest

from e2e.cluster.shell import run, wait_until
from e2e.harness.fleet import SYSTEM, runtime_values
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.bases import NEXT_TENSORRT_VERSION
from enginefleet.kube import kinds
from tests.servers.s3 import S3Server

pytestmark = pytest.mark.long

NO_AGENT = "nvidia.com/gpu.present"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def is_building(status):
    return any(entry.state == "Building" for entry in status.gpu_classes)


def test_another_node_takes_over_from_a_dead_builder(lab):
    lab.hardware(one=[gpus.l4().but(build_fault="hang")], two=[gpus.l4().but(build_fault="hang")])
    lab.serve("double", tiny.times(2), replicas=0)
    lab.wait("double", is_building)
    dead, heir = ("one", "two") if lab.engines("one")[0].state == "Building" else ("two", "one")

    lab.change_gpus(heir, build_fault=None)
    lab.kubectl("label", "node", dead, f"{NO_AGENT}-")
    try:
        lab.wait_ready("double")
        assert lab.engines(heir)[0].origin == "Compiled"
    finally:
        lab.kubectl("label", "node", dead, f"{NO_AGENT}=true")
    wait_until("the first to come back and copy", lambda: lab.engines(dead)[0].origin == "Peer")


def test_a_serving_gpu_is_shared_only_when_allowed_and_within_its_memory(lab):
    lab.hardware(one=[gpus.l4()])
    lab.serve("serving", tiny.times(2))
    lab.wait_ready("serving")

    def waits_for(reason):
        return lambda status: [(c.state, c.reason) for c in status.gpu_classes] == [("Waiting", reason)]

    lab.serve("next", tiny.times(3), replicas=0, build={"shareGpu": False})
    assert "shareGpu is false" in lab.wait("next", waits_for("WaitingForGpu")).gpu_classes[0].message
    lab.change_gpus("one", used_memory_mib=22500)
    lab.wait("next", waits_for("GPUOutOfMemory"))
    lab.edit("next", build={"shareGpu": True})
    assert lab.wait("next", waits_for("GPUOutOfMemory")).last_failure_info.remedy

    lab.change_gpus("one", used_memory_mib=8000)
    lab.wait_ready("next")
    assert "timing cache entries" in lab.cli("logs", "next")  # from the first model's build


def test_two_runtimes_take_turns_on_a_gpu(lab, reinstall):
    lab.hardware(one=[gpus.l4().but(build_seconds=3)])
    only_one = {"nodeSelector": {"kubernetes.io/hostname": "one"}}
    reinstall({"runtimes": {"next": runtime_values(lab.upgraded, NEXT_TENSORRT_VERSION) | only_one}})
    lab.serve("old", tiny.times(2), replicas=0)
    lab.serve("new", tiny.times(2), replicas=0, runtime="next")
    messages = set()

    def both_are_ready():
        runtimes = lab.kube.get(kinds.GPU_NODE, "", "one")["status"]["runtimes"]
        engines = [engine for agent in runtimes.values() for engine in agent["engines"]]
        messages.update(engine.get("message") for engine in engines)
        assert [engine["state"] for engine in engines] != ["Building", "Building"]
        return [engine["state"] for engine in engines] == ["Ready", "Ready"]

    wait_until("both runtimes' engines", both_are_ready)
    assert "another runtime is building on this GPU" in messages


def test_from_zero_nodes_with_a_store_a_private_source_and_a_quota(lab, reinstall, tmp_path):
    with S3Server(lab.cluster.host_address) as s3:
        s3.create_bucket("engines")
        s3.create_bucket("models", versioned=True)
        s3.client.put_object(Bucket="models", Key="m.onnx", Body=tiny.times(2, width=10_000).SerializeToString())
        for namespace in (SYSTEM, lab.namespace):
            lab.apply_secret(namespace, "s3", s3.environment)
        lab.hardware(one=[], two=[], three=[])
        reinstall({"engineStore": {"uri": "s3://engines/e", "secretName": "s3"}, "agent": {"cache": {"quotaMiB": 2}}})

        # An autoscaler would see pods that ask for a GPU and for no label of ours.
        lab.serve("double", "s3://models/m.onnx", secretName="s3")
        status = lab.wait("double", lambda s: s.last_failure_info and lab.system_pods("placeholder"))
        assert status.state == "Pending"
        assert status.last_failure_info.reason == "NoEligibleNodes"
        (placeholder,) = lab.system_pods("placeholder")
        assert placeholder["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
        (term,) = placeholder["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
        assert {requirement["operator"] for requirement in term["matchExpressions"]} == {"DoesNotExist"}

        # The object moves on, but the revision keeps the bytes that it pinned.
        s3.client.put_object(Bucket="models", Key="m.onnx", Body=tiny.times(5).SerializeToString())
        lab.hardware(one=[gpus.l4()])
        lab.wait_ready("double")
        assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
        wait_until("the placeholder to go", lambda: not lab.system_pods("placeholder"))
        wait_until("the upload", lambda: s3.client.list_objects_v2(Bucket="engines")["KeyCount"] == 1)

        # The pool shrinks to nothing, and comes back as another node.
        lab.hardware(one=[])
        lab.hardware(two=[gpus.l4()])
        wait_until("the second node's engine", lambda: [e.origin for e in lab.engines("two")] == ["Store"])

        # An object that passes its digest and fails on the GPU is replaced.
        (key,) = (entry["Key"] for entry in s3.client.list_objects_v2(Bucket="engines")["Contents"])
        (plan,) = shutil.copytree(next(lab.cache("two", "engines").glob("*/*/")), tmp_path / "bad").glob("*.plan")
        plan.write_bytes(b"not a plan")
        store = (sys.executable, "-m", "enginefleet.transfer.store", "put", f"s3://engines/{key}", plan.parent)
        run(*store, env=s3.environment)
        spoiled = s3.client.head_object(Bucket="engines", Key=key)["Metadata"]
        lab.hardware(two=[])
        lab.hardware(three=[gpus.l4()])
        wait_until("the third node's engine", lambda: [e.origin for e in lab.engines("three")] == ["Compiled"])
        wait_until("the new object", lambda: s3.client.head_object(Bucket="engines", Key=key)["Metadata"] != spoiled)
        lab.wait("double", lambda s: s.available_replicas)

        lab.serve("large", tiny.times(3, width=60_000), nodeSelector={"kubernetes.io/hostname": "three"})
        failure = lab.wait("large", lambda s: s.last_failure_info).last_failure_info
        assert failure.reason == "DiskFull"
        assert "quota of 2 MiB" in failure.message
        lab.wait_ready("double")
        assert s3.secret_key not in lab.cluster.kubectl("get", "imodel,gpunodes,events", "-A", "-o=json")
        lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
