"""GPUs that are not one whole card under `nvidia.com/gpu`."""

import pytest

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import is_serving
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.gpus import Fixture

pytestmark = pytest.mark.long

CONTEXT_MIB = 518


def test_mig_time_slicing_and_renamed_resources(lab):
    lab.hardware(
        one=[gpus.a100_mig("3g.20gb", "3g.20gb")],
        two=Fixture((gpus.a100_mig("1g.5gb", "3g.20gb"),), resource="nvidia.com/mig-1g.5gb"),
        three=Fixture((gpus.l4(),), resource="nvidia.com/gpu.shared", replicas=3),
    )
    served = {
        "single": ("one", 2, "nvidia.com/gpu", "a100-sxm4-40gb-mig-3g-20gb-sm80"),
        "mixed": ("two", 1, "nvidia.com/mig-1g.5gb", "a100-sxm4-40gb-mig-1g-5gb-sm80"),
        "sliced": ("three", 3, "nvidia.com/gpu.shared", "l4-sm89"),
    }
    for name, (_, replicas, resource, _) in served.items():
        lab.serve(name, tiny.times(2), replicas=replicas, acceleratorSelector={"resourceName": resource})

    for name, (node, replicas, _, gpu_class) in served.items():
        assert [entry.name for entry in lab.wait_ready(name).gpu_classes] == [gpu_class]
        assert [(p["spec"]["nodeName"], lab.gpu_class_of(p)) for p in lab.pods(name)] == [(node, gpu_class)] * replicas
        assert lab.infer(name, tiny.X).tolist() == [[2, 4, 6, 8]]
    latencies = {name: lab.model(name).status.gpu_classes[0].latency_milliseconds for name in ("mixed", "sliced")}
    assert latencies["mixed"] > 7  # a seventh of an A100
    assert latencies["sliced"] > gpus.l4().pass_milliseconds

    # Three pods share the L4's memory. Once something else has taken the rest, one that stops cannot come back.
    script = (
        "from pynvml import *; nvmlInit(); print(nvmlDeviceGetMemoryInfo(nvmlDeviceGetHandleByIndex(0)).used >> 20)"
    )
    used = int(lab.in_agent("three", "/opt/enginefleet/bin/python", "-c", script))
    assert 3 * CONTEXT_MIB < used < 4 * CONTEXT_MIB
    lab.change_gpus("three", used_memory_mib=gpus.l4().memory_mib - used + 1)
    lab.kill(lab.pods("sliced")[0])
    assert lab.wait_failure("sliced", "GPUOutOfMemory").stage == "Load"
    lab.change_gpus("three", used_memory_mib=gpus.l4().memory_mib - used)
    lab.wait_ready("sliced")


def test_with_dra_a_pod_gets_the_usable_gpu_of_a_mixed_node_and_sees_no_other(lab, reinstall):
    old, usable = gpus.quadro_m4000(), gpus.rtx_4090()
    lab.hardware(one=Fixture((old, usable), dra="exclusive"))
    reinstall({"serving": {"dra": {"enabled": True}}})

    lab.serve("double", tiny.times(2))
    lab.wait_ready("double")
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
    (first,) = lab.pod_names("double")
    script = "from simulation.inside.machine import visible_gpus; print(*(gpu.uuid for gpu in visible_gpus()))"
    assert lab.kubectl("exec", first, "--", "python3", "-c", script).split() == [usable.uuid]

    lab.edit("double", replicas=2)
    wait_until("the second pod's verdict", lambda: "cannot allocate all claims" in str(lab.pods("double")))
    devices = lab.kubectl("get", "resourceclaims", "-o=jsonpath={..allocation.devices.results[*].device}")
    assert devices.split() == ["gpu-0"]  # by its minor number, though it is NVML's second

    lab.kubectl("delete", "pod", first)
    wait_until("the second pod to take the GPU over", lambda: any(map(is_serving, lab.pods("double"))))
