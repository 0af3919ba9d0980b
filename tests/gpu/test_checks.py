"""The inventory, the GPU checks and the launcher's identification, against NVIDIA's own tool."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from enginefleet.agent.gpus.inventory import GpuDiscovery
from enginefleet.api.spec.accelerators import sm_of
from enginefleet.serving.launcher import LaunchError, choose_engine
from enginefleet.serving.nvidia import CudaDevice

_LIST_DEVICES = """
import json
from enginefleet.serving.nvidia import Cuda
print(json.dumps([device._asdict() for device in Cuda().devices()]))
"""
_TAKE_A_GIB = """
import ctypes
from enginefleet.engine.triton.gpu_memory import GpuMemoryMeter
from enginefleet.serving.nvidia import Cuda
meter, cuda = GpuMemoryMeter(), Cuda()
cuda.open_context(cuda.devices()[0])
cuda.call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(1 << 30))
meter.record_peak()
print(meter.taken_bytes() >> 20)
"""


def test_the_inventory_agrees_with_nvidia_smi(inventory):
    query = "--query-gpu=uuid,name,compute_cap,memory.total,driver_version,mig.mode.current,compute_mode"
    table = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True)
    cards = [line.split(", ") for line in table.splitlines()]
    print(inventory)

    whole = {
        (gpu.uuid, gpu.product, gpu.sm, "[N/A]" if gpu.unified_memory else str(gpu.memory_mib))
        for gpu in inventory.gpus
        if gpu.uuid.startswith("GPU-")
    }
    assert whole == {(uuid, name, sm_of(cc), mib) for uuid, name, cc, mib, _, mig, _ in cards if mig != "Enabled"}
    exclusive = {card[0] for card in cards if card[6] == "Exclusive_Process"}
    assert {gpu.uuid for gpu in inventory.gpus if gpu.exclusive} == exclusive
    assert inventory.driver == cards[0][4]
    assert {problem.reason for problem in inventory.problems} == (set() if inventory.tensorrt else {"RuntimeBroken"})


def test_a_usable_gpu_has_started_cuda(inventory, gpu):
    assert gpu.memory_pools is not None
    assert (gpu.limitation is None) == gpu.memory_pools
    assert 0 < inventory.free_bytes[gpu.uuid] <= (gpu.memory_mib + 1) << 20


def test_the_launcher_knows_a_gpu_by_the_uuid_that_nvml_gave(gpu):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    listed = subprocess.check_output([sys.executable, "-c", _LIST_DEVICES], env=environment)
    devices = [CudaDevice(**device) for device in json.loads(listed)]
    ours = {"gpuClass": gpu.gpu_class, "sm": gpu.sm, "gpuCount": 1, "verifiedGpus": [gpu.uuid]}
    twin = ours | {"verifiedGpus": ["GPU-00000000-0000-0000-0000-000000000000"]}

    assert [(device.uuid, device.sm) for device in devices] == [(gpu.uuid.partition("-")[2], gpu.sm)]
    assert choose_engine(devices, {Path("twin"): twin, Path("ours"): ours}) == Path("ours")
    with pytest.raises(LaunchError, match="EngineNotVerified"):
        choose_engine(devices, {Path("twin"): twin})


def test_the_agents_own_visible_devices_change_nothing(runtime, inventory, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert GpuDiscovery(runtime).inventory(0).gpus == inventory.gpus


def test_the_measured_memory_is_what_was_allocated_and_a_context(gpu):
    if gpu.unified_memory or gpu.mig_profile:
        pytest.skip("needs a whole card with memory of its own")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    taken_mib = int(subprocess.check_output([sys.executable, "-c", _TAKE_A_GIB], env=environment))
    print(f"{taken_mib} MiB")
    assert 1024 < taken_mib < 2048
