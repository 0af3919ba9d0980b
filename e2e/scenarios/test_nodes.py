"""Nodes as clusters have them: an old driver and its upgrade, exclusive GPUs, MPS and unified memory."""

import psutil
import pytest

from e2e.cluster.shell import wait_until
from e2e.harness.lab import NODES
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.gpus import MPS_ROOT, Fixture
from enginefleet.api.names import UNPRIVILEGED_ID

pytestmark = pytest.mark.long

EVERYWHERE = {"everywhere": True}


def test_an_old_driver_and_its_upgrade_an_exclusive_gpu_and_unified_memory(lab):
    card = gpus.l4()
    lab.hardware(
        one=Fixture((card,), driver_version="570.172.08", cuda_driver_version=12080),
        two=[gpus.a100().but(compute_mode="exclusive")],
        three=[gpus.gb10()],
    )
    assert lab.agent("three").gpus[0].memory_mib == psutil.virtual_memory().total >> 20

    # The runtime needs CUDA 13, which only the image's own libcuda gives over the old driver.
    lab.serve("first", tiny.times(2), replicas=3, placement=EVERYWHERE)
    lab.wait_ready("first")
    logs = {pod["spec"]["nodeName"]: lab.kubectl("logs", pod["metadata"]["name"]) for pod in lab.pods("first")}
    assert {node: "own libcuda" in log for node, log in logs.items()} == {"one": True, "two": False, "three": False}

    def states(node):
        return sorted(engine.reason or engine.state for engine in lab.engines(node))

    lab.serve("second", tiny.times(3), replicas=0, placement=EVERYWHERE)
    shared = [["Ready", "Ready"], ["GPUBusy", "Ready"], ["Ready", "Ready"]]
    wait_until("builds beside pods, but for the exclusive GPU", lambda: list(map(states, NODES)) == shared)
    assert [engine.attempts for engine in lab.engines("two")] == [0, 0]
    lab.edit("first", replicas=0)
    wait_until("the exclusive GPU's turn", lambda: states("two") == ["Ready", "Ready"])

    def restarts():
        return lab.system_pods("agent", "one")[0]["status"]["containerStatuses"][0]["restartCount"]

    def plans():
        return {path.stat().st_ino for path in lab.cache("one", "engines").rglob("*.plan")}

    labels, built, before = lab.labels("one"), plans(), restarts()
    lab.cluster.set_gpus("one", upgraded := Fixture((card,)))

    def is_verified_again():
        assert lab.labels("one").get("class.enginefleet.dev/l4-sm89") == "true"
        is_new = lab.agent("one").driver_version == upgraded.driver_version
        return is_new and states("one") == ["Ready", "Ready"] and lab.labels("one") == labels

    wait_until("the engines under the new driver", is_verified_again)
    assert restarts() == before + 1
    assert plans() == built
    assert len(built) == 2


def test_mps_is_named_as_the_obstacle_and_then_joined(lab, reinstall):
    control = f"{MPS_ROOT}/nvidia.com/gpu/pipe/control"
    server = f"""mkdir -p $(dirname {control}) {MPS_ROOT}/shm && chmod 1777 {MPS_ROOT}/shm
        touch {MPS_ROOT}/shm/server && echo /dev/shm/server >{control} && chown {UNPRIVILEGED_ID} {control}"""
    lab.cluster.node_exec("one", "sh", "-ec", server)
    lab.hardware(one=Fixture((gpus.l4().but(compute_mode="mps"),), replicas=2))

    lab.serve("early", tiny.times(2), replicas=0)
    assert "mps.enabled" in lab.wait_failure("early", "GPUBusy").remedy

    reinstall({"mps": {"enabled": True}})
    lab.serve("double", tiny.times(2), replicas=2)
    lab.wait_ready("double")
    lab.wait_ready("early")
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
