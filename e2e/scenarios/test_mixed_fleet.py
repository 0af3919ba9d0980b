"""GPUs of unequal speed and finite memory: what is measured of each class, and options that differ by class."""

import numpy as np
import pytest

from e2e.models import tiny
from e2e.models.memory_hungry import ROW_BYTES, hungry
from e2e.simulation import gpus

CONTEXT_MIB = 518
USED_MIB = "from pynvml import *; nvmlInit(); print(nvmlDeviceGetMemoryInfo(nvmlDeviceGetHandleByIndex(0)).used >> 20)"


def up_to(rows):
    return [{"x": {"min": [1, 4], "opt": [1, 4], "max": [rows, 4]}}]


def test_each_class_has_its_own_speed_and_may_have_its_own_options(lab):
    lab.hardware(one=[gpus.rtx_4090().but(pass_milliseconds=10)], two=[gpus.l4().but(pass_milliseconds=40)])
    uri = lab.host(tiny.times(2))
    lab.apply("double", storageUri=uri, replicas=0, build={"profiles": up_to(8)}, rollout={"minReadySeconds": 1})
    status = lab.wait("double", lambda status: status.engines == "2/2")

    # No simulated GPU answers faster than it waits. How much slower depends on the machine.
    slow, fast = (entry.speed for entry in status.gpu_classes)
    assert slow.requests_per_second <= 25 < fast.requests_per_second <= 100
    assert slow.basis == "Steady"
    assert fast.basis == "Steady"
    assert "[TRT] [V]" not in lab.cli("logs", "double")

    on_l4 = {"selector": {"products": ["L4"]}}
    lab.edit("double", classOverrides=[on_l4 | {"profiles": up_to(4)}])
    failure = lab.wait_failure("double", "InvalidProfile")
    assert "every GPU class must accept the model's shapes" in failure.message

    override = on_l4 | {"precision": "fp32", "profiles": up_to(16), "instanceCount": 2}
    lab.edit("double", classOverrides=[override], build={"verboseLog": True})
    lab.wait("double", lambda status: status.engines == "2/2" and status.state == "Ready")
    lab.edit("double", replicas=2)
    status = lab.wait_ready("double")
    assert [lab.engines(node, status.target_revision)[0].origin for node in ("one", "two")] == ["Cache", "Compiled"]
    assert status.interface.max_batch_size == 8
    assert status.interface.accepted_shapes[0]["x"].max == [8, 4]
    assert "[TRT] [V]" in next(lab.cache("two", "logs").glob(f"*/{status.target_revision}/*.log")).read_text()
    found = {}
    for pod in lab.pods("double"):
        (plan,) = lab.mounted_plans(pod)
        config = next(lab.cache(pod["spec"]["nodeName"], "revisions", status.target_revision).rglob("config.pbtxt"))
        found[plan["gpu"]] = plan["profiles"][0]["x"][-1][0], "count: 2" in config.read_text()
    assert found == {gpus.rtx_4090().name: (8, False), gpus.l4().name: (16, True)}
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]


@pytest.mark.long
def test_work_beside_a_pod_leaves_it_its_largest_shape_and_is_timed_again_once_it_has_gone(lab):
    def used_mib():
        return int(lab.in_agent("one", "/opt/enginefleet/bin/python", "-c", USED_MIB))

    def waits_for_memory(status):
        return status.waiting and status.waiting.reason == "WaitingForGpuMemory"

    lab.hardware(one=[gpus.l4().but(memory_mib=1600)])
    lab.serve("serving", hungry(2), build={"maxBatchSize": 1024, "profiles": up_to(1024)})
    needed = lab.wait_ready("serving").gpu_classes[0].memory_mib
    assert needed >= CONTEXT_MIB + (1024 * ROW_BYTES >> 20)

    # The next model would fit into what is free now, and the pod's largest request would then fail.
    free = 1600 - used_mib()
    assert 0 < free - CONTEXT_MIB - (1536 * ROW_BYTES >> 20) < (1024 * ROW_BYTES >> 20)
    lab.serve("next", hungry(3), replicas=0, build={"maxBatchSize": 1536, "profiles": up_to(1536)})
    first = lab.wait("next", waits_for_memory).waiting.message
    assert f"{needed} MiB that serving pods need" in first
    largest = {"x": np.ones((1024, 4), np.float32)}
    assert (lab.infer("serving", largest) == 2).all()
    assert 1600 - free + 200 < used_mib() <= needed

    # There is room to start, and the compiler finds that it needs more.
    lab.change_gpus("one", memory_mib=2500)
    assert not lab.wait("next", lambda s: waits_for_memory(s) and s.waiting.message != first).last_failure_info

    lab.change_gpus("one", memory_mib=4096)
    assert lab.wait_ready("next").gpu_classes[0].speed.basis == "BusyGpu"
    assert (lab.infer("serving", largest) == 2).all()

    (verified,) = lab.engines("one", lab.model("next").status.target_revision)
    lab.edit("serving", replicas=0)
    lab.wait("next", lambda status: status.gpu_classes[0].speed.basis == "Steady")
    (timed,) = lab.engines("one", verified.revision)
    assert timed.digest == verified.digest
    assert timed.since == verified.since
